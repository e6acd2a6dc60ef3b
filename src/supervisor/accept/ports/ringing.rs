//! Ringing for guests, and following up on bells that go unanswered.

use std::time::{Duration, Instant};

use bypassd_core::policy::Reason;
use bypassd_sys::netns::NetNs;

use super::bell::Fate;
use super::{PendingClient, Ports, RETRY, Wakeup};
use crate::shared::inbox::Decision;

/// When a shared port is full, a guest that has waited this long is relayed, to make room for other listeners.
const TIMEOUT: Duration = Duration::from_secs(1);

impl Ports {
    /// Rings for each guest of the port whose turn it is.
    pub fn ring(&mut self, port: u16, namespace: &NetNs) {
        while let Some(door) = self.doors.get_mut(&port)
            && let Some(index) = door.next_to_ring()
        {
            let (diversion, vary) = (door.diversion(), door.shared || door.deferring.is_none());
            let guest = &mut door.guests[index];
            let rung = match diversion.filter(|_| guest.is_switched()) {
                Some(reason) => Err(reason),
                None => self.bells.ring(guest.local, vary, namespace).map_err(|_| Reason::Limit),
            };
            let reason = match rung {
                // If the listener has closed since that moment, the first look at the bell tells.
                Ok(bell) if !bell.is_warm && bell.is_refused() => {
                    self.bells.silence(bell);
                    Reason::NoListener
                }
                Ok(mut bell) => {
                    guest.check_soon();
                    match door.deferring {
                        Some(true) => bell.knock(),
                        Some(false) => {}
                        None => guest.check_at = Instant::now(),
                    }
                    guest.bell = Some(bell);
                    continue;
                }
                Err(reason) => reason,
            };
            if let Some(guest) = door.guests.remove(index) {
                self.dismiss(guest, reason);
            }
        }
    }

    fn dismiss(&mut self, guest: PendingClient, reason: Reason) {
        let has_other_address = guest.is_published() && Some(guest.local.ip()) != self.hosts.target;
        match reason {
            // The relay dials the container's other address, as stock Podman does.
            Reason::NoListener if has_other_address => self.relay(guest, Reason::Family),
            Reason::NoListener => self.refuse(guest, reason),
            _ => self.relay(guest, reason),
        }
    }

    /// Lets a bell whose placeholder is still queued stand for the next guest. If none suits, it is given back.
    pub fn reuse_bell(&mut self, port: u16, mut bell: Wakeup) -> Option<Wakeup> {
        let guests = self.doors.get_mut(&port).into_iter().flat_map(|door| &mut door.guests);
        let Some(guest) = guests.filter(|guest| guest.bell.is_none()).find(|guest| guest.local == bell.to) else {
            return Some(bell);
        };
        bell.reused = true;
        guest.bell = Some(bell);
        guest.check_soon();
        None
    }

    pub fn retire(&mut self, bell: Wakeup) {
        self.bells.retire(bell, Instant::now());
    }

    fn follow_up(&mut self, port: u16, now: Instant, namespace: &NetNs) {
        let mut index = 0;
        while let Some(door) = self.doors.get_mut(&port)
            && let Some(further) = door.guests.range(index..).position(|guest| guest.is_due(now))
        {
            index += further;
            let crowded = door.is_crowded();
            let guest = &mut door.guests[index];
            guest.postpone_check(now);
            match guest.offer.map(|offer| self.inbox_handle.decision(offer)) {
                Some(Decision::Open) => continue,
                Some(Decision::Gone) => {
                    door.guests.remove(index);
                    continue;
                }
                Some(Decision::Confirmed) | None => guest.looked_at = true,
            }
            let Some(mut bell) = guest.take_bell() else { continue };
            let reason = match self.bells.fate(&bell, namespace) {
                Fate::Taken => Reason::Unsupervised,
                Fate::Waiting if crowded && !bell.is_proof && now - guest.since > TIMEOUT => Reason::Limit,
                Fate::Refused => Reason::NoListener,
                // Over the bridge, the client would have been reset with the listener's queue.
                Fate::Reset if bell.is_proof => Reason::NoListener,
                fate @ (Fate::Waiting | Fate::Deferred) if !bell.reused => {
                    if fate == Fate::Deferred {
                        bell.knock();
                    }
                    guest.bell = Some(bell);
                    continue;
                }
                // A new ring reaches a new listener, or wakes a worker that is idle.
                _ => {
                    self.bells.silence(bell);
                    continue;
                }
            };
            match door.guests.remove(index) {
                Some(guest) if reason == Reason::NoListener => self.dismiss(guest, reason),
                Some(guest) => self.relay_through(guest, bell, reason),
                None => {}
            }
        }
    }

    /// Does what is due, and gives the ports that have clients to admit or to ring for.
    pub fn due(&mut self, now: Instant, namespace: &NetNs) -> Vec<u16> {
        while let Some((bell, _placeholder)) = self.answered.pop() {
            self.bells.retire(bell, now);
        }
        self.bells.cool(now);
        self.hosts.paused_until.take_if(|until| *until <= now);
        self.outbox.flush();
        let mut ports: Vec<_> = self.active.iter().copied().collect();
        ports.iter().for_each(|&port| self.follow_up(port, now, namespace));
        self.dial(namespace);
        self.keep(now);
        self.active.retain(|port| self.doors.get(port).is_some_and(|door| door.may_admit() || !door.guests.is_empty()));
        if self.active.is_empty() {
            self.keep_at = None;
        }
        ports.retain(|&port| self.has_work(port));
        ports
    }

    fn has_work(&self, port: u16) -> bool {
        self.doors.get(&port).is_some_and(|door| door.next_to_ring().is_some() || (self.is_open() && door.may_admit()))
    }

    pub fn deadline(&self) -> Option<Instant> {
        let chores = !self.answered.is_empty() || !self.undialled.is_empty();
        if chores || self.active.iter().any(|&port| self.has_work(port)) {
            return Some(Instant::now());
        }
        let guests = self.active.iter().filter_map(|port| self.doors.get(port)).flat_map(|door| &door.guests);
        let checks = guests.filter(|guest| guest.bell.is_some()).map(|guest| guest.check_at);
        let retry = self.outbox.is_stalled().then(|| Instant::now() + RETRY);
        checks.chain(retry).chain(self.hosts.paused_until).chain(self.keep_at).chain(self.bells.deadline()).min()
    }
}
