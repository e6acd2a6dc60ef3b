//! A timer for the deadlines of waiting clients, which are nearly always put off before they come.
//!
//! A time limit on `poll` starts and cancels a kernel timer at each sleep, which is twice for each client.

use std::io;
use std::time::Instant;

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::events::{Events, Token};

pub(crate) struct Timer {
    timer: TimerFd,
    set_for: Option<Instant>,
}

impl Timer {
    pub(crate) fn new(events: &Events) -> io::Result<Self> {
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        events.watch(&timer, Token::Timer, libc::EPOLLIN | libc::EPOLLET)?;
        Ok(Self { timer, set_for: None })
    }

    /// Wakes the thread at `deadline`, or before. Gives the deadline back if it has passed, or cannot be set.
    pub(crate) fn wake_by(&mut self, deadline: Instant) -> Option<Instant> {
        let now = Instant::now();
        if self.set_for.is_some_and(|set_for| now < set_for && set_for <= deadline) {
            return None;
        }
        let set = |timer: &TimerFd| timer.set(Expiration::OneShot((deadline - now).into()), TimerSetTimeFlags::empty());
        if deadline <= now || set(&self.timer).is_err() {
            return Some(deadline);
        }
        self.set_for = Some(deadline);
        None
    }
}
