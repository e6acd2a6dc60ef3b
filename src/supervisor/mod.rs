//! Supervisors: the threads that answer containers' trapped system calls. Each network namespace has one of its own,
//! so nothing that a container does, not even a page fault that never ends, can hold up another.
//!
//! `thread` waits for calls and for the main thread's orders. `dispatcher` gives each call to its owner: `connect`,
//! `accept`, `delegated` (`bind` and `setsockopt`) or `names`. These borrow what is known of the container's `network`
//! and of the calling `process`. `recheck` resets open connections after a change.

mod accept;
mod after_accept;
mod call;
mod connect;
mod context;
mod counters;
mod decoder;
mod delegated;
mod dispatcher;
mod events;
mod messages;
mod names;
mod network;
mod parked;
mod process;
mod recheck;
mod thread;
mod timer;
mod worker;

use std::io;
use std::sync::Arc;

use bypassd_ipc::protocol::Channel;
use bypassd_sys::table;
use nix::sys::signal::{SigSet, Signal};

use crate::shared::inbox::InboxHandle;
use crate::shared::journal::Journal;
use thread::Supervisor;

pub(crate) use context::Context;
pub(crate) use messages::{Order, Published, PublishedPort, Report};

const STACK: usize = 512 << 10;

/// What one supervisor shares with the main thread.
#[derive(Clone)]
pub(crate) struct Handles {
    pub(crate) context: Arc<Context>,
    pub(crate) journal: Arc<Journal>,
    pub(crate) published: Arc<Published>,
    pub(crate) inbox: Arc<InboxHandle>,
}

/// Starts a supervisor, and gives the channel to it. The thread ends when the channel closes.
pub(crate) fn spawn(name: String, handles: Handles) -> io::Result<Channel> {
    let (ours, theirs) = Channel::pair()?;
    table::spawn(std::thread::Builder::new().name(name).stack_size(STACK), theirs.into(), move |table, link| {
        // A signal in the middle of a hand-over would leave the program's `accept` without its descriptor.
        let mut signals = SigSet::all();
        signals.remove(Signal::SIGALRM);
        let run = || {
            signals.thread_block()?;
            Supervisor::new(table, link, handles.clone())?.run()
        };
        handles
            .context
            .count_as_running(|| run().unwrap_or_else(|error| tracing::error!("a supervisor failed: {error}")));
    })?;
    Ok(ours)
}
