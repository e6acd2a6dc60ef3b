//! How sockets reach a supervisor from the daemon's other threads: clients from other hosts, and local pairs.
//!
//! Threads have descriptor tables of their own, so a socket travels in a Unix socket's queue. The main thread holds
//! each supervisor's two queues, the inbox and the crash store. A sender copies the descriptor for one message.

mod crash_store;
mod directory;
mod message;
mod sender;

pub(crate) use crash_store::{CrashStore, StoredClient};
pub(crate) use directory::{Directory, InboxHandle, InboxOwner, Neighbour, OfferState, PairListener};
pub(crate) use message::{InboxMessage, MessageQueue};
pub(crate) use sender::InboxSender;

#[cfg(test)]
mod tests;
