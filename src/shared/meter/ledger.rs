//! The connections that wait for the announcement of their close, and whether it is worth listening for those.
//! No I/O: the time is an argument.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_core::bucket::TokenBucket;
use bypassd_core::policy::Log;

use super::Account;
use super::connection::{Connection, without_ticket};
use super::table::{Inherited, Table};
use crate::shared::journal::Total;

/// The announcements that the machine pays for while nobody watches. At the steady rate they cost next to nothing.
const ALLOWANCE: TokenBucket = TokenBucket::new(50_000, 200);
/// Listening starts again only with this much of the allowance.
const RESERVE: u32 = 1000;
/// How long somebody counts as watching after asking for the traffic. It spans Prometheus's usual intervals.
const WATCH: Duration = Duration::from_secs(130);
/// A socket that its program has closed is announced within this time, even if the peer has gone.
const ORPHAN_LIFE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Certainty {
    Open,
    /// Its announcement may have been lost at this time, and no search has found it since.
    Doubtful(Instant),
}

pub(super) struct Entry {
    pub(super) account: Arc<Account>,
    pub(super) connection: Connection,
    slot: usize,
    certainty: Certainty,
}

impl Entry {
    /// Adds to the container's totals what is new in the socket's counts.
    fn count(&mut self, payload: [u64; 2]) {
        let Connection { outcome, row, counted, .. } = &mut self.connection;
        let now = without_ticket(payload, *outcome);
        let new = [0, 1].map(|index| now[index].saturating_sub(counted[index]));
        *counted = [0, 1].map(|index| counted[index] + new[index]);
        if outcome.is_switched() {
            self.account.add(*row, new);
        }
    }

    fn miss(&self) {
        if self.connection.outcome.is_switched() {
            self.account.miss(self.connection.row);
        }
    }
}

pub(super) struct Ledger {
    table: Table,
    entries: HashMap<u64, Entry>,
    /// An earlier daemon's, until their account is known again.
    inherited: Vec<Inherited>,
    /// By port, the host listeners that programs accept on unseen, with the container's port.
    direct: HashMap<u16, (Arc<Account>, u16)>,
    allowance: TokenBucket,
    watched_until: Option<Instant>,
    pub(super) is_listening: bool,
}

impl Ledger {
    pub(super) fn new((table, inherited): (Table, Vec<Inherited>)) -> Self {
        let (entries, direct, watched_until, is_listening) = Default::default();
        Self { table, entries, inherited, direct, allowance: ALLOWANCE, watched_until, is_listening }
    }

    /// Takes up the account's connections from an earlier daemon, which may have died with announcements in hand.
    pub(super) fn resume(&mut self, account: &Arc<Account>, now: Instant) {
        for (slot, _, connection) in self.inherited.extract_if(.., |inherited| inherited.1 == account.key()) {
            let entry = Entry { account: Arc::clone(account), connection, slot, certainty: Certainty::Doubtful(now) };
            self.entries.insert(connection.cookie, entry);
        }
    }

    /// Drops those of containers that have ended while no daemon ran.
    pub(super) fn end_recovery(&mut self) {
        std::mem::take(&mut self.inherited).into_iter().for_each(|(slot, ..)| self.table.clear(slot));
    }

    pub(super) fn watch(&mut self, now: Instant) {
        self.watched_until = Some(now + WATCH);
    }

    fn is_watched(&self, now: Instant) -> bool {
        self.watched_until.is_some_and(|until| now < until)
    }

    /// Whether to follow a new connection. Once a total has a gap, no allowance is spent on it.
    pub(super) fn wants(&mut self, account: &Account, row: usize, now: Instant) -> bool {
        self.is_watched(now)
            || account.level() == Log::All
            || (account.total(row, Total::Uncounted) == 0 && self.allowance.has(RESERVE, now))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.direct.is_empty()
    }

    /// Charges announcements to the allowance. Gives whether to go on listening.
    pub(super) fn charge(&mut self, count: u32, now: Instant) -> bool {
        let accounts = self.entries.values().map(|entry| &entry.account);
        let mut accounts = accounts.chain(self.direct.values().map(|(account, _)| account));
        let is_allowed = self.allowance.take(count, now);
        is_allowed || self.is_watched(now) || accounts.any(|account| account.level() == Log::All)
    }

    /// Announcements have been lost, or will be.
    pub(super) fn note_gap(&mut self, now: Instant) {
        let open = self.entries.values_mut().filter(|entry| entry.certainty == Certainty::Open);
        open.for_each(|entry| entry.certainty = Certainty::Doubtful(now));
        self.direct.values().for_each(|(account, _)| account.miss(0));
    }

    /// Gives whether it had room.
    pub(super) fn open(&mut self, account: &Arc<Account>, mut connection: Connection) -> bool {
        let known = self.entries.get(&connection.cookie).map(|entry| (entry.slot, entry.connection.counted));
        let Some((slot, counted)) = known.or_else(|| Some((self.table.take_slot()?, [0; 2]))) else { return false };
        connection.counted = counted;
        self.table.write(slot, account.key(), connection);
        let entry = Entry { account: Arc::clone(account), connection, slot, certainty: Certainty::Open };
        self.entries.insert(connection.cookie, entry);
        true
    }

    /// A search has found this socket open. One that is not followed yet is from now on.
    pub(super) fn observe(&mut self, account: &Arc<Account>, found: Connection, payload: [u64; 2]) {
        if !self.entries.contains_key(&found.cookie) {
            self.open(account, found);
        }
        let Some(entry) = self.entries.get_mut(&found.cookie) else { return };
        entry.count(payload);
        entry.certainty = Certainty::Open;
        self.table.write(entry.slot, entry.account.key(), entry.connection);
    }

    /// Counts a socket's last bytes, or that they are unknown. Gives its entry, if it had one.
    pub(super) fn close(&mut self, cookie: u64, payload: Option<[u64; 2]>) -> Option<Entry> {
        let mut entry = self.entries.remove(&cookie)?;
        self.table.clear(entry.slot);
        match payload {
            Some(payload) => entry.count(payload),
            None => entry.miss(),
        }
        Some(entry)
    }

    fn close_all(&mut self, is_over: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        let over: Vec<_> = self.entries.iter().filter(|(_, entry)| is_over(entry)).map(|(&cookie, _)| cookie).collect();
        over.into_iter().filter_map(|cookie| self.close(cookie, None)).collect()
    }

    /// After a search of all containers, gives up the switched connections that can no longer be announced.
    pub(super) fn expire(&mut self, now: Instant) -> Vec<Entry> {
        let is_lost = |certainty| matches!(certainty, Certainty::Doubtful(since) if since + ORPHAN_LIFE < now);
        self.close_all(|entry| entry.connection.outcome.is_switched() && is_lost(entry.certainty))
    }

    /// How many switched connections are in doubt, by their account's key and their row.
    pub(super) fn doubtful(&self) -> HashMap<(u64, usize), u64> {
        let mut counts = HashMap::new();
        for Entry { account, connection, certainty, .. } in self.entries.values() {
            if *certainty != Certainty::Open && connection.outcome.is_switched() {
                *counts.entry((account.key(), connection.row)).or_default() += 1;
            }
        }
        counts
    }

    /// `ports` are the host's, each with the container's.
    pub(super) fn set_direct(&mut self, account: &Arc<Account>, ports: &[(u16, u16)]) {
        self.direct.retain(|_, (owner, _)| !Arc::ptr_eq(owner, account));
        self.direct.extend(ports.iter().map(|&(host, own)| (host, (Arc::clone(account), own))));
    }

    pub(super) fn direct(&self, host_port: u16) -> Option<(Arc<Account>, u16)> {
        self.direct.get(&host_port).cloned()
    }

    /// Gives the connections that the account still had.
    pub(super) fn forget(&mut self, account: &Arc<Account>) -> Vec<Entry> {
        self.set_direct(account, &[]);
        self.close_all(|entry| Arc::ptr_eq(&entry.account, account))
    }
}
