//! Telling a call that the kernel repeats after a signal from a new one. No I/O.
//!
//! A repeat has the same registers as before, but so may a new call. It is certain only if our answer was refused.
//! The kernel can also drop an answer that it has just accepted, so in a thread that signals are known to hit, the
//! same registers are taken for a repeat as well. Under the killable wait no answer is ever refused, so there is no
//! such warning; a kernel that drops answers there gets the same guess in every thread, but only to guard a buffer.

use std::cell::Cell;

/// A call's six arguments, and where it was made.
type Registers = [u64; 7];

/// What a repeated call must be told, and could not work out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PendingReply {
    /// The connection is under way, or the socket is bound, and the caller has not heard so.
    Started,
    /// The caller's buffer has this size. We have overwritten its length with a larger one.
    BufferSize(usize),
}

impl PendingReply {
    /// Encodes this for the journal, to survive a restart. Bit 0 is `connect`'s `WAS_BLOCKING`, and bit 63 is
    /// `accept`'s `GIVING`.
    pub(super) fn note(self) -> u64 {
        match self {
            Self::Started => 0,
            Self::BufferSize(size) => (size as u64 + 1) << 1,
        }
    }

    pub(super) fn of_note(note: u64) -> Self {
        (note >> 1).checked_sub(1).map_or(Self::Started, |size| Self::BufferSize(size as usize))
    }
}

#[derive(Clone, Copy)]
struct Remembered {
    registers: Registers,
    reply: PendingReply,
    /// An answer was accepted, and may have arrived.
    doubtful: bool,
}

/// For one thread.
#[derive(Default)]
pub(crate) struct Repeats {
    last: Cell<Option<Remembered>>,
    signalled: Cell<bool>,
}

impl Repeats {
    pub(crate) fn pending(&self, registers: Registers) -> Option<PendingReply> {
        self.last.get().filter(|last| last.registers == registers).map(|last| last.reply)
    }

    pub(crate) fn is_signalled(&self) -> bool {
        self.signalled.get()
    }

    pub(crate) fn remember(&self, registers: Registers, reply: PendingReply) {
        self.last.set(Some(Remembered { registers, reply, doubtful: false }));
    }

    /// After an accepted answer, a repeat is guessed once only, and only for the very next call. `may_be_dropped` says
    /// that the kernel can lose an answer with no refusal before it.
    pub(crate) fn answered(&self, registers: Registers, accepted: bool, may_be_dropped: impl Fn() -> bool) {
        self.signalled.set(self.signalled.get() || !accepted);
        let may_be_lost =
            |reply| self.signalled.get() || (matches!(reply, PendingReply::BufferSize(_)) && may_be_dropped());
        self.last.set(self.last.get().and_then(|last| match (accepted, last.registers == registers) {
            (false, _) => Some(last),
            (true, true) => {
                (may_be_lost(last.reply) && !last.doubtful).then_some(Remembered { doubtful: true, ..last })
            }
            (true, false) => None,
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::PendingReply::{BufferSize, Started};
    use super::*;

    const CALL: Registers = [1; 7];
    const OTHER: Registers = [2; 7];

    /// What is pending for `CALL` after each of these answers.
    fn after(reply: PendingReply, kernel_drops: bool, answers: &[(Registers, bool)]) -> Vec<bool> {
        let repeats = Repeats::default();
        repeats.remember(CALL, reply);
        assert_eq!((repeats.pending(CALL), repeats.pending(OTHER)), (Some(reply), None));
        let answer = |&(registers, accepted): &(Registers, bool)| {
            repeats.answered(registers, accepted, || kernel_drops);
            repeats.pending(CALL).is_some()
        };
        answers.iter().map(answer).collect()
    }

    #[test]
    fn a_calm_thread_that_calls_again_makes_a_new_call() {
        assert_eq!(after(Started, false, &[(CALL, true)]), [false]);
    }

    #[test]
    fn after_a_refusal_one_accepted_answer_is_still_in_doubt() {
        let answers = [(CALL, false), (CALL, false), (CALL, true), (CALL, true)];
        assert_eq!(after(Started, false, &answers), [true, true, true, false]);
    }

    #[test]
    fn another_call_that_is_answered_ends_the_doubt() {
        assert_eq!(after(Started, false, &[(CALL, false), (OTHER, false), (OTHER, true)]), [true, true, false]);
    }

    #[test]
    fn a_kernel_that_drops_answers_keeps_a_buffers_size_for_one_repeat() {
        assert_eq!(after(BufferSize(4), true, &[(CALL, true), (CALL, true)]), [true, false]);
        assert_eq!(after(BufferSize(4), false, &[(CALL, true)]), [false]);
        assert_eq!(after(Started, true, &[(CALL, true)]), [false]);
    }

    #[test]
    fn a_reply_comes_back_from_the_journal() {
        for reply in [Started, BufferSize(0), BufferSize(27)] {
            assert_eq!(PendingReply::of_note(reply.note()), reply);
        }
    }
}
