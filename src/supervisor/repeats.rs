//! Knowing a call that the kernel repeats after a signal from a new one.
//!
//! A repeat has the same registers as before, but so may a new call. It is certain only if our answer was refused.
//! The kernel can also drop an answer that it has just accepted, so in a thread that signals are known to hit, the
//! same registers are taken for a repeat as well. Under the killable wait no answer is ever refused, so there is no
//! such warning; a kernel that drops answers there gets the same guess in every thread, but only to guard a buffer.

use std::cell::Cell;

use super::call::Call;
use crate::sys::seccomp;

/// What a repeated call must be told, and could not work out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Debt {
    /// The connection is under way, or the socket is bound, and the caller has not heard so.
    Started,
    /// The caller's buffer has this size. We have overwritten its length with a larger one.
    Room(usize),
}

impl Debt {
    /// As the journal's note holds it, for the next daemon. The lowest bit is `connect`'s, and the highest `accept`'s.
    pub fn note(self) -> u64 {
        match self {
            Self::Started => 0,
            Self::Room(room) => (room as u64 + 1) << 1,
        }
    }

    fn of_note(note: u64) -> Self {
        (note >> 1).checked_sub(1).map_or(Self::Started, |room| Self::Room(room as usize))
    }
}

#[derive(Clone, Copy)]
struct Owed {
    registers: [u64; 7],
    debt: Debt,
    /// An answer was accepted, and may have arrived.
    doubtful: bool,
}

#[derive(Default)]
pub struct Repeats {
    owed: Cell<Option<Owed>>,
    signalled: Cell<bool>,
}

impl Repeats {
    /// What is owed to this call. `note` is the journal's.
    pub fn debt(&self, call: &Call, note: u64) -> Option<Debt> {
        let owed = self.owed.get().filter(|owed| owed.registers == call.registers).map(|owed| owed.debt);
        owed.or(call.recovered.then(|| Debt::of_note(note)))
    }

    /// Whether an earlier try of this call may have done its work.
    pub fn is_repeat(&self, call: &Call) -> bool {
        self.debt(call, 0).is_some()
    }

    pub fn is_signalled(&self) -> bool {
        self.signalled.get()
    }

    pub fn owe(&self, call: &Call, debt: Debt) {
        self.owed.set(Some(Owed { registers: call.registers, debt, doubtful: false }));
    }

    /// A guess is made once only, and only for the very next call.
    pub fn answered(&self, call: &Call, accepted: bool) {
        self.signalled.set(self.signalled.get() || !accepted);
        let may_be_lost = |debt| {
            let unseen = || call.source.traps.get().killable && seccomp::may_drop_killable_answers();
            self.signalled.get() || (matches!(debt, Debt::Room(_)) && unseen())
        };
        self.owed.set(self.owed.get().and_then(|owed| match (accepted, owed.registers == call.registers) {
            (false, _) => Some(owed),
            (true, true) => (may_be_lost(owed.debt) && !owed.doubtful).then_some(Owed { doubtful: true, ..owed }),
            (true, false) => None,
        }));
    }
}
