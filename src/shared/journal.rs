//! The journal: one namespace's trapped calls in flight and its connection counters, in shared memory that systemd's
//! store keeps through a crash of the daemon.
//!
//! The kernel delivers a seccomp notification only once, so it is received straight into this memory.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bypassd_core::policy::Reason;
use bypassd_sys::seccomp::RawNotification;
use bypassd_sys::shared::SharedWords;
use nix::sys::memfd::{MFdFlags, memfd_create};

/// The layout: this word, then the rows of counters, then the slots, then a word for each [`Used`], and
/// then the rows of [`Total`]s, and then more rows of counters, for the outcomes that the first have no room for.
const VERSION: u64 = 1;
/// Containers of a namespace beyond this many share the last row.
pub(crate) const ROWS: usize = 64;
/// A row has a column for each [`Outcome`] without a reason, and then three for each reason.
const PATHS: usize = 8;
const REASONS: usize = 40;
const ROW_WORDS: usize = PATHS + 3 * REASONS;
const _: () = assert!(Reason::ALL.len() <= 2 * REASONS);
/// A call keeps one slot from when it is received until it is answered.
pub(crate) const SLOTS: usize = 4160;
/// Slots are taken lowest first, except that the first release used this one for its second thread.
const DETACHED_SLOT: usize = 4097;
const SLOT_WORDS: usize = 12;
const FIRST_SLOT: usize = 1 + ROWS * ROW_WORDS;
const FIRST_USED: usize = FIRST_SLOT + SLOTS * SLOT_WORDS;
const FIRST_TOTAL: usize = FIRST_USED + 2;
const TOTALS: usize = 3;
const FIRST_LATER_ROW: usize = FIRST_TOTAL + ROWS * TOTALS;
const WORDS: usize = FIRST_LATER_ROW + ROWS * ROW_WORDS;

/// What a program in the namespace may have used, so that the daemon has to allow for it from then on.
#[derive(Clone, Copy)]
pub(crate) enum Used {
    Landlock,
    IoUring,
}

/// What a container has moved over switched sockets.
#[derive(Clone, Copy)]
pub enum Total {
    Sent,
    Received,
    /// The connections whose bytes are missing from the other two, in whole or in part.
    Uncounted,
}

/// What became of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Outcome {
    SwitchedOut,
    SwitchedIn,
    /// To a container on another host.
    RemoteOut,
    RemoteIn,
    /// To a container on the same host and network, over a loopback pair.
    Paired,
    /// A pair that the sockmap helper has joined.
    Joined,
    /// The server's side of `Paired`, and next that of `Joined`.
    PairedIn,
    JoinedIn,
    /// Through the network's proxy, on a socket that the program holds.
    Proxied,
    /// An outbound connection that stays on the bridge.
    Left(Reason),
    /// A client of a published port that is served through the relay.
    Relayed(Reason),
    Refused(Reason),
}

impl Outcome {
    pub fn all() -> impl Iterator<Item = Self> {
        let kinds = [Self::Left, Self::Relayed, Self::Refused];
        let with_reason = kinds.into_iter().flat_map(|kind| Reason::ALL.iter().copied().map(kind));
        [Self::SwitchedOut, Self::SwitchedIn, Self::RemoteOut, Self::RemoteIn, Self::Paired, Self::Joined]
            .into_iter()
            .chain([Self::PairedIn, Self::JoinedIn, Self::Proxied])
            .chain(with_reason)
    }

    pub(crate) fn is_switched(self) -> bool {
        self.column() % ROW_WORDS < PATHS
    }

    pub(crate) fn column(self) -> usize {
        let of = |kind: usize, why: usize| why / REASONS * ROW_WORDS + PATHS + kind * REASONS + why % REASONS;
        match self {
            Self::SwitchedOut => 0,
            Self::SwitchedIn => 1,
            Self::RemoteOut => 2,
            Self::RemoteIn => 3,
            Self::Paired => 4,
            Self::Joined => 5,
            Self::PairedIn => 6,
            Self::JoinedIn => 7,
            Self::Proxied => ROW_WORDS,
            Self::Left(reason) => of(0, reason as usize),
            Self::Relayed(reason) => of(1, reason as usize),
            Self::Refused(reason) => of(2, reason as usize),
        }
    }
}

/// The words that hold one trapped call.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub notification: &'a RawNotification,
    /// The serial number of the seccomp listener that the call came from. 0 marks a free slot.
    pub source: &'a AtomicU64,
    /// What the next daemon has to undo, if this one dies halfway through the call.
    pub note: &'a AtomicU64,
}

impl Slot<'_> {
    fn is_taken(self) -> bool {
        self.source.load(Acquire) != 0
    }

    /// Frees it. Its ID stays other than 0, to show that it has been used.
    pub(crate) fn clear(self) {
        self.notification[0].store(1, Relaxed);
        self.source.store(0, Release);
    }
}

#[derive(Debug)]
pub struct Journal {
    memory: SharedWords,
}

impl Journal {
    pub(crate) fn create() -> io::Result<(Self, OwnedFd)> {
        let file = memfd_create("bypassd-journal", MFdFlags::MFD_CLOEXEC)?;
        Ok((Self::open(file.as_fd())?, file))
    }

    pub fn open(file: BorrowedFd<'_>) -> io::Result<Self> {
        let has_totals = nix::sys::stat::fstat(file)?.st_size as usize > FIRST_TOTAL * size_of::<u64>();
        let journal = Self { memory: SharedWords::map(file, WORDS)? };
        match journal.memory.words()[0].compare_exchange(0, VERSION, Relaxed, Relaxed) {
            Ok(_) => {}
            Err(VERSION) if has_totals => {}
            // The first release kept no bytes.
            Err(VERSION) => {
                for row in 0..ROWS {
                    let switched = Outcome::all().take(PATHS).map(|outcome| journal.count(row, outcome));
                    journal.total(row, Total::Uncounted).store(switched.sum(), Relaxed);
                }
            }
            Err(other) => return Err(io::Error::other(format!("the journal has format {other}, not {VERSION}"))),
        }
        Ok(journal)
    }

    pub fn slot(&self, index: usize) -> Slot<'_> {
        let words = &self.memory.words()[FIRST_SLOT + index * SLOT_WORDS..][..SLOT_WORDS];
        let (notification, rest) = words.split_first_chunk().expect("a slot is longer than a notification");
        Slot { notification, source: &rest[0], note: &rest[1] }
    }

    /// The lowest slot that is free. Only one thread at a time may look for one and fill it.
    pub(crate) fn free_slot(&self) -> Option<usize> {
        (0..SLOTS).find(|&index| !self.slot(index).is_taken())
    }

    /// The slots that are in use. Reading a page of shared memory allocates it, so this stops at the first slot
    /// that was never used.
    pub fn occupied(&self) -> Vec<usize> {
        let was_used = |slot: Slot<'_>| slot.is_taken() || slot.notification[0].load(Relaxed) != 0;
        let used = (1..SLOTS).find(|&index| !was_used(self.slot(index))).unwrap_or(SLOTS);
        let detached = (used <= DETACHED_SLOT).then_some(DETACHED_SLOT);
        (0..used).chain(detached).filter(|&index| self.slot(index).is_taken()).collect()
    }

    pub(crate) fn has_seen(&self, used: Used) -> bool {
        self.memory.words()[FIRST_USED + used as usize].load(Relaxed) != 0
    }

    pub(crate) fn note(&self, used: Used) {
        self.memory.words()[FIRST_USED + used as usize].store(1, Relaxed);
    }

    fn counter(&self, row: usize, outcome: Outcome) -> &AtomicU64 {
        let (first, column) = ([1, FIRST_LATER_ROW][outcome.column() / ROW_WORDS], outcome.column() % ROW_WORDS);
        &self.memory.words()[first + row.min(ROWS - 1) * ROW_WORDS + column]
    }

    /// Gives the count from before the addition.
    pub(crate) fn add(&self, row: usize, outcome: Outcome, amount: u64) -> u64 {
        self.counter(row, outcome).fetch_add(amount, Relaxed)
    }

    pub fn count(&self, row: usize, outcome: Outcome) -> u64 {
        self.counter(row, outcome).load(Relaxed)
    }

    pub fn total(&self, row: usize, total: Total) -> &AtomicU64 {
        &self.memory.words()[FIRST_TOTAL + row.min(ROWS - 1) * TOTALS + total as usize]
    }

    pub(crate) fn clear_row(&self, row: usize) {
        for total in [Total::Sent, Total::Received, Total::Uncounted] {
            self.total(row, total).store(0, Relaxed);
        }
        Outcome::all().for_each(|outcome| self.counter(row, outcome).store(0, Relaxed));
    }
}
