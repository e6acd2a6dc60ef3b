//! When a container's open connections are next checked against its network. No I/O: the time is an argument.

use std::time::{Duration, Instant};

/// A link that comes up changes the host's routes many times. One check afterwards is enough.
const DELAY: Duration = Duration::from_millis(50);
/// Every supervisor makes that check, so it comes later by this much for each, and their work together has a bound.
const DELAY_FOR_EACH: Duration = Duration::from_millis(5);
const MAX_DELAY: Duration = Duration::from_secs(1);
/// The pause after a check has failed.
const RETRY: Duration = Duration::from_millis(250);
/// `iptables-legacy` announces no change, so a container that may use it is polled.
const POLL: Duration = Duration::from_secs(1);
/// How long `podman network reload` may take to put a network back.
const RELOAD: Duration = Duration::from_secs(10);

/// It is only asked for checks while the container may hold a switched socket.
#[derive(Default)]
pub(crate) struct Schedule {
    due: Option<Instant>,
    /// The last check failed, and `due` is its next try.
    retrying: bool,
    polls: u32,
    /// Networks that are down for a reload, and until when we wait for them.
    reloading: Vec<(String, Instant)>,
}

impl Schedule {
    fn no_later_than(&mut self, time: Instant) {
        self.due = self.due.into_iter().chain([time]).min();
    }

    /// The kernel has announced a change: in the container's `own` namespace, or in the host's, which all `supervisors` watch.
    pub(crate) fn after_change(&mut self, own: bool, supervisors: usize, now: Instant) {
        let delay = if own { Duration::ZERO } else { (DELAY + DELAY_FOR_EACH * supervisors as u32).min(MAX_DELAY) };
        self.no_later_than(now + delay);
    }

    /// The view knows of a change that no check has dealt with.
    pub(crate) fn request(&mut self, now: Instant) {
        if !self.retrying {
            self.no_later_than(now);
        }
    }

    pub(crate) fn poll_legacy(&mut self, now: Instant) {
        self.due.get_or_insert(now + POLL);
    }

    /// Gives whether this poll is to scan for sockets: polls 1, 2, 4, 8 and so on do. Polling stops when a scan
    /// finds none.
    pub(crate) fn count_poll(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        self.polls.is_power_of_two()
    }

    pub(crate) fn finish(&mut self, succeeded: bool, has_host_sockets: bool, now: Instant) {
        self.retrying = !succeeded && has_host_sockets;
        self.due = self.retrying.then(|| now + RETRY);
        if !has_host_sockets {
            self.polls = 0;
        }
    }

    /// Holds checks back while a network is gone, perhaps only for a reload.
    pub(crate) fn await_reload(&mut self, network_id: String, now: Instant) {
        self.reloading.push((network_id, now + RELOAD));
    }

    pub(crate) fn end_reloads(&mut self, is_attached: impl Fn(&str) -> bool) {
        self.reloading.retain(|(network_id, _)| !is_attached(network_id));
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.reloading.iter().map(|(_, until)| *until).chain([self.due?]).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_change_waits_longer_with_more_containers_and_an_own_one_not_at_all() {
        let now = Instant::now();
        for (own, supervisors, millis) in [(true, 100, 0), (false, 1, 55), (false, 100, 550), (false, 1000, 1000)] {
            let mut schedule = Schedule::default();
            schedule.after_change(own, supervisors, now);
            schedule.after_change(false, supervisors, now + DELAY);
            assert_eq!(schedule.deadline(), Some(now + Duration::from_millis(millis)));
        }
    }

    #[test]
    fn a_failed_check_stays_due_after_a_pause_until_one_succeeds() {
        let (mut schedule, mut now) = (Schedule::default(), Instant::now());
        for _ in 0..3 {
            schedule.finish(false, true, now);
            schedule.request(now);
            now += RETRY;
            assert_eq!(schedule.deadline(), Some(now));
        }
        schedule.finish(true, true, now);
        assert_eq!(schedule.deadline(), None);
        schedule.request(now);
        assert_eq!(schedule.deadline(), Some(now));
    }

    #[test]
    fn a_reload_holds_a_check_back_until_its_network_returns() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        schedule.await_reload("n1".into(), now);
        assert_eq!(schedule.deadline(), None);
        schedule.request(now);
        schedule.end_reloads(|id| id == "n2");
        assert_eq!(schedule.deadline(), Some(now + RELOAD));
        schedule.end_reloads(|id| id == "n1");
        assert_eq!(schedule.deadline(), Some(now));
    }

    #[test]
    fn polls_scan_ever_more_rarely_and_start_anew_with_the_next_socket() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        schedule.poll_legacy(now);
        schedule.poll_legacy(now + POLL / 2);
        assert_eq!(schedule.deadline(), Some(now + POLL));
        assert_eq!((1..=10).filter(|_| schedule.count_poll()).collect::<Vec<_>>(), [1, 2, 4, 8]);
        schedule.finish(true, false, now);
        assert!(schedule.count_poll());
    }
}
