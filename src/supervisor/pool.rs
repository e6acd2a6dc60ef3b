//! How many receivers a supervisor has, on which cores, and how they are woken. No I/O and no clock.
//!
//! The kernel wakes a receiver on its caller's core, and then the caller on the receiver's. That is fastest for one
//! caller, but it draws several busy ones onto one core. So these get receivers that are pinned to each core if their
//! calls are switched. Calls that stay on the bridge are too short for that to pay, since each call wakes every
//! receiver. For those the scheduler picks the cores.

use std::time::{Duration, Instant};

use bypassd_sys::process::Tid;

/// Every call wakes all receivers that wait, so more would cost more than they bring.
pub(crate) const MAX_RECEIVERS: usize = 8;
/// The load is measured over this long.
const WINDOW: Duration = Duration::from_millis(10);
/// With fewer calls than this in a window, it does not matter where the callers run.
const MIN_CALLS: u32 = 20;
/// Receivers stay for this long after they were last needed.
const LINGER: Duration = Duration::from_millis(100);

/// A receiver's number, from which its core follows.
pub(crate) type Seat = usize;

/// The `connect` calls of one window.
#[derive(Default)]
struct Load {
    callers: Vec<Tid>,
    calls: u32,
    switches: u32,
    /// The time that the switches took.
    busy: Duration,
}

pub(crate) struct Pool {
    taken: [bool; MAX_RECEIVERS],
    /// The cores to use, while there are several receivers.
    cores: Vec<usize>,
    wanted: usize,
    wanted_until: Instant,
    window_start: Instant,
    load: Load,
    /// In the last window, several threads made many calls that stayed on the bridge.
    is_spread: bool,
}

impl Pool {
    /// The first receiver has seat 0.
    pub(crate) fn new(now: Instant) -> Self {
        let (taken, (cores, load, is_spread)) = (std::array::from_fn(|seat| seat == 0), Default::default());
        Self { taken, cores, wanted: 1, wanted_until: now, window_start: now, load, is_spread }
    }

    fn len(&self) -> usize {
        self.taken.iter().filter(|&&taken| taken).count()
    }

    /// Notes a `connect`, and how long its switch took if it had one. `cores` lists those that may be used.
    pub(crate) fn note(
        &mut self,
        caller: Tid,
        switch: Option<Duration>,
        now: Instant,
        cores: impl FnOnce() -> Vec<usize>,
    ) {
        let load = &mut self.load;
        (load.calls, load.switches) = (load.calls + 1, load.switches + u32::from(switch.is_some()));
        load.busy += switch.unwrap_or_default();
        if load.callers.len() < MAX_RECEIVERS && !load.callers.contains(&caller) {
            load.callers.push(caller);
        }
        let window = now - self.window_start;
        if window < WINDOW {
            return;
        }
        let (load, share) = (std::mem::take(load), |time: Duration| time.div_duration_f32(window));
        let is_crowded = load.callers.len() > 1 && share(WINDOW * load.calls) >= MIN_CALLS as f32;
        (self.window_start, self.is_spread) = (now, is_crowded && 2 * load.switches < load.calls);
        // A second receiver comes once the first is busy for a quarter of the time.
        let needed = if is_crowded { ((8.0 * share(load.busy)) as usize).max(1) } else { 1 };
        if needed > 1 && self.len() == 1 {
            self.cores = cores();
        }
        // Two for each core, since a receiver sleeps while its caller takes the new socket.
        let needed = if self.cores.len() > 1 { needed.min(load.callers.len()).min(2 * self.cores.len()) } else { 1 };
        if needed >= self.wanted || self.wanted_until <= now {
            (self.wanted, self.wanted_until) = (needed, now + LINGER);
        }
    }

    /// Whether the kernel is to wake each side of a call on the other's core.
    pub(crate) fn is_synchronous(&self) -> bool {
        !self.is_spread || self.len() > 1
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
        (self.len() > 1).then(|| self.cores[rank % self.cores.len()])
    }

    /// When a receiver has to ask [`Self::dismiss`] again.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        (self.len() > 1).then_some(self.wanted_until + WINDOW)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SWITCH: Option<Duration> = Some(Duration::from_micros(90));

    /// A window in which `callers` threads take turns at `calls` calls. Gives when it ends.
    fn load(
        pool: &mut Pool,
        start: Instant,
        (callers, calls): (u32, u32),
        switch: Option<Duration>,
        cores: usize,
    ) -> Instant {
        for call in 1..=calls {
            let (caller, now) = (Tid((call % callers) as i32), start + WINDOW * call / calls);
            pool.note(caller, switch, now, || (0..cores).collect());
        }
        start + WINDOW
    }

    fn fill(pool: &mut Pool) -> usize {
        while pool.add().is_some() {}
        pool.len()
    }

    #[test]
    fn receivers_are_added_only_for_several_busy_callers_on_several_cores() {
        for (calls, switch, cores, receivers, synchronous) in [
            ((1, 100), SWITCH, 4, 1, true),
            ((1, 100), None, 4, 1, true),
            ((4, 10), SWITCH, 4, 1, true),
            ((4, 10), None, 4, 1, true),
            ((4, 100), SWITCH, 1, 1, true),
            ((4, 100), None, 4, 1, false),
            ((3, 100), SWITCH, 4, 3, true),
            ((16, 100), SWITCH, 2, 4, true),
            ((16, 1000), SWITCH, 64, MAX_RECEIVERS, true),
        ] {
            let now = Instant::now();
            let mut pool = Pool::new(now);
            load(&mut pool, now, calls, switch, cores);
            assert_eq!(
                (fill(&mut pool), pool.is_synchronous()),
                (receivers, synchronous),
                "{calls:?} {switch:?} {cores}"
            );
        }
    }

    #[test]
    fn they_are_pinned_in_turn_and_all_but_one_end_after_the_load() {
        let start = Instant::now();
        let mut pool = Pool::new(start);
        let end = load(&mut pool, start, (4, 100), SWITCH, 2);
        assert_eq!((fill(&mut pool), [0, 1, 2, 3].map(|seat| pool.core(seat))), (4, [0, 1, 0, 1].map(Some)));
        assert!(!pool.dismiss(0, end + LINGER));
        let deadline = pool.deadline().unwrap();
        assert_eq!([0, 3, 1, 2].map(|seat| pool.dismiss(seat, deadline)), [true, true, true, false]);
        assert_eq!((pool.core(2), pool.deadline(), pool.add()), (None, None, None));
    }

    #[test]
    fn a_receiver_that_cannot_start_is_not_tried_again_at_once() {
        let start = Instant::now();
        let mut pool = Pool::new(start);
        load(&mut pool, start, (4, 100), SWITCH, 2);
        let seat = pool.add().unwrap();
        pool.cancel(seat);
        assert_eq!((pool.add(), pool.core(0)), (None, None));
    }
}
