//! Ending switched connections that the container's network no longer allows.

use std::time::{Duration, Instant};

use super::Site;
use crate::ports::inbox::Recipient;
use crate::switched::{Way, census};
use crate::sys::tcp;

/// Each container start changes Podman's namespace many times. One look afterwards is enough.
const SETTLE: Duration = Duration::from_millis(50);
/// Every supervisor takes that look, so it comes later by this much for each, and their work together has a bound.
const SETTLE_FOR_EACH: Duration = Duration::from_millis(5);
/// `iptables-legacy` announces nothing.
const PATROL: Duration = Duration::from_secs(1);
/// How long `podman network reload` may take to put a network back.
const RELOAD: Duration = Duration::from_secs(10);

fn settling() -> Duration {
    (SETTLE + SETTLE_FOR_EACH * Recipient::count() as u32).min(PATROL)
}

#[derive(Default)]
pub struct Review {
    /// The container may hold a switched connection.
    exposed: bool,
    due: Option<Instant>,
    patrols: u32,
    /// Networks that are down for a reload, and until when we wait for them.
    away: Vec<(String, Instant)>,
}

impl Review {
    fn schedule(&mut self, delay: Duration) {
        if self.exposed {
            self.due = self.due.into_iter().chain([Instant::now() + delay]).min();
        }
    }

    pub fn is_exposed(&self) -> bool {
        self.exposed
    }

    pub fn after_change(&mut self, own: bool) {
        self.schedule(if own { Duration::ZERO } else { settling() });
    }

    pub fn patrol(&mut self) {
        if self.due.is_none() {
            self.schedule(PATROL);
        }
    }

    pub fn excuse(&mut self, network: String) {
        self.away.push((network, Instant::now() + RELOAD));
    }

    pub fn welcome(&mut self, present: impl Fn(&str) -> bool) {
        self.away.retain(|(network, _)| !present(network));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.away.iter().map(|away| away.1).chain([self.due?]).max()
    }
}

impl Site {
    /// The container is about to hold a host socket. If it is the only one, no earlier change concerns it.
    pub(super) fn expose(&mut self) {
        if !std::mem::replace(&mut self.review.exposed, true) {
            (self.view.unsettled, self.review.patrols) = (false, 0);
        }
    }

    pub(super) fn review(&mut self) {
        self.review.due = None;
        if self.view.refresh().is_err() {
            return self.review.schedule(PATROL);
        }
        // A patrol looks for connections ever more rarely, so that it can end once there are none.
        self.review.patrols = self.review.patrols.wrapping_add(self.view.is_vigilant().into());
        let look = self.view.is_vigilant() && self.review.patrols.is_power_of_two();
        if !std::mem::take(&mut self.view.unsettled) && !look {
            return;
        }
        let mut remaining = false;
        let counted = census(self.netns_inode, &self.view.addresses.clone(), |held| {
            match self.view.is_cut_off(held.local, held.peer, held.way == Way::Host) {
                // The program sees a reset. If that fails, the socket has closed by itself.
                Ok(true) => drop(tcp::disconnect(&held.socket)),
                _ => remaining = true,
            }
        });
        self.review.exposed = remaining || counted.is_err();
    }
}
