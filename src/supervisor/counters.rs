//! Counting what becomes of connections, and telling the main thread of the first of each kind.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use bypassd_ipc::protocol::Channel;

use super::call::Call;
use super::{Context, Report};
use crate::shared::journal::{Journal, Outcome};

pub(crate) struct Counters {
    context: Arc<Context>,
    journal: Arc<Journal>,
    link: Arc<Channel>,
}

impl Counters {
    pub(crate) fn new(context: Arc<Context>, journal: Arc<Journal>, link: Arc<Channel>) -> Self {
        Self { context, journal, link }
    }

    /// Gives the main thread news that it can do without while it is busy.
    pub(crate) fn tell(&self, report: &Report) {
        let _ = self.link.send(report, &[]);
    }

    /// Gives the main thread a descriptor.
    pub(crate) fn send(&self, report: &Report, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.link.send(report, &[fd])
    }

    /// Counts one for the container that made the call.
    pub(crate) fn count(&self, call: &Call, outcome: Outcome) {
        self.add(call.source.row(), outcome, 1);
    }

    /// Only a container's first outcome of each kind is reported for the log, which bounds its lines.
    pub(crate) fn add(&self, row: usize, outcome: Outcome, amount: u64) {
        if self.journal.add(row, outcome, amount) == 0 {
            self.tell(&Report::First { row, outcome });
        }
        if self.context.take_count_request() && self.link.send(&Report::Counted, &[]).is_err() {
            self.context.report_next_count();
        }
    }
}
