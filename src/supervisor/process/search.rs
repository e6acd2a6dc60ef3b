//! A bound on the time that goes into searching one large descriptor table, for epoll instances or for duplicates.

use std::time::{Duration, Instant};

/// Tables up to this size are searched as often as need be.
const FREE: usize = 1024;
/// For each further descriptor, the table has to go this long without a search. That is some fifty times what it
/// costs to look at one.
const PAUSE_FOR_EACH: Duration = Duration::from_micros(125);
/// Searches are allowed until the pauses that they have earned add up to this, so a rare one costs a program nothing.
const CREDIT: Duration = Duration::from_millis(2500);

#[derive(Default)]
pub(crate) struct Allowance {
    /// When the pauses for all searches so far will have passed.
    paid_at: Option<Instant>,
}

impl Allowance {
    pub(crate) fn spend(&mut self, descriptors: usize, now: Instant) {
        if descriptors > FREE {
            let from = self.paid_at.map_or(now, |paid_at| paid_at.max(now));
            self.paid_at = Some(from + PAUSE_FOR_EACH * (descriptors - FREE) as u32);
        }
    }

    /// While the allowance is used up, the table's connections stay on the bridge.
    pub(crate) fn is_used_up(&self, now: impl FnOnce() -> Instant) -> bool {
        self.paid_at.is_some_and(|paid_at| paid_at > now() + CREDIT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repeated_searches_of_a_large_table_use_it_up() {
        let (mut allowance, now) = (Allowance::default(), Instant::now());
        (0..1000).for_each(|_| allowance.spend(FREE, now));
        allowance.spend(15_000, now);
        assert!(!allowance.is_used_up(|| now));
        allowance.spend(15_000, now);
        assert!(allowance.is_used_up(|| now) && !allowance.is_used_up(|| now + Duration::from_secs(1)));
    }
}
