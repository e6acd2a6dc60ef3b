//! How a supervisor and its connect worker take turns at their listeners.

use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use bypassd_sys::lock;
use bypassd_sys::process::Tid;
use bypassd_sys::seccomp::Notification;

use super::THRESHOLD;
use crate::shared::journal::Journal;
use crate::supervisor::call::CallSource;
use crate::supervisor::events::Events;

#[derive(Default)]
pub(crate) struct ReceiveState {
    /// The worker is to take no more calls.
    stopped: bool,
    caller: Option<Tid>,
    in_a_row: u32,
}

/// Each thread holds this while it takes a call. Otherwise one could block on a call that the other got.
#[derive(Clone, Default)]
pub(crate) struct ReceiveLock(Arc<Mutex<ReceiveState>>);

impl ReceiveLock {
    pub(crate) fn lock(&self) -> MutexGuard<'_, ReceiveState> {
        lock(&self.0)
    }
}

impl ReceiveState {
    pub(crate) fn stop(&mut self) {
        self.stopped = true;
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// The call that waits now may be younger than a change to the network, so other events come first.
    pub(crate) fn take(&mut self, source: &Rc<CallSource>, events: &Events, journal: &Journal) -> Option<Notification> {
        let mut ready = Vec::new();
        let news = events.wait(std::slice::from_ref(source), Some(Instant::now()), &mut ready).ok()?;
        let taken = (!news && ready.pop()?.1).then(|| source.receive(journal))??;
        self.in_a_row = if self.caller.replace(taken.tid) == Some(taken.tid) { self.in_a_row + 1 } else { 0 };
        self.stopped |= self.in_a_row >= THRESHOLD;
        Some(taken)
    }
}
