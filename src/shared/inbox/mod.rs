//! How sockets reach a supervisor from the daemon's other threads: clients from other hosts, and local pairs.
//!
//! Threads have descriptor tables of their own, so a socket travels in a Unix socket's queue. The main thread holds
//! each supervisor's queues, and a sender borrows its descriptor for one message.

mod crash_store;
mod directory;
mod message;
mod sender;

pub use crash_store::{CrashStore, StoredClient};
pub use directory::{Decision, Directory, InboxHandle, InboxOwner, Listener, Neighbour};
pub use message::{InboxMessage, Queue};
pub use sender::{InboxSender, Offer};

#[cfg(test)]
mod tests;
