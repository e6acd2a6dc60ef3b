//! Supervisors, which answer containers' trapped system calls. Each network namespace has its own, with its own threads,
//! so nothing that a container does, not even a page fault that never ends, can hold up another.
//!
//! A `receiver` waits for calls, and `state` takes the main thread's orders. `dispatcher` gives each call to its owner:
//! `connect`, `accept`, `delegated` (`bind` and `setsockopt`) or `names`. These borrow what is known of the container's `network`
//! and of the calling `process`. `recheck` resets open connections after a change.

mod accept;
mod after_accept;
mod answer;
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
mod pool;
mod process;
mod receiver;
mod recheck;
mod reuse;
mod state;
mod timer;
mod under_way;

use std::io;
use std::sync::Arc;

use bypassd_ipc::protocol::Channel;
use bypassd_sys::table;
use nix::sys::signal::{SigSet, Signal};

use crate::shared::inbox::InboxHandle;
use crate::shared::journal::Journal;
use crate::shared::meter::Account;

pub(crate) use context::Context;
pub(crate) use messages::{Order, Published, Report};

const STACK: usize = 512 << 10;

/// What one supervisor shares with the main thread.
#[derive(Clone)]
pub(crate) struct Handles {
    pub(crate) context: Arc<Context>,
    pub(crate) journal: Arc<Journal>,
    pub(crate) account: Arc<Account>,
    pub(crate) published: Arc<Published>,
    pub(crate) inbox: Arc<InboxHandle>,
}

/// Starts a supervisor, and gives the channel to it. It ends when the channel closes.
pub(crate) fn spawn(name: String, handles: Handles) -> io::Result<Channel> {
    let (ours, theirs) = Channel::pair()?;
    table::spawn(std::thread::Builder::new().name(name).stack_size(STACK), theirs.into(), move |link| {
        // A signal in the middle of a hand-over would leave the program's `accept` without its descriptor.
        let mut signals = SigSet::all();
        signals.remove(Signal::SIGALRM);
        if let Err(error) = signals.thread_block().map_err(Into::into).and_then(|()| receiver::run_first(link, handles))
        {
            tracing::error!("a supervisor failed: {error}");
        }
    })?;
    Ok(ours)
}
