//! How sockets reach a supervisor from the daemon's other threads: clients from other hosts, and local pairs.
//!
//! Threads have descriptor tables of their own, so a socket travels in a Unix socket's queue. The main thread holds
//! each supervisor's queues, and a sender borrows its descriptor for one message.

mod courier;
mod directory;
mod letter;
mod vault;

pub use courier::{InboxSender, Offer};
pub use directory::{Decision, Directory, InboxHandle, InboxOwner, Listener, Neighbour};
pub use letter::{InboxMessage, Queue};
pub use vault::{CrashStore, StoredClient};

#[cfg(test)]
mod tests;
