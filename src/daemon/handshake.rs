//! Taking a seccomp listener from an OCI runtime.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use serde::Deserialize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Daemon;
use crate::state::is_id;
use crate::state::store::Stored;
use crate::sys::{passing, reactor};

/// Annotations make up most of a message, and Kubernetes allows 256 KiB of those.
const LONGEST: usize = 1 << 20;
/// runc connects, and sends only once the container has been set up.
const PATIENCE: Duration = Duration::from_secs(300);

/// The OCI runtime specification's "container process state".
#[derive(Deserialize)]
struct ProcessState {
    metadata: String,
    state: State,
}

#[derive(Deserialize)]
struct State {
    id: String,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Greeting {
    pub owner: String,
    pub container: String,
}

/// `None` if more is to come.
pub fn parse(bytes: &[u8]) -> io::Result<Option<Greeting>> {
    match serde_json::Deserializer::from_slice(bytes).into_iter::<ProcessState>().next() {
        Some(Ok(found)) if is_id(&found.metadata) && is_id(&found.state.id) => {
            Ok(Some(Greeting { owner: found.metadata, container: found.state.id }))
        }
        Some(Ok(_)) => Err(io::Error::other("its metadata or container ID is not an ID")),
        Some(Err(error)) if !error.is_eof() => Err(error.into()),
        _ => Ok(None),
    }
}

/// Only peeks while the message is whole at the first look, so that a crash leaves it for the next daemon.
async fn read(connection: &AsyncFd<OwnedFd>) -> io::Result<(Greeting, OwnedFd)> {
    let (mut taken, mut listener, mut piece) = (Vec::new(), None, vec![0; 16 << 10]);
    while taken.len() < LONGEST {
        let peek = |fd: &OwnedFd| passing::receive(fd.as_fd(), &mut piece, libc::MSG_PEEK | libc::MSG_DONTWAIT);
        let (size, fds) = connection.async_io(Interest::READABLE, peek).await?;
        listener = listener.or(fds.into_iter().next());
        taken.extend(&piece[..size]);
        match parse(&taken)? {
            Some(greeting) => {
                return Ok((greeting, listener.ok_or_else(|| io::Error::other("it came with no descriptor"))?));
            }
            None if size == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            None => passing::receive(connection.as_fd(), &mut piece[..size], libc::MSG_DONTWAIT)?,
        };
    }
    Err(io::Error::other("it is too long"))
}

/// The connection is in systemd's store, under `serial`, from before this starts until the listener is there too.
pub async fn serve(daemon: Daemon, connection: OwnedFd, serial: u64) {
    let received = async { tokio::time::timeout(PATIENCE, read(&reactor::register(connection)?)).await? };
    match received.await.and_then(|(greeting, listener)| daemon.registry().add_listener(&greeting, serial, listener)) {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
        Err(error) => tracing::warn!("refused a seccomp listener: {error}"),
    }
    Stored::Handshake { serial }.forget();
}
