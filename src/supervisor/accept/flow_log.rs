//! The log's records of relayed clients, which the port helper reports.

use std::collections::HashSet;
use std::time::{SystemTime, UNIX_EPOCH};

use bypassd_ipc::protocol::{Flow, ToHelper};

use super::relay_link::RelayLink;
use crate::shared::journal::Outcome;
use crate::shared::meter::{Connection, Details};
use crate::supervisor::counters::Counters;

/// More than a helper relays at once. Only flows whose end was left out can add up to this.
const MAX_ADMITTED: usize = 1 << 16;

#[derive(Default)]
pub(crate) struct FlowLog {
    /// Since when the helper reports, in microseconds since the epoch.
    since: Option<u64>,
    /// The open flows that have a record.
    admitted: HashSet<u64>,
}

impl FlowLog {
    /// Tells the helper whether to report, if that has changed.
    pub(crate) fn configure(&mut self, counters: &Counters, link: &mut RelayLink) {
        if link.helper().is_some() && counters.logs_all() != self.since.is_some() {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
            self.since = counters.logs_all().then_some(now);
            link.send(ToHelper::Log(self.since.is_some()), Vec::new());
        }
    }

    pub(crate) fn add(&mut self, counters: &Counters, flows: Vec<Flow>, left_out: u64) {
        let (meter, account) = counters.meter();
        if left_out > 0 {
            meter.log().leave_out(account, 0, left_out);
        }
        if self.admitted.len() > MAX_ADMITTED {
            self.admitted.clear();
        }
        for Flow { id, transport, reason, peer, server, began, ended, bytes, .. } in flows {
            let details = Details { began, transport, ..Details::new(true, [server, peer]) };
            let outcome = Outcome::Relayed(reason);
            let admits = || meter.log().admits(account, 0, outcome);
            if ended.is_none() && admits() {
                self.admitted.insert(id);
                meter.log_start((account, 0), id, outcome, &details);
            } else if ended.is_some() && (self.admitted.remove(&id) || (Some(began) < self.since && admits())) {
                let connection = Connection { cookie: id, row: 0, outcome, counted: bytes, details: Some(details) };
                meter.log_end(account, connection, Some(bytes), ended);
            }
        }
    }
}
