//! Ringing for guests, and following up on bells that go unanswered.

use std::time::{Duration, Instant};

use super::bell::Fate;
use super::{Bell, Guest, Ports, RETRY};
use crate::policy::Reason;
use crate::state::Outcome;
use crate::sys::netns::NetNs;

/// When a shared port is full, a guest that has waited this long is relayed, to make room for other listeners.
const PATIENCE: Duration = Duration::from_secs(1);

impl Ports {
    /// Rings for each guest of the port that has no bell.
    pub fn ring(&mut self, port: u16, namespace: &NetNs) {
        while let Some(door) = self.doors.get_mut(&port)
            && let Some(index) = door.guests.iter().position(|guest| guest.bell.is_none())
        {
            let guest = &mut door.guests[index];
            let reason = match self.bells.ring(guest.local, namespace) {
                Ok(bell) if bell.is_refused() => {
                    self.bells.silence(bell);
                    Reason::NoListener
                }
                Ok(mut bell) => {
                    match door.deferring {
                        Some(true) => bell.knock(),
                        Some(false) => {}
                        None => guest.check_at = Instant::now(),
                    }
                    guest.bell = Some(bell);
                    continue;
                }
                Err(_) => Reason::Limit,
            };
            if let Some(guest) = door.guests.remove(index) {
                self.dismiss(guest, reason);
            }
        }
    }

    fn dismiss(&mut self, guest: Guest, reason: Reason) {
        match reason {
            Reason::NoListener if Some(guest.local.ip()) == self.target || !guest.is_switched() => {
                (self.count)(Outcome::Refused(reason));
            }
            // The relay dials the container's other address, as stock Podman does.
            Reason::NoListener => self.turn_away(guest, Reason::Family),
            _ => self.turn_away(guest, reason),
        }
    }

    /// Lets a bell whose placeholder is still queued stand for the next guest. If none suits, it is silenced.
    pub fn reuse_bell(&mut self, port: u16, bell: Bell) -> bool {
        let guests = self.doors.get_mut(&port).into_iter().flat_map(|door| &mut door.guests);
        match guests.filter(|guest| guest.bell.is_none()).find(|guest| guest.local == bell.to) {
            Some(guest) => guest.bell.insert(bell).reused = true,
            None => {
                self.bells.silence(bell);
                return false;
            }
        }
        true
    }

    fn follow_up(&mut self, port: u16, now: Instant, namespace: &NetNs) {
        while let Some(door) = self.doors.get_mut(&port)
            && let Some(index) = door.guests.iter().position(|guest| guest.bell.is_some() && guest.check_at <= now)
        {
            let crowded = door.shared && door.is_full();
            let guest = &mut door.guests[index];
            guest.postpone_check(now);
            let Some(mut bell) = guest.take_bell() else { continue };
            let reason = match self.bells.fate(&bell, namespace) {
                Fate::Taken => Reason::Unsupervised,
                Fate::Waiting if crowded && now - guest.since > PATIENCE => Reason::Limit,
                Fate::Refused => Reason::NoListener,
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
            if reason == Reason::Unsupervised {
                door.divert(reason);
            }
            match door.guests.remove(index) {
                Some(guest) if reason == Reason::NoListener => self.dismiss(guest, reason),
                // The placeholder becomes the relay's connection into the container.
                Some(guest) => self.relay(port, vec![guest.into_socket(), bell.into_socket()], reason),
                None => {}
            }
        }
    }

    /// Does what is due, and gives the ports that have clients to admit or to ring for.
    pub fn due(&mut self, now: Instant, namespace: &NetNs) -> Vec<u16> {
        while let Some((bell, _placeholder)) = self.answered.pop() {
            self.bells.silence(bell);
        }
        self.paused_until = self.paused_until.filter(|&until| now < until);
        self.outbox.flush();
        let mut ports: Vec<_> = self.active.iter().copied().collect();
        ports.iter().for_each(|&port| self.follow_up(port, now, namespace));
        self.active.retain(|port| self.doors.get(port).is_some_and(|door| door.may_admit() || !door.guests.is_empty()));
        ports.retain(|&port| self.has_work(port));
        ports
    }

    fn has_work(&self, port: u16) -> bool {
        self.doors.get(&port).is_some_and(|door| door.has_unrung() || (self.is_open() && door.may_admit()))
    }

    pub fn deadline(&self) -> Option<Instant> {
        if !self.answered.is_empty() || self.active.iter().any(|&port| self.has_work(port)) {
            return Some(Instant::now());
        }
        let guests = self.active.iter().filter_map(|port| self.doors.get(port)).flat_map(|door| &door.guests);
        let retry = self.outbox.is_stalled().then(|| Instant::now() + RETRY);
        guests.map(|guest| guest.check_at).chain(retry).chain(self.paused_until).min()
    }
}
