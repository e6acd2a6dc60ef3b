//! The daemon's end of its connection to `bypassd-keeper`. That process holds a copy of each descriptor in systemd's
//! store, because systemd empties the store when the daemon's unit is masked.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use bypassd_ipc::Paths;
use bypassd_sys::{lock, passing};
use socket2::{Domain, SockAddr, Socket, Type};
use tracing::{info, warn};

/// How long the daemon and the keeper wait for each other.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(2);
/// systemd takes names of up to 255 bytes.
pub(crate) const MAX_MESSAGE: usize = 512;
/// Follows the last descriptor that the keeper sends to a new daemon.
pub(crate) const END_OF_LIST: &str = "END=1";

/// `None` while no keeper answers. The parent module says why this is process-wide.
static KEEPER: Mutex<Option<Socket>> = Mutex::new(None);

pub(crate) fn socket_path(paths: &Paths) -> PathBuf {
    paths.root().join("keeper.sock")
}

fn warn_of_no_keeper(error: &io::Error) {
    warn!(
        "bypassd-keeper.service does not answer ({error}), so masking the daemon would cost running containers \
         their network; run `systemctl --user restart bypassd`"
    );
}

fn fetch(paths: &Paths) -> io::Result<(Socket, BTreeMap<String, OwnedFd>)> {
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    socket.connect(&SockAddr::unix(socket_path(paths))?)?;
    let (mut held, mut bytes) = (BTreeMap::new(), [0; MAX_MESSAGE]);
    loop {
        let (size, mut fds) = match passing::receive(socket.as_fd(), &mut bytes, 0) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            received => received?,
        };
        match (String::from_utf8_lossy(&bytes[..size]), fds.pop()) {
            (name, Some(fd)) => drop(held.insert(name.into_owned(), fd)),
            (end, None) if end == END_OF_LIST => return Ok((socket, held)),
            // Half of the descriptors would be worse than none: a listener must not come back without the seal's port.
            _ => return Err(io::Error::other("its list is cut short")),
        }
    }
}

/// Adds to what systemd has `passed` all that only the keeper still has, and brings both stores up to date.
pub(crate) fn reconcile(paths: &Paths, passed: &mut Vec<(String, OwnedFd)>) {
    let (socket, mut held) = match fetch(paths) {
        Ok(fetched) => fetched,
        Err(error) => return warn_of_no_keeper(&error),
    };
    *lock(&KEEPER) = Some(socket);
    for (name, fd) in passed.iter().filter(|(name, _)| super::is_stored(name)) {
        if held.remove(name).is_none() {
            send(&super::add_message(name), &[fd.as_fd()]);
        }
    }
    if !held.is_empty() {
        info!("systemd had dropped {} descriptors, which the keeper has given back", held.len());
    }
    for (name, fd) in held {
        if let Err(error) = super::notify(&super::add_message(&name), &[fd.as_fd()]) {
            warn!("systemd did not take {name} back: {error}");
        }
        passed.push((name, fd));
    }
}

/// Sends the keeper a copy of a message to systemd's store. A failure ends the connection.
pub(super) fn send(message: &str, fds: &[BorrowedFd<'_>]) {
    let deliver = |socket: &mut Socket| loop {
        match passing::send(socket.as_fd(), message.as_bytes(), fds) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // systemd has refused this descriptor too, which is logged. The keeper is fine.
            Err(error) if passing::is_over_limit(&error) => return Ok(0),
            sent => return sent,
        }
    };
    lock(&KEEPER).take_if(|socket| deliver(socket).inspect_err(warn_of_no_keeper).is_err());
}
