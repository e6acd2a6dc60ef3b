//! The clients of UDP ports. Each gets a socket of its own that leads to the server, which tells whom a reply is for.

use std::collections::{HashMap, HashSet};
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_sys::datagrams::{self, Sender};
use bypassd_sys::lock;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use socket2::Socket;

use crate::dial::{Client, Dialled, SharedDial};
use crate::tally::{Tally, Tracked};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) flows: usize,
    /// A flow is forgotten after this long without a datagram in either direction.
    pub(crate) idle: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { flows: 4096, idle: Duration::from_secs(180) }
    }
}

/// The token of a port, and a client of it.
pub(crate) type Key = (u64, Sender);

pub(crate) struct Flow {
    pub(crate) key: Key,
    pub(crate) socket: Socket,
    pub(crate) tracked: Tracked,
    last_used: Instant,
}

impl Flow {
    pub(crate) fn send(&self, parts: &[IoSlice<'_>]) -> io::Result<()> {
        let send = || datagrams::send(&self.socket, parts, None);
        // `ECONNREFUSED` reports an earlier datagram's ICMP error, and this one has not been sent.
        send().or_else(|error| if error.kind() == io::ErrorKind::ConnectionRefused { send() } else { Err(error) })
    }

    fn ends(&self) -> [SocketAddr; 2] {
        [self.tracked.flow.shown, self.tracked.flow.server]
    }
}

pub(crate) struct Flows {
    limits: Limits,
    dial: SharedDial,
    tally: Arc<Tally>,
    by_token: HashMap<u64, Flow>,
    tokens: HashMap<Key, u64>,
    /// The kernel would let two sockets have the same, and give all replies to one.
    ends: HashSet<[SocketAddr; 2]>,
    next_token: u64,
    next_sweep: Option<Instant>,
}

impl Flows {
    /// Epoll tokens from `first_token` up are this table's.
    pub(crate) fn new(dial: SharedDial, tally: Arc<Tally>, limits: Limits, first_token: u64) -> Self {
        let (by_token, tokens, ends, next_sweep) = Default::default();
        Self { limits, dial, tally, by_token, tokens, ends, next_token: first_token, next_sweep }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Flow> {
        self.by_token.values()
    }

    pub(crate) fn touch(&mut self, token: u64, now: Instant) -> Option<&mut Flow> {
        let flow = self.by_token.get_mut(&token)?;
        flow.last_used = now;
        Some(flow)
    }

    pub(crate) fn find_or_open(&mut self, epoll: &Epoll, key: Key, client: Client, now: Instant) -> Option<&mut Flow> {
        let token = self.tokens.get(&key).copied().map_or_else(|| self.open(epoll, key, client, now), Ok);
        self.touch(token.inspect_err(|error| self.tally.fail(error)).ok()?, now)
    }

    /// Forgets idle flows, and returns when to call again.
    pub(crate) fn expire(&mut self, now: Instant) -> Option<Instant> {
        let idle = self.limits.idle;
        if self.next_sweep.take_if(|sweep| *sweep <= now).is_some() {
            self.remove_if(|flow| now.duration_since(flow.last_used) >= idle);
        }
        if !self.by_token.is_empty() {
            self.next_sweep.get_or_insert(now + idle / 8);
        }
        self.next_sweep
    }

    pub(crate) fn remove(&mut self, token: u64) {
        if let Some(flow) = self.by_token.remove(&token) {
            self.tokens.remove(&flow.key);
            self.ends.remove(&flow.ends());
        }
    }

    pub(crate) fn remove_if(&mut self, unwanted: impl Fn(&Flow) -> bool) {
        let tokens: Vec<_> = self.by_token.iter().filter(|(_, flow)| unwanted(flow)).map(|(&token, _)| token).collect();
        tokens.into_iter().for_each(|token| self.remove(token));
    }

    fn dial(&self, client: Client) -> io::Result<Dialled> {
        let dialled = lock(&self.dial).dial(&client)?;
        if !self.ends.contains(&[dialled.shown, dialled.server]) {
            return Ok(dialled);
        }
        drop(dialled);
        lock(&self.dial).dial(&Client { keeps_port: false, ..client })
    }

    fn open(&mut self, epoll: &Epoll, key: Key, client: Client, now: Instant) -> io::Result<u64> {
        if self.by_token.len() >= self.limits.flows {
            self.evict();
        }
        let dialled = self.dial(client).or_else(|error| match error.raw_os_error() {
            // Out of descriptors, or of ports.
            Some(libc::EMFILE | libc::ENFILE | libc::EAGAIN) => {
                self.evict();
                self.dial(client)
            }
            _ => Err(error),
        })?;
        let token = self.next_token;
        self.next_token += 1;
        datagrams::allow_trains(&dialled.socket);
        epoll.add(&dialled.socket, EpollEvent::new(EpollFlags::EPOLLIN, token))?;
        let flow = Flow { key, tracked: self.tally.begin(&client, &dialled), socket: dialled.socket, last_used: now };
        self.tokens.insert(key, token);
        self.ends.insert(flow.ends());
        self.by_token.insert(token, flow);
        Ok(token)
    }

    /// Drops the least recently used eighth of the flows. Dropping one would search the table for each DNS query.
    fn evict(&mut self) {
        let mut ages: Vec<_> = self.by_token.iter().map(|(&token, flow)| (flow.last_used, token)).collect();
        ages.sort_unstable();
        ages[..ages.len().div_ceil(8)].iter().for_each(|&(_, token)| self.remove(token));
    }
}
