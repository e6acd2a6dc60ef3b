//! Opening and accepting on the Unix sockets at which the daemon and the keeper listen.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use bypassd_ipc::files::listen_at;
use bypassd_sys::reactor;
use socket2::{SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tracing::warn;

use super::warnings::Warnings;

/// Takes the listening socket with this path out of those that systemd has passed. A socket unit whose file was
/// removed and put back passes none, and running containers still need the daemon, so then it listens by itself.
pub(crate) fn take_listener(passed: &mut Vec<OwnedFd>, path: &Path, kind: Type) -> Result<AsyncFd<Socket>> {
    let has_path =
        |fd: &OwnedFd| SockRef::from(fd).local_addr().is_ok_and(|address| address.as_pathname() == Some(path));
    let socket = match passed.iter().position(has_path) {
        Some(index) => passed.swap_remove(index).into(),
        None => {
            warn!("systemd did not pass {}; run `systemctl --user restart bypassd.socket`", path.display());
            listen_at(path, kind).with_context(|| format!("cannot listen at {}", path.display()))?
        }
    };
    socket.set_nonblocking(true)?;
    Ok(reactor::register(socket)?)
}

/// Tries again after an error, such as a full descriptor table.
pub(crate) async fn accept(warnings: &Warnings, listener: &AsyncFd<Socket>) -> OwnedFd {
    let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    loop {
        match listener.async_io(Interest::READABLE, |socket| socket.accept4(flags)).await {
            Ok((connection, _)) => return connection.into(),
            Err(error) => {
                warnings.log(format_args!("cannot accept a connection, and will try again: {error}"));
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
}
