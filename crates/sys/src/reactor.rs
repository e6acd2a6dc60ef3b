//! Registers a descriptor with tokio's reactor, which is an `unsafe` call.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use tokio::io::unix::AsyncFd;

/// `owner` must not be replaced through `AsyncFd::get_mut`.
pub fn register<T: AsRawFd + Into<OwnedFd>>(owner: T) -> io::Result<AsyncFd<T>> {
    // SAFETY: a type that converts into `OwnedFd` owns its descriptor, which so stays the same and open.
    Ok(unsafe { AsyncFd::register(owner) }?)
}
