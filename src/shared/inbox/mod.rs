//! How sockets reach a supervisor from the daemon's other threads: clients from other hosts, and local pairs.
//!
//! Threads have descriptor tables of their own, so a socket travels in a Unix socket's queue. The main thread holds
//! each supervisor's two queues, the inbox and the crash store. A sender copies the descriptor for one message.

mod crash_store;
mod directory;
mod message;
mod sender;

pub use crash_store::{CrashStore, StoredClient};
pub use directory::{Directory, InboxHandle, InboxOwner, Neighbour, OfferState, PairListener};
pub use message::{InboxMessage, MessageQueue};
pub use sender::{InboxSender, Offer};

#[cfg(test)]
mod tests;
