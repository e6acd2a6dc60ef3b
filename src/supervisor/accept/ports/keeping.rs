//! Keeping guests through a crash or a restart of the daemon.

use std::time::{Duration, Instant};

use bypassd_core::policy::Reason;

use super::Ports;
use crate::net::view::View;

/// A server that keeps up has taken its guest long before, and so pays nothing for the vault.
pub const KEEP_AFTER: Duration = Duration::from_millis(3);
/// The pause after the vault had no room.
const RETRY: Duration = Duration::from_millis(100);

impl Ports {
    /// Puts those in the vault who have waited long enough.
    pub(super) fn keep(&mut self, now: Instant) {
        if self.keep_at.take_if(|at| *at <= now).is_none() {
            return;
        }
        for port in &self.active {
            let guests = self.doors.get_mut(port).into_iter().flat_map(|door| &mut door.guests);
            for guest in guests.filter(|guest| guest.deposit.is_none()) {
                let due = guest.since + KEEP_AFTER;
                // An offer that is still open may yet be withdrawn, which the next daemon would not know.
                let again = if now < due || guest.is_undecided(&self.inbox_handle) {
                    due.max(now + KEEP_AFTER / 2)
                } else if guest.put_in(&self.crash_store) {
                    continue;
                } else {
                    self.keep_at = Some(now + RETRY);
                    return;
                };
                self.keep_at = self.keep_at.into_iter().chain([again]).min();
            }
        }
    }

    /// Takes in the guests of an earlier daemon.
    pub fn recover(&mut self, view: &mut View) {
        let crash_store = self.crash_store.clone();
        for (message, sockets) in crash_store.leftovers() {
            self.take_message(message, sockets, view);
        }
        self.keep_all().into_iter().for_each(|guest| self.seat(guest));
    }

    /// Takes out those for whom the vault has no room.
    fn keep_all(&mut self) -> Vec<super::PendingClient> {
        let crash_store = self.crash_store.clone();
        let left = self.sift(|guest| (guest.deposit.is_none() && !guest.put_in(&crash_store)).then_some(()));
        left.into_iter().map(|(guest, ())| guest).collect()
    }

    /// The daemon is stopping, and those who wait would end with it.
    pub fn save_all(&mut self, view: &mut View) {
        self.inbox.seal();
        self.collect(view);
        self.crash_store.close();
        self.outbox.wait_for_room();
        self.keep_all().into_iter().for_each(|guest| self.relay(guest, Reason::Restart));
        self.dial(view.namespace());
    }
}
