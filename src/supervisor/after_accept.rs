//! Answering the `getsockname` that a server makes for each new client before doing anything else. No I/O.
//!
//! A signal fails a trapped call with `EINTR` for as long as the call waits, and Apache then drops the client. So after
//! a hand-over to such a server, other clients and other `accept` calls wait for a moment, and that call does not.

use std::time::{Duration, Instant};

use bypassd_sys::process::Tid;

use super::call::Kind;

/// The call comes within microseconds, unless the server's thread has lost its CPU.
const MAX_WAIT: Duration = Duration::from_micros(500);

#[derive(Default)]
pub(crate) struct AfterAccept {
    /// The thread that last got a client, and until when its next call is waited for.
    last: Option<(Tid, Instant)>,
    /// After the hand-over before that one, the thread's next call was `getsockname`.
    name_follows: bool,
}

impl AfterAccept {
    pub(crate) fn note_hand_over(&mut self, tid: Tid, now: Instant) {
        self.last = Some((tid, now + MAX_WAIT));
    }

    pub(crate) fn note_call(&mut self, tid: Tid, kind: Kind) {
        if self.last.take_if(|(last, _)| *last == tid).is_some() {
            self.name_follows = kind == Kind::SockName;
        }
    }

    /// While a `getsockname` is expected: until when other work has to wait.
    pub(crate) fn hold_until(&self, now: impl FnOnce() -> Instant) -> Option<Instant> {
        self.last.map(|(_, until)| until).filter(|&until| self.name_follows && now() < until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_server_that_asks_for_the_name_is_waited_for_and_not_for_long() {
        let (mut after, now) = (AfterAccept::default(), Instant::now());
        for (next_call, is_held) in [(Kind::SockName, false), (Kind::Accept4, true), (Kind::Accept4, false)] {
            after.note_hand_over(Tid(1), now);
            after.note_call(Tid(2), Kind::SockName);
            assert_eq!(after.hold_until(|| now), is_held.then_some(now + MAX_WAIT));
            assert_eq!(after.hold_until(|| now + MAX_WAIT), None);
            after.note_call(Tid(1), next_call);
            assert_eq!(after.hold_until(|| now), None);
        }
    }
}
