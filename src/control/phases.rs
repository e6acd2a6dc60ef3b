//! Where each container is in its life, judged from one status to the next. The registry alone cannot tell a container
//! that is starting or stopping from one that the hook has missed: none of them has a seccomp listener.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// How long a new container may lack a seccomp listener before that counts as a fault.
const START_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// With the time at which it is overdue.
    Starting(Instant),
    Overdue,
    Supervised,
    Ended,
}

/// By container ID. `None` before the first status: a container that was there before the daemon is not starting.
#[derive(Default)]
pub(crate) struct Phases(Option<HashMap<String, Phase>>);

impl Phases {
    /// When a container next becomes overdue, which changes the status with no other event.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let phases = self.0.iter().flat_map(HashMap::values);
        phases.filter_map(|phase| if let Phase::Starting(due) = phase { Some(*due) } else { None }).min()
    }

    /// The phase that follows the container's last one.
    pub(crate) fn next(&self, id: &str, has_listener: bool, now: Instant) -> Phase {
        match self.0.as_ref().map(|phases| phases.get(id)) {
            _ if has_listener => Phase::Supervised,
            Some(Some(Phase::Supervised | Phase::Ended)) => Phase::Ended,
            Some(Some(&Phase::Starting(due))) if now < due => Phase::Starting(due),
            Some(None) => Phase::Starting(now + START_TIMEOUT),
            _ => Phase::Overdue,
        }
    }

    pub(crate) fn replace(&mut self, phases: HashMap<String, Phase>) {
        self.0 = Some(phases);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_container_that_is_newer_than_the_daemon_gets_time_to_start() {
        let (mut phases, now) = (Phases::default(), Instant::now());
        assert_eq!(phases.next("c1", false, now), Phase::Overdue);
        phases.replace(HashMap::new());
        let due = now + START_TIMEOUT;
        for (has_listener, time, expected) in [
            (false, now, Phase::Starting(due)),
            (false, now + START_TIMEOUT / 2, Phase::Starting(due)),
            (false, due, Phase::Overdue),
            (true, due, Phase::Supervised),
            (false, due, Phase::Ended),
        ] {
            assert_eq!(phases.next("c1", has_listener, time), expected);
            phases.replace([("c1".into(), expected)].into());
            assert_eq!(phases.deadline(), (time < due).then_some(due));
        }
    }
}
