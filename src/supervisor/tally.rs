//! Counting what becomes of connections.

use std::io;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::messages::Report;
use crate::protocol::Channel;
use crate::state::{Journal, Outcome};

static AWAITED: AtomicBool = AtomicBool::new(false);

/// Has the next count of any supervisor reported, so that the main thread needs no timer while none moves.
pub fn report_next_count() {
    AWAITED.store(true, Relaxed);
}

pub struct Tally {
    journal: Arc<Journal>,
    link: Rc<Channel>,
}

impl Tally {
    pub fn new(journal: Arc<Journal>, link: Rc<Channel>) -> Self {
        Self { journal, link }
    }

    pub fn journal(&self) -> &Arc<Journal> {
        &self.journal
    }

    /// Gives the main thread news that it can do without while it is busy.
    pub fn tell(&self, report: &Report) {
        let _ = self.link.send(report, &[]);
    }

    /// Gives the main thread a descriptor.
    pub fn send(&self, report: &Report, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.link.send(report, &[fd])
    }

    pub fn count(&self, row: usize, outcome: Outcome) {
        self.add(row, outcome, 1);
    }

    /// Only a container's first outcome of each kind is reported for the log, which bounds its lines.
    pub fn add(&self, row: usize, outcome: Outcome, amount: u64) {
        if self.journal.add(row, outcome, amount) == 0 {
            self.tell(&Report::First { row, outcome });
        }
        if AWAITED.load(Relaxed) && AWAITED.swap(false, Relaxed) && self.link.send(&Report::Counted, &[]).is_err() {
            report_next_count();
        }
    }
}
