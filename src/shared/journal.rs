//! One namespace's calls in flight and its counters, in memory that systemd keeps through a crash.
//!
//! The kernel delivers a notification only once, so it is received straight into this memory.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use bypassd_core::policy::Reason;
use bypassd_sys::seccomp::RawNotification;
use bypassd_sys::shared::SharedWords;
use nix::sys::memfd::{MFdFlags, memfd_create};

/// The layout: this word, then the rows of counters, then the slots, then [`LANDLOCK`].
const VERSION: u64 = 1;
/// Containers of a namespace beyond this many share the last row.
pub const ROWS: usize = 64;
const WAYS: usize = 8;
/// Room for reasons that are yet to be added.
const REASONS: usize = 40;
const ROW: usize = WAYS + 3 * REASONS;
const _: () = assert!(Reason::ALL.len() <= REASONS);
/// Slot 0 holds the call being handled, and the others hold parked calls.
pub const SLOTS: usize = 4097;
const SLOT: usize = 12;
const FIRST_SLOT: usize = 1 + ROWS * ROW;
/// This word is 1 once a program in the namespace has used Landlock.
const LANDLOCK: usize = FIRST_SLOT + (SLOTS + 1) * SLOT;

/// What became of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Outcome {
    SwitchedOut,
    SwitchedIn,
    /// To a container on another host.
    RemoteOut,
    RemoteIn,
    /// To a neighbour.
    Paired,
    /// A pair that the sockmap helper has joined.
    Joined,
    /// The server's side of those two.
    PairedIn,
    JoinedIn,
    /// An outbound connection that stays on the bridge.
    Left(Reason),
    /// A client of a published port that is served through the relay.
    Relayed(Reason),
    Refused(Reason),
}

impl Outcome {
    pub fn all() -> impl Iterator<Item = Self> {
        let kinds = [Self::Left, Self::Relayed, Self::Refused];
        let reasoned = kinds.into_iter().flat_map(|kind| Reason::ALL.iter().copied().map(kind));
        [Self::SwitchedOut, Self::SwitchedIn, Self::RemoteOut, Self::RemoteIn, Self::Paired, Self::Joined]
            .into_iter()
            .chain([Self::PairedIn, Self::JoinedIn])
            .chain(reasoned)
    }

    fn column(self) -> usize {
        match self {
            Self::SwitchedOut => 0,
            Self::SwitchedIn => 1,
            Self::RemoteOut => 2,
            Self::RemoteIn => 3,
            Self::Paired => 4,
            Self::Joined => 5,
            Self::PairedIn => 6,
            Self::JoinedIn => 7,
            Self::Left(reason) => WAYS + reason as usize,
            Self::Relayed(reason) => WAYS + REASONS + reason as usize,
            Self::Refused(reason) => WAYS + 2 * REASONS + reason as usize,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub notification: &'a RawNotification,
    /// The serial number of the listener that it came from. 0 marks a free slot.
    pub source: &'a AtomicU64,
    /// What a handler has to undo if it dies halfway.
    pub note: &'a AtomicU64,
}

impl Slot<'_> {
    pub fn copy_from(self, other: Slot<'_>) {
        // The source comes last, so a crash halfway leaves the slot free.
        self.clear();
        let from = other.notification.iter().chain([other.note, other.source]);
        for (to, from) in self.notification.iter().chain([self.note, self.source]).zip(from) {
            to.store(from.load(Relaxed), Release);
        }
    }

    pub fn clear(self) {
        self.source.store(0, Relaxed);
    }
}

#[derive(Debug)]
pub struct Journal {
    memory: Arc<SharedWords>,
    /// Where this handle has its slot 0.
    first: usize,
}

impl Journal {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file = memfd_create("bypassd-journal", MFdFlags::MFD_CLOEXEC)?;
        Ok((Self::open(file.as_fd())?, file))
    }

    pub fn open(file: BorrowedFd<'_>) -> io::Result<Self> {
        let memory = SharedWords::map(file, LANDLOCK + 1)?;
        match memory.words()[0].compare_exchange(0, VERSION, Relaxed, Relaxed) {
            Ok(_) | Err(VERSION) => Ok(Self { memory: Arc::new(memory), first: 0 }),
            Err(other) => Err(io::Error::other(format!("the journal has format {other}, not {VERSION}"))),
        }
    }

    /// The same counters, with a slot 0 of its own, which lies behind the others.
    pub fn for_worker(&self) -> Self {
        Self { memory: Arc::clone(&self.memory), first: SLOTS }
    }

    pub fn slot(&self, index: usize) -> Slot<'_> {
        let words = &self.memory.words()[FIRST_SLOT + (self.first + index) * SLOT..][..SLOT];
        let (notification, rest) = words.split_first_chunk().expect("a slot is longer than a notification");
        Slot { notification, source: &rest[0], note: &rest[1] }
    }

    /// The slots that are in use. Reading a page of shared memory allocates it, so this stops at the first slot
    /// that was never used: slots are taken lowest first.
    pub fn occupied(&self) -> Vec<usize> {
        let used = |&index: &usize| index == 0 || self.slot(index).notification[0].load(Relaxed) != 0;
        let slots = if self.first == 0 { SLOTS } else { 1 };
        (0..slots).take_while(used).filter(|&index| self.slot(index).source.load(Relaxed) != 0).collect()
    }

    pub fn has_seen_landlock(&self) -> bool {
        self.memory.words()[LANDLOCK].load(Relaxed) != 0
    }

    pub fn note_landlock(&self) {
        self.memory.words()[LANDLOCK].store(1, Relaxed);
    }

    fn counter(&self, row: usize, outcome: Outcome) -> &AtomicU64 {
        &self.memory.words()[1 + row.min(ROWS - 1) * ROW + outcome.column()]
    }

    /// Gives the count before.
    pub fn add(&self, row: usize, outcome: Outcome, amount: u64) -> u64 {
        self.counter(row, outcome).fetch_add(amount, Relaxed)
    }

    pub fn count(&self, row: usize, outcome: Outcome) -> u64 {
        self.counter(row, outcome).load(Relaxed)
    }

    pub fn clear_row(&self, row: usize) {
        Outcome::all().for_each(|outcome| self.counter(row, outcome).store(0, Relaxed));
    }
}
