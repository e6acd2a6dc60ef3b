//! The clients of published UDP ports. Each gets its own socket in the container, which tells whom a reply is for.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use socket2::{Domain, Socket, Type};

use super::host_port::Client;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub(crate) flows: usize,
    /// A flow is forgotten after this long without a datagram in either direction.
    pub(crate) idle: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { flows: 4096, idle: Duration::from_secs(90) }
    }
}

/// The index of a published port, and a client of it.
pub(crate) type Key = (usize, Client);

pub(crate) struct Flow {
    key: Key,
    socket: UdpSocket,
    last_used: Instant,
}

impl Flow {
    pub(crate) fn key(&self) -> &Key {
        &self.key
    }

    pub(crate) fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket.recv(buffer)
    }

    pub(crate) fn send(&self, bytes: &[u8], segment: Option<u16>) -> io::Result<()> {
        let control = segment.as_ref().map(ControlMessage::UdpGsoSegments);
        let parts = [IoSlice::new(bytes)];
        let send = || sendmsg::<()>(self.socket.as_raw_fd(), &parts, control.as_slice(), MsgFlags::empty(), None);
        // `ECONNREFUSED` reports an earlier datagram's ICMP error, and this one has not been sent.
        send().or_else(|error| if error == Errno::ECONNREFUSED { send() } else { Err(error) })?;
        Ok(())
    }
}

pub(crate) struct Flows {
    limits: Limits,
    by_token: HashMap<u64, Flow>,
    tokens: HashMap<Key, u64>,
    next_token: u64,
    next_sweep: Option<Instant>,
}

impl Flows {
    /// Epoll tokens from `first_token` up are this table's.
    pub(crate) fn new(limits: Limits, first_token: u64) -> Self {
        Self { limits, by_token: HashMap::new(), tokens: HashMap::new(), next_token: first_token, next_sweep: None }
    }

    pub(crate) fn touch(&mut self, token: u64, now: Instant) -> Option<&Flow> {
        let flow = self.by_token.get_mut(&token)?;
        flow.last_used = now;
        Some(flow)
    }

    pub(crate) fn find_or_open(
        &mut self,
        epoll: &Epoll,
        key: Key,
        server: SocketAddr,
        now: Instant,
    ) -> io::Result<&Flow> {
        let token = self.tokens.get(&key).copied().map_or_else(|| self.open(epoll, key, server, now), Ok)?;
        Ok(self.touch(token, now).ok_or(io::ErrorKind::NotFound)?)
    }

    /// Forgets idle flows, and returns when to call again.
    pub(crate) fn expire(&mut self, now: Instant) -> Option<Instant> {
        let idle = self.limits.idle;
        if self.next_sweep.take_if(|sweep| *sweep <= now).is_some() {
            self.by_token.retain(|_, flow| now.duration_since(flow.last_used) < idle);
            self.tokens.retain(|_, token| self.by_token.contains_key(token));
        }
        if !self.by_token.is_empty() {
            self.next_sweep.get_or_insert(now + idle / 8);
        }
        self.next_sweep
    }

    pub(crate) fn clear(&mut self) {
        self.by_token.clear();
        self.tokens.clear();
    }

    fn open(&mut self, epoll: &Epoll, key: Key, server: SocketAddr, now: Instant) -> io::Result<u64> {
        if self.by_token.len() >= self.limits.flows {
            self.evict();
        }
        let socket = connect(server).or_else(|error| {
            // Out of descriptors, or of the container's ports.
            if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::EAGAIN)) {
                self.evict();
            }
            connect(server)
        })?;
        let token = self.next_token;
        self.next_token += 1;
        epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, token))?;
        self.tokens.insert(key, token);
        self.by_token.insert(token, Flow { key, socket, last_used: now });
        Ok(token)
    }

    /// Drops the least recently used eighth of the flows. Dropping one would search the table for each DNS query.
    fn evict(&mut self) {
        let mut ages: Vec<_> = self.by_token.iter().map(|(&token, flow)| (flow.last_used, token)).collect();
        ages.sort_unstable();
        for (_, token) in &ages[..ages.len().div_ceil(8)] {
            if let Some(flow) = self.by_token.remove(token) {
                self.tokens.remove(&flow.key);
            }
        }
    }
}

fn connect(server: SocketAddr) -> io::Result<UdpSocket> {
    let socket = UdpSocket::from(Socket::new(Domain::for_address(server), Type::DGRAM.nonblocking(), None)?);
    socket.connect(server)?;
    // With no server yet, the kernel may pick its port as ours: we would echo, and keep the server from binding.
    if socket.local_addr()? == server { Err(io::ErrorKind::ConnectionRefused.into()) } else { Ok(socket) }
}
