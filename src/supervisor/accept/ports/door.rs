//! One port of the container, with the host ports that lead to it and the guests who wait there.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bypassd_core::policy::Reason;
use bypassd_sys::tcp;
use socket2::Socket;

use super::{PendingClient, Wakeup};

/// Listeners that share a port may each be slow, so we ring for several guests at once. Otherwise we ring for one,
/// and a published port's other clients stay in its backlog, where they cost nothing.
const MAX_SHARED: usize = 32;
/// How long a port is left to the relay after its server turned out not to take a hand-over.
const DIVERTED_FOR: Duration = Duration::from_secs(10);

pub struct HostPort {
    pub listener: Socket,
    /// A client may be waiting.
    pub pending: bool,
    /// We have accepted one since we last knew that.
    doubtful: bool,
}

impl HostPort {
    pub fn new(listener: Socket) -> Self {
        Self { listener, pending: false, doubtful: false }
    }

    pub fn set_pending(&mut self, pending: bool) {
        (self.pending, self.doubtful) = (pending, false);
    }

    /// Asking takes a quarter of the time of an `accept` that finds nobody.
    fn ask(&mut self) {
        self.set_pending(tcp::Info::of(&self.listener).is_ok_and(|info| info.queued > 0));
    }
}

#[derive(Default)]
pub struct PortQueue {
    pub hosts: Vec<HostPort>,
    pub guests: VecDeque<PendingClient>,
    /// The listener has `SO_REUSEPORT`.
    pub shared: bool,
    /// Whether the listener has `TCP_DEFER_ACCEPT`, if we know.
    pub deferring: Option<bool>,
    pub diverted: Option<(Instant, Reason)>,
    turn: usize,
}

impl PortQueue {
    pub fn is_needed(&self) -> bool {
        !self.hosts.is_empty() || !self.guests.is_empty()
    }

    fn room(&self) -> usize {
        if self.shared { MAX_SHARED } else { 1 }
    }

    pub fn may_admit(&self) -> bool {
        let mut published = self.guests.iter().filter(|guest| guest.is_published());
        self.hosts.iter().any(|host| host.pending) && published.nth(self.room() - 1).is_none()
    }

    fn bells(&self) -> impl Iterator<Item = &Wakeup> {
        self.guests.iter().filter_map(|guest| guest.bell.as_ref()).filter(|bell| !bell.is_proof)
    }

    /// Listeners that share the port have as many bells between them as there can be.
    pub fn is_crowded(&self) -> bool {
        self.shared && self.bells().nth(MAX_SHARED - 1).is_some()
    }

    /// Each of the container's addresses has only so many bells at a time. The other guests wait their turn.
    pub fn next_to_ring(&self) -> Option<usize> {
        let mut busy = Vec::new();
        self.guests.iter().position(|guest| {
            if guest.bell.is_some() || busy.contains(&guest.local) {
                return false;
            }
            let full = self.bells().filter(|bell| bell.to == guest.local).nth(self.room() - 1).is_some();
            busy.extend(full.then_some(guest.local));
            !full
        })
    }

    pub fn has_backlog(&mut self) -> bool {
        self.hosts.iter_mut().for_each(HostPort::ask);
        self.hosts.iter().any(|host| host.pending)
    }

    pub fn divert(&mut self, reason: Reason) {
        self.diverted = Some((Instant::now() + DIVERTED_FOR, reason));
    }

    pub fn diversion(&self) -> Option<Reason> {
        self.diverted.filter(|(until, _)| Instant::now() < *until).map(|(_, reason)| reason)
    }

    /// The next client, from each host port in turn. Fails only for want of descriptors or memory.
    pub fn accept(&mut self) -> io::Result<Option<(Socket, SocketAddr)>> {
        for _ in 0..self.hosts.len() {
            self.turn = (self.turn + 1) % self.hosts.len();
            let host = &mut self.hosts[self.turn];
            if host.doubtful {
                host.ask();
            }
            host.doubtful = host.pending;
            match host.pending.then(|| host.listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)) {
                Some(Ok((client, peer))) => return Ok(peer.as_socket().map(|peer| (client, peer))),
                // `EINVAL` comes once the helper has shut the port down.
                Some(Err(error)) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINVAL)) => {
                    host.set_pending(false)
                }
                Some(Err(error)) => return Err(error),
                None => {}
            }
        }
        Ok(None)
    }
}
