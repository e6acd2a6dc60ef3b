//! Calls that wait for their answer. Each keeps its slot in the journal, so that the next daemon finds it.
//!
//! Nothing tells us when a signal cancels one. Such an entry stays until its thread calls again, or room runs out.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Instant;

use super::call::{Call, Reply};
use crate::shared::journal::SLOTS;

/// The journal's other slots are for the calls that receivers are working on.
const MAX_PARKED: usize = 4096;
const _: () = assert!(MAX_PARKED + super::pool::MAX_RECEIVERS < SLOTS);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Wait {
    /// The socket that it waits for.
    pub(crate) cookie: u64,
    /// From `SO_RCVTIMEO` or `SO_SNDTIMEO`.
    pub(crate) deadline: Option<Instant>,
    /// For an `accept` that can be given a client without a wake-up connection: its listener's address.
    pub(crate) direct: Option<SocketAddr>,
}

impl Wait {
    /// For a call that has not been looked at yet, and waits only for its turn. No socket has this cookie.
    pub(crate) const TURN: Self = Self { cookie: 0, deadline: None, direct: None };
}

pub(crate) struct Entry {
    pub(crate) call: Call,
    pub(crate) wait: Wait,
}

#[derive(Default)]
pub(crate) struct Parked {
    entries: VecDeque<Entry>,
    /// An entry may wait for its turn.
    has_turns: bool,
    /// No entry's deadline is earlier than this.
    earliest: Option<Instant>,
}

impl Parked {
    /// Gives `false` if there is no room.
    pub(crate) fn add(&mut self, call: Call, wait: Wait) -> bool {
        self.discard(|entry| entry.call.tid == call.tid);
        if self.entries.len() == MAX_PARKED {
            self.discard(|entry| !entry.call.is_waiting());
        }
        if self.entries.len() == MAX_PARKED {
            return false;
        }
        self.earliest = self.earliest.into_iter().chain(wait.deadline).min();
        self.has_turns |= wait == Wait::TURN;
        self.entries.push_back(Entry { call, wait });
        true
    }

    /// Takes out the longest waiting call that is `wanted`.
    pub(crate) fn take(&mut self, wanted: impl Fn(&Wait) -> bool) -> Option<Entry> {
        self.entries.remove(self.entries.iter().position(|entry| wanted(&entry.wait))?)
    }

    /// The next call that waits only for its turn. While there is none, this looks at no entry.
    pub(crate) fn take_turn(&mut self) -> Option<Call> {
        let next = self.has_turns.then(|| self.take(|wait| *wait == Wait::TURN)).flatten();
        self.has_turns = next.is_some();
        next.map(|entry| entry.call)
    }

    pub(crate) fn discard(&mut self, unwanted: impl Fn(&Entry) -> bool) {
        while let Some(entry) = self.entries.iter().position(&unwanted).and_then(|index| self.entries.remove(index)) {
            entry.call.answer(Reply::Gone);
        }
    }

    /// If a signal has only restarted this call, its time limit goes on running.
    pub(crate) fn deadline_of(&self, call: &Call) -> Option<Instant> {
        let earlier =
            self.entries.iter().find(|entry| entry.call.tid == call.tid && entry.call.registers == call.registers);
        earlier?.wait.deadline
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.earliest
    }

    pub(crate) fn take_overdue(&mut self, now: Instant) -> Option<Entry> {
        self.earliest.filter(|&earliest| earliest <= now)?;
        let overdue = self.take(|wait| wait.deadline.is_some_and(|deadline| deadline <= now));
        if overdue.is_none() {
            self.earliest = self.entries.iter().filter_map(|entry| entry.wait.deadline).min();
        }
        overdue
    }
}
