//! Which nodes are alive, as Consul shows, but do not answer at their node port. That is how a firewall looks.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::shared::peers::Id;

/// Another node flags this one in each of its rounds for as long as it gets no answer.
const FLAGS_APART: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Reach {
    silent: BTreeSet<Id>,
    /// When this node last found itself flagged, and whether that was not the first time.
    flagged: Option<(Instant, bool)>,
}

impl Reach {
    /// Gives whether that is news.
    pub(crate) fn note_ping(&mut self, id: Id, answered: bool) -> bool {
        if answered { self.silent.remove(&id) } else { self.silent.insert(id) }
    }

    /// A single flag may be from a restart of the daemon.
    pub(crate) fn note_own_flag(&mut self, now: Instant) {
        self.flagged = Some((now, self.flagged.is_some_and(|(at, _)| now < at + FLAGS_APART)));
    }

    pub(crate) fn silent(&self) -> &BTreeSet<Id> {
        &self.silent
    }

    /// Drops what is out of date, and gives whether there was any.
    pub(crate) fn expire(&mut self, is_live: impl Fn(Id) -> bool, now: Instant) -> bool {
        let before = self.silent.len();
        self.silent.retain(|&id| is_live(id));
        self.flagged.take_if(|(at, _)| *at + FLAGS_APART <= now).is_some() || self.silent.len() < before
    }

    pub(crate) fn unreachable(&self, own: Id) -> BTreeSet<Id> {
        self.silent.iter().copied().chain(self.flagged.filter(|flagged| flagged.1).map(|_| own)).collect()
    }
}
