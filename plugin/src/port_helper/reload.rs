//! The socket on which Podman announces the container's address after `network connect`, `disconnect` and `reload`.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use socket2::{Domain, SockAddr, Socket, Type};

use super::config::parse_address;

/// The listening socket. Dropping it removes its file.
pub(crate) struct Listener {
    socket: Socket,
    path: PathBuf,
}

impl Listener {
    pub(crate) fn open(directory: &Path, container_id: &str) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let path = directory.join(container_id);
        // A helper that was killed leaves its socket behind.
        let _ = fs::remove_file(&path);
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        // The real path may not fit into a socket address.
        let directory = File::open(directory)?;
        socket.bind(&SockAddr::unix(format!("/proc/self/fd/{}/{container_id}", directory.as_raw_fd()))?)?;
        socket.listen(16)?;
        Ok(Self { socket, path })
    }

    pub(crate) fn socket(&self) -> &Socket {
        &self.socket
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Reads the new address, which Podman must have sent already, and answers after `apply` has put it to use.
pub(crate) fn serve(client: &Socket, apply: impl FnOnce(Option<IpAddr>)) {
    let answer = match read_address(client).map(apply) {
        Ok(()) => "OK".to_owned(),
        Err(error) => format!("bypassd's port helper cannot read the container's new address: {error:#}"),
    };
    let _ = client.send(answer.as_bytes());
}

fn read_address(mut client: &Socket) -> Result<Option<IpAddr>> {
    let mut bytes = [0; 256];
    let size = client.read(&mut bytes)?;
    parse_address(&serde_json::from_slice::<String>(&bytes[..size])?)
}
