//! What the daemon's threads share with each other, and with the next daemon.

pub mod inbox;
pub mod journal;
pub mod peers;
pub mod sockets;
pub mod store;
pub mod warnings;
