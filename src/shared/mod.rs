//! What the daemon's threads share with each other, and with the next daemon.

pub(crate) mod access;
pub(crate) mod inbox;
pub(crate) mod interceptor;
pub mod journal;
pub mod meter;
pub mod peers;
pub(crate) mod process;
pub(crate) mod sockets;
pub mod store;
pub(crate) mod warnings;
