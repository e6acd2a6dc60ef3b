//! The meter's open connections, in a memory file that systemd's store keeps through a crash of the daemon.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use bypassd_sys::shared::SharedWords;

use super::connection::{Connection, WORDS};

/// A page takes memory only once it is used, and freed slots are used first.
const SLOTS: usize = 1 << 18;

/// A connection that an earlier daemon has left, with its slot and its account's key.
pub(super) type Inherited = (usize, u64, Connection);

/// The first word counts the slots that were ever used. A slot is free while its first word, the cookie, is 0.
pub struct Table {
    memory: SharedWords,
    free: Vec<usize>,
}

impl Table {
    /// Also gives what the file holds.
    pub fn open(file: BorrowedFd<'_>) -> io::Result<(Self, Vec<Inherited>)> {
        let mut table = Self { memory: SharedWords::map(file, (1 + SLOTS) * WORDS)?, free: Vec::new() };
        let mut left = Vec::new();
        for slot in (0..table.used().load(Relaxed) as usize).take(SLOTS) {
            let words = std::array::from_fn(|index| table.slot(slot)[index].load(Relaxed));
            match Some(words).filter(|words| words[0] != 0).and_then(Connection::from_words) {
                Some((account, connection)) => left.push((slot, account, connection)),
                None => table.free.push(slot),
            }
        }
        Ok((table, left))
    }

    fn used(&self) -> &AtomicU64 {
        &self.memory.words()[0]
    }

    fn slot(&self, slot: usize) -> &[AtomicU64] {
        &self.memory.words()[(1 + slot) * WORDS..][..WORDS]
    }

    /// A free slot, unless the table is full.
    pub(super) fn take_slot(&mut self) -> Option<usize> {
        let grow = |used| (used < SLOTS as u64).then_some(used + 1);
        self.free.pop().or_else(|| self.used().fetch_update(Relaxed, Relaxed, grow).ok().map(|slot| slot as usize))
    }

    /// The cookie is written last.
    pub(super) fn write(&self, slot: usize, account: u64, connection: Connection) {
        let words = self.slot(slot).iter().zip(connection.to_words(account));
        words.rev().for_each(|(word, value)| word.store(value, Release));
    }

    pub(super) fn clear(&mut self, slot: usize) {
        self.slot(slot)[0].store(0, Release);
        self.free.push(slot);
    }
}
