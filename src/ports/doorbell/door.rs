//! One port of the container, with the host ports that lead to it.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::Guest;
use crate::policy::Reason;
use crate::sys::tcp;

/// Listeners that share a port may each be slow, so several guests can wait for them at once. Otherwise one does,
/// and all other clients stay in the host port's backlog, where they cost nothing and outlive a crash.
const MOST_SHARED: usize = 32;
/// How long a port is left to the relay after its server turned out not to take a hand-over.
const DIVERTED_FOR: Duration = Duration::from_secs(10);

pub struct HostPort {
    pub listener: Socket,
    /// A client may be waiting.
    pub pending: bool,
}

#[derive(Default)]
pub struct Door {
    pub hosts: Vec<HostPort>,
    pub guests: VecDeque<Guest>,
    /// The listener has `SO_REUSEPORT`.
    pub shared: bool,
    /// Whether the listener has `TCP_DEFER_ACCEPT`, if we know.
    pub deferring: Option<bool>,
    pub diverted: Option<(Instant, Reason)>,
    turn: usize,
}

impl Door {
    pub fn is_full(&self) -> bool {
        self.guests.len() >= if self.shared { MOST_SHARED } else { 1 }
    }

    pub fn may_admit(&self) -> bool {
        !self.is_full() && self.hosts.iter().any(|host| host.pending)
    }

    pub fn has_unrung(&self) -> bool {
        self.guests.iter().any(|guest| guest.bell.is_none())
    }

    /// Asks the host ports, which is quicker than an `accept` that finds nobody.
    pub fn has_backlog(&mut self) -> bool {
        for host in &mut self.hosts {
            host.pending = tcp::Info::of(&host.listener).is_ok_and(|info| info.queued > 0);
        }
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
            match host.pending.then(|| host.listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)) {
                Some(Ok((client, peer))) => return Ok(peer.as_socket().map(|peer| (client, peer))),
                // `EINVAL` comes once the helper has shut the port down.
                Some(Err(error)) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINVAL)) => {
                    host.pending = false
                }
                Some(Err(error)) => return Err(error),
                None => {}
            }
        }
        Ok(None)
    }
}
