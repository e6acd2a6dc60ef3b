//! How a supervisor and its deputy take turns at their listeners.

use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use super::RUSH;
use crate::lock;
use crate::state::Journal;
use crate::supervisor::call::Source;
use crate::supervisor::events::Events;
use crate::supervisor::{receive, wait};
use crate::sys::process::Tid;
use crate::sys::seccomp::Notification;

#[derive(Default)]
pub struct Shift {
    /// The deputy is to take no more calls.
    pub over: bool,
    caller: Option<Tid>,
    in_a_row: u32,
}

/// Each thread holds this while it takes a call. Otherwise one could block on a call that the other got.
#[derive(Clone, Default)]
pub struct Roster(Arc<Mutex<Shift>>);

impl Roster {
    pub fn lock(&self) -> MutexGuard<'_, Shift> {
        lock(&self.0)
    }
}

impl Shift {
    /// The call that waits now may be younger than a change to the network, so other events come first.
    pub fn take(&mut self, source: &Rc<Source>, events: &Events, journal: &Journal) -> Option<Notification> {
        let mut ready = Vec::new();
        let news = wait(std::slice::from_ref(source), events, Some(Instant::now()), &mut ready).ok()?;
        let taken = (!news && ready.pop()?.1).then(|| receive(source, journal))??;
        self.in_a_row = if self.caller.replace(taken.tid) == Some(taken.tid) { self.in_a_row + 1 } else { 0 };
        self.over |= self.in_a_row >= RUSH;
        Some(taken)
    }
}
