//! Receiving a container's seccomp listener from an OCI runtime, which sends it with one JSON message on a connection
//! to the daemon's `seccomp.sock`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use bypassd_core::record::is_id;
use bypassd_sys::{passing, reactor, tcp};
use serde::Deserialize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Daemon;
use crate::registry::RuntimeHello;
use crate::shared::store::Stored;

/// Annotations make up most of a message, and Kubernetes allows 256 KiB of those.
const MAX_MESSAGE: usize = 1 << 20;
/// A socket's buffer holds about this much. The rest of a message is consumed, not peeked at.
const MAX_PEEKED: usize = 128 << 10;
/// How often to wait 100 ms for a free descriptor.
const MAX_TRIES: usize = 3000;
/// runc connects, and sends only once the container has been set up.
const TIMEOUT: Duration = Duration::from_secs(300);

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

/// `None` if the message is not complete yet.
pub fn parse(bytes: &[u8]) -> io::Result<Option<RuntimeHello>> {
    let ends_in_a_number = bytes.last().is_some_and(|last| b"-+.eE".contains(last));
    match serde_json::Deserializer::from_slice(bytes).into_iter::<ProcessState>().next() {
        Some(Ok(found)) if is_id(&found.metadata) && is_id(&found.state.id) => {
            Ok(Some(RuntimeHello { owner: found.metadata, container: found.state.id }))
        }
        Some(Ok(_)) => Err(io::Error::other("its metadata or container ID is not an ID")),
        // A number that is cut short does not count as the end of the input.
        Some(Err(error)) if !error.is_eof() && !ends_in_a_number => Err(error.into()),
        _ => Ok(None),
    }
}

/// Reads the message and its descriptor. It only peeks, as far as a socket's buffer allows, so that a crash
/// leaves the message for the next daemon.
async fn read(connection: &AsyncFd<OwnedFd>) -> io::Result<(RuntimeHello, OwnedFd)> {
    let (mut message, mut listener, mut chunk) = (Vec::new(), None, vec![0; 64 << 10]);
    let mut tries = 0;
    while message.len() < MAX_MESSAGE {
        let buffered = message.len() < MAX_PEEKED;
        let (offset, peek) = if buffered { (message.len() as i32, libc::MSG_PEEK) } else { (-1, 0) };
        tcp::set_int(connection, libc::SOL_SOCKET, libc::SO_PEEK_OFF, offset)?;
        let flags = libc::MSG_DONTWAIT | peek;
        let (size, fds) =
            connection.async_io(Interest::READABLE, |fd| passing::receive(fd.as_fd(), &mut chunk, flags)).await?;
        listener = listener.or(fds.into_iter().next());
        // The descriptor comes with the first bytes, unless the daemon's descriptor table is full.
        if size > 0 && listener.is_none() && tries < MAX_TRIES && connection.get_ref().try_clone().is_err() {
            tries += 1;
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        }
        message.extend(&chunk[..size]);
        match (parse(&message)?, size) {
            (Some(hello), _) => {
                return Ok((hello, listener.ok_or_else(|| io::Error::other("it came with no descriptor"))?));
            }
            (None, 0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            // The sender may be blocked on a full buffer, so drop what has been peeked.
            (None, _) if buffered && message.len() >= MAX_PEEKED => discard(connection, message.len(), &mut chunk)?,
            (None, _) => {}
        }
    }
    Err(io::Error::other("it is too long"))
}

fn discard(connection: impl AsFd, mut left: usize, chunk: &mut [u8]) -> io::Result<()> {
    while left > 0 {
        let size = left.min(chunk.len());
        left -= passing::receive(connection.as_fd(), &mut chunk[..size], libc::MSG_DONTWAIT)?.0.max(1);
    }
    Ok(())
}

/// Puts a runtime's connection in systemd's store, so that its listener outlives a crash. Gives its serial number.
pub(super) fn store(connection: BorrowedFd<'_>) -> Option<u64> {
    tcp::cookie(connection).inspect(|&serial| Stored::Handshake { serial }.keep(connection)).ok()
}

/// Takes the connection out of systemd's store only once the listener is there.
pub(super) async fn serve(daemon: Daemon, connection: OwnedFd, serial: u64) {
    let received = async { tokio::time::timeout(TIMEOUT, read(&reactor::register(connection)?)).await? };
    match received.await.and_then(|(hello, listener)| daemon.registry.lock().add_listener(&hello, serial, listener)) {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
        Err(error) => daemon.warnings.log(format_args!("refused a seccomp listener: {error}")),
    }
    Stored::Handshake { serial }.forget();
}
