//! The connection log's queue, and the thread that writes it to the journal. No caller ever waits for the journal.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_core::bucket::TokenBucket;
use bypassd_core::log::{Event, LogRecord};
use bypassd_core::policy::Log;
use bypassd_ipc::journald;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Account;
use super::connection::now;
use crate::shared::journal::Outcome;

/// The connections of one namespace that get a record, and those of all. Refusals have buckets of their own. Past
/// 10,000 entries in 30 s, journald may drop any message of the user's.
const EACH: TokenBucket = TokenBucket::new(1000, 50);
const ALL: TokenBucket = TokenBucket::new(2000, 100);
/// A connection that ends within this time gets one record, and not two.
const SHORT: Duration = Duration::from_millis(500);
/// How often a flood's count is written.
const FLOOD_INTERVAL: Duration = Duration::from_secs(1);
/// Only a journal that has stalled lets the queue grow to this.
const MAX_QUEUED: usize = 8192;

#[derive(Default)]
struct Queue {
    ready: VecDeque<LogRecord>,
    /// The records of starts by the connection's ID, and when each is due.
    opened: HashMap<u64, LogRecord>,
    due: VecDeque<(Instant, u64)>,
    /// By the account's key and the row, and when they are due.
    left_out: BTreeMap<(u64, usize), LogRecord>,
    flood_due: Option<Instant>,
    /// For allowed connections, and for refused ones. Those for all namespaces have no key.
    buckets: HashMap<Option<u64>, [TokenBucket; 2]>,
    is_writing: bool,
}

impl Queue {
    fn take_token(&mut self, account: u64, refused: bool, now: Instant) -> bool {
        self.buckets.entry(None).or_insert([ALL; 2]);
        self.buckets.entry(Some(account)).or_insert([EACH; 2]);
        let [Some(all), Some(each)] = self.buckets.get_disjoint_mut([&None, &Some(account)]) else { return false };
        let kind = usize::from(refused);
        self.ready.len() < MAX_QUEUED && TokenBucket::take_one([&mut all[kind], &mut each[kind]], now)
    }

    /// Makes ready what is due at `now`, or everything.
    fn release(&mut self, now: Option<Instant>) {
        let is_due = |at: Instant| now.is_none_or(|now| at <= now);
        while let Some(&(_, id)) = self.due.front().filter(|(at, _)| is_due(*at)) {
            self.due.pop_front();
            self.ready.extend(self.opened.remove(&id));
        }
        if self.flood_due.take_if(|at| is_due(*at)).is_some() {
            self.ready.extend(std::mem::take(&mut self.left_out).into_values());
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.due.front().map(|(at, _)| *at).into_iter().chain(self.flood_due).min()
    }
}

#[derive(Default)]
pub(crate) struct ConnectionLog {
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl ConnectionLog {
    /// Whether a connection gets a record. One that should, but is part of a flood, is counted.
    pub(crate) fn admits(&self, account: &Account, row: usize, outcome: Outcome) -> bool {
        let refused = matches!(outcome, Outcome::Refused(_));
        if account.level() < if refused { Log::Denied } else { Log::All } {
            return false;
        }
        let admitted = self.queue.lock().take_token(account.key(), refused, Instant::now());
        if !admitted {
            self.leave_out(account, row, 1);
        }
        admitted
    }

    pub(crate) fn leave_out(&self, account: &Account, row: usize, count: u64) {
        let mut queue = self.queue.lock();
        let record = queue.left_out.entry((account.key(), row));
        *record.or_insert_with(|| account.record(row, Event::LeftOut, now())).left_out.get_or_insert(0) += count;
        if queue.flood_due.is_none() {
            queue.flood_due = Some(Instant::now() + FLOOD_INTERVAL);
            self.changed.notify_all();
        }
    }

    /// `id` tells which start an end belongs to.
    pub(super) fn add(&self, id: u64, record: LogRecord) {
        let mut queue = self.queue.lock();
        if record.event == Event::Open {
            queue.opened.insert(id, record);
            queue.due.push_back((Instant::now() + SHORT, id));
        } else {
            queue.opened.remove(&id);
            queue.ready.push_back(record);
        }
        self.changed.notify_all();
    }

    pub(super) fn forget(&self, account: &Account) {
        self.queue.lock().buckets.remove(&Some(account.key()));
    }

    /// Waits for up to `limit` until all is written.
    pub(crate) fn flush(&self, limit: Duration) {
        let mut queue = self.queue.lock();
        queue.release(None);
        self.changed.notify_all();
        self.changed.wait_while_for(&mut queue, |queue| queue.is_writing || !queue.ready.is_empty(), limit);
    }

    /// The writing thread.
    pub(super) fn write_to(self: Arc<Self>, socket: &UnixDatagram) -> ! {
        let (mut queue, mut has_failed) = (self.queue.lock(), false);
        loop {
            queue.release(Some(Instant::now()));
            if let Some(record) = queue.ready.pop_front() {
                queue.is_writing = true;
                let send = || socket.send_to(journald::encode(&record).as_bytes(), journald::SOCKET);
                let error = MutexGuard::unlocked(&mut queue, send).err();
                if !std::mem::replace(&mut has_failed, error.is_some()) {
                    error.inspect(|error| tracing::warn!("the journal takes no record of the connection log: {error}"));
                }
                continue;
            }
            queue.is_writing = false;
            self.changed.notify_all();
            match queue.deadline() {
                Some(deadline) => _ = self.changed.wait_until(&mut queue, deadline),
                None => self.changed.wait(&mut queue),
            }
        }
    }
}
