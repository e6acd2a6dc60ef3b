//! A timeout for a blocking call on a descriptor that a program shares, and that we so must not make non-blocking.

use std::cell::Cell;
use std::io;
use std::time::Duration;

use nix::sys::signal::{SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

const SIGNAL: Signal = Signal::SIGALRM;

extern "C" fn ignore(_: libc::c_int) {}

thread_local! {
    /// A timer that signals this thread.
    static TIMER: Cell<Option<Timer>> = const { Cell::new(None) };
}

fn new_timer() -> io::Result<Timer> {
    // SAFETY: the handler does nothing.
    unsafe { sigaction(SIGNAL, &SigAction::new(SigHandler::Handler(ignore), SaFlags::empty(), SigSet::empty())) }?;
    let target = SigevNotify::SigevThreadId { signal: SIGNAL, thread_id: nix::unistd::gettid().as_raw(), si_value: 0 };
    Ok(Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(target))?)
}

/// A system call that sleeps in `work` for longer than `limit` fails with `EINTR`.
pub fn within<T>(limit: Duration, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let mut timer = TIMER.take().map_or_else(new_timer, Ok)?;
    timer.set(Expiration::Interval(limit.into()), TimerSetTimeFlags::empty())?;
    let result = work();
    let _ = timer.set(Expiration::OneShot(Duration::ZERO.into()), TimerSetTimeFlags::empty());
    TIMER.set(Some(timer));
    result
}
