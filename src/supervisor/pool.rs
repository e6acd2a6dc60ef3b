//! How many receivers a supervisor has, and on which cores. No I/O and no clock.
//!
//! The kernel wakes a receiver on its caller's core, and then the caller on the receiver's. So one receiver draws all
//! busy callers onto one core, and so would several that were free to move. While there are several, each is pinned.

use std::time::{Duration, Instant};

use bypassd_sys::process::Tid;

/// Every call wakes all receivers that wait, so more would cost more than they bring.
pub(crate) const MAX_RECEIVERS: usize = 8;
/// The load is measured over this long.
const WINDOW: Duration = Duration::from_millis(10);
/// Receivers stay for this long after they were last needed.
const LINGER: Duration = Duration::from_millis(100);

/// A receiver's number, from which its core follows.
pub(crate) type Seat = usize;

pub(crate) struct Pool {
    taken: [bool; MAX_RECEIVERS],
    /// The cores to use, while there are several receivers.
    cores: Vec<usize>,
    wanted: usize,
    wanted_until: Instant,
    window_start: Instant,
    /// In this window: the threads that have called `connect`, and the time that their calls took.
    callers: Vec<Tid>,
    busy: Duration,
}

pub(crate) fn knob(name: &str, default: usize) -> usize {
    std::fs::read_to_string(format!("/share/knob-{name}")).ok().and_then(|t| t.trim().parse().ok()).unwrap_or(default)
}
pub(crate) static K: std::sync::LazyLock<[usize; 6]> = std::sync::LazyLock::new(|| {
    [knob("percore", 2), knob("pin", 1), knob("min", 1), knob("a", 0), knob("b", 0), knob("c", 0)]
});

impl Pool {
    /// The first receiver has seat 0.
    pub(crate) fn new(now: Instant) -> Self {
        let (taken, (cores, callers, busy)) = (std::array::from_fn(|seat| seat == 0), Default::default());
        Self { taken, cores, wanted: 1, wanted_until: now, window_start: now, callers, busy }
    }

    fn len(&self) -> usize {
        self.taken.iter().filter(|&&taken| taken).count()
    }

    /// Notes a `connect` that a receiver has worked on from `start` until `now`. `cores` lists those that may be used.
    pub(crate) fn note(&mut self, caller: Tid, start: Instant, now: Instant, cores: impl FnOnce() -> Vec<usize>) {
        self.busy += now - start;
        if self.callers.len() < MAX_RECEIVERS && !self.callers.contains(&caller) {
            self.callers.push(caller);
        }
        let window = now - self.window_start;
        if window < WINDOW {
            return;
        }
        // Enough for each to be busy a third of the time: beyond that, calls begin to wait for one another.
        let needed = ((3.0 * self.busy.div_duration_f32(window)).ceil() as usize).min(self.callers.len().max(K[2]));
        if needed > 1 && self.len() == 1 {
            self.cores = cores();
        }
        let needed = if self.cores.len() > 1 { needed.clamp(1, (K[0] * self.cores.len()).max(1)) } else { 1 };
        if needed >= self.wanted || self.wanted_until <= now {
            (self.wanted, self.wanted_until) = (needed, now + LINGER);
        }
        (self.window_start, self.busy) = (now, Duration::ZERO);
        self.callers.clear();
    }

    /// The seat for another receiver, if one is wanted.
    pub(crate) fn add(&mut self) -> Option<Seat> {
        let seat = self.taken.iter().position(|taken| !taken).filter(|_| self.len() < self.wanted)?;
        self.taken[seat] = true;
        Some(seat)
    }

    /// The receiver for this seat could not start.
    pub(crate) fn cancel(&mut self, seat: Seat) {
        self.taken[seat] = false;
        self.wanted = self.len();
    }

    /// Whether the receiver in this seat is to end, which frees the seat. The last one never is.
    pub(crate) fn dismiss(&mut self, seat: Seat, now: Instant) -> bool {
        if self.wanted_until + WINDOW <= now {
            self.wanted = 1;
        }
        self.taken[seat] = self.len() <= self.wanted;
        !self.taken[seat]
    }

    /// The core that the receiver in this seat is to stay on.
    pub(crate) fn core(&self, seat: Seat) -> Option<usize> {
        let rank = self.taken[..seat].iter().filter(|&&taken| taken).count();
        (self.len() > 1 && K[1] == 1).then(|| self.cores[rank % self.cores.len()])
    }

    /// When a receiver has to ask [`Self::dismiss`] again.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        (self.len() > 1).then_some(self.wanted_until + WINDOW)
    }
}
