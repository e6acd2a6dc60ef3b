//! Carries TCP clients that cannot be handed over into the container, inside the caller's epoll loop.
//!
//! To dial, the thread must be in the container's network namespace.

pub mod apart;
mod connection;
mod pipes;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use bypassd_sys::tcp;
use nix::sys::epoll::{Epoll, EpollEvent};
use socket2::{Domain, SockRef, Socket, Type};

use connection::{Connection, Progress};
use stream::{FirstHop, Scratch};

/// Epoll tokens from here up are the caller's.
pub const FIRST_FREE_TOKEN: u64 = 1 << 63;

/// The pace of housekeeping, while there is any to do.
const TICK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub connections: usize,
    /// For each port of the container: clients for which its server's backlog has no room yet.
    pub dialing: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { connections: 8192, dialing: 400 }
    }
}

#[derive(Default)]
pub struct Relays {
    limits: Limits,
    /// IDs are never used twice: a socket of which the daemon still has a copy reports events after we close it.
    connections: HashMap<u64, Connection>,
    next_id: u64,
    dialing: HashMap<u16, usize>,
    /// The connections that get a turn in the next [`Self::advance`].
    queue: Vec<u64>,
    scratch: Scratch,
    next_tick: Option<Instant>,
    refused: u64,
}

impl Relays {
    pub fn new(limits: Limits) -> Self {
        Self { limits, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    /// How many clients were dropped at a limit since the last call.
    pub fn take_refused(&mut self) -> u64 {
        std::mem::take(&mut self.refused)
    }

    /// Connects to `server` for this client, or drops the client.
    pub fn dial(&mut self, epoll: &Epoll, client: TcpStream, server: SocketAddr) {
        let added = self.check_room().and_then(|()| {
            let inner = start_connecting(server)?;
            // Past the bound a server that has room still gets its client, as the kernel connects to it on the spot.
            let waiting = self.dialing.get(&server.port()).copied().unwrap_or(0);
            if waiting >= self.limits.dialing && inner.peer_addr().is_err() {
                return Err(io::ErrorKind::QuotaExceeded.into());
            }
            self.add(epoll, Connection::new(client, inner, Some(server.port())))
        });
        self.count(added);
    }

    /// Joins a client to a connection into the container that is already made.
    pub fn join(&mut self, epoll: &Epoll, client: TcpStream, inner: TcpStream) {
        let added = self.check_room().and_then(|()| {
            inner.set_nonblocking(true)?;
            SockRef::from(&inner).set_linger(None)?;
            self.add(epoll, Connection::new(client, inner, None))
        });
        self.count(added);
    }

    /// Lets the kernel take as much as it can for the clients, since it goes on sending after this process has ended.
    pub fn wind_down(&mut self) {
        self.connections.values_mut().for_each(Connection::wind_down);
    }

    /// Takes in an event whose token is below [`FIRST_FREE_TOKEN`].
    pub fn notice(&mut self, event: &EpollEvent) {
        let (id, first_hop) = (event.data() / 2, event.data() % 2);
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.legs[first_hop as usize].notice(event.events());
            if !std::mem::replace(&mut connection.queued, true) {
                self.queue.push(id);
            }
        }
    }

    /// Gives one turn to each connection that has work. Returns when to call again if no event comes first.
    pub fn advance(&mut self, now: Instant) -> Option<Instant> {
        let mut queue = std::mem::take(&mut self.queue);
        let mut wants_tick = false;
        queue.retain(|&id| {
            let Some(connection) = self.connections.get_mut(&id) else { return false };
            let dialing = connection.dialing;
            let progress = connection.advance(&mut self.scratch);
            connection.queued = progress == Progress::Busy;
            wants_tick |= connection.wants_tick();
            if let (Some(port), None) = (dialing, connection.dialing) {
                self.dialed(port);
            }
            if progress == Progress::Finished {
                self.remove(id);
            }
            progress == Progress::Busy
        });
        self.queue = queue;
        if self.next_tick.take_if(|tick| *tick <= now).is_some() {
            wants_tick = self.tick();
        }
        if wants_tick || self.scratch.pipes.wants_trim() {
            self.next_tick.get_or_insert(now + TICK);
        }
        if self.queue.is_empty() { self.next_tick } else { Some(now) }
    }

    /// Returns whether another tick is needed.
    fn tick(&mut self) -> bool {
        let connections = self.connections.iter_mut();
        let overdue: Vec<u64> =
            connections.filter_map(|(&id, it)| (it.tick() == Progress::Finished).then_some(id)).collect();
        overdue.into_iter().for_each(|id| self.remove(id));
        self.scratch.pipes.trim();
        self.connections.values().any(Connection::wants_tick)
    }

    fn check_room(&self) -> io::Result<()> {
        if self.connections.len() < self.limits.connections { Ok(()) } else { Err(io::ErrorKind::QuotaExceeded.into()) }
    }

    fn count(&mut self, added: io::Result<()>) {
        use io::ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable};
        let absent =
            |error: &io::Error| matches!(error.kind(), ConnectionRefused | HostUnreachable | NetworkUnreachable);
        self.refused += u64::from(added.is_err_and(|error| !absent(&error)));
    }

    fn add(&mut self, epoll: &Epoll, connection: Connection) -> io::Result<()> {
        let id = self.next_id;
        self.next_id += 1;
        connection.legs[0].socket.set_nonblocking(true)?;
        for (first_hop, token) in connection.legs.iter().zip(id * 2..) {
            first_hop.socket.set_nodelay(true)?;
            epoll.add(&first_hop.socket, EpollEvent::new(FirstHop::EVENTS, token))?;
        }
        if let Some(port) = connection.dialing {
            *self.dialing.entry(port).or_default() += 1;
        }
        self.connections.insert(id, connection);
        Ok(())
    }

    fn dialed(&mut self, port: u16) {
        self.dialing.entry(port).and_modify(|count| *count -= 1);
    }

    fn remove(&mut self, id: u64) {
        if let Some(connection) = self.connections.remove(&id) {
            if let Some(port) = connection.dialing {
                self.dialed(port);
            }
            connection.close(&mut self.scratch.pipes);
        }
    }
}

fn start_connecting(server: SocketAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(server), Type::STREAM.nonblocking(), None)?;
    // Nothing congests inside one namespace, and BBR's pacing, once begun, costs a quarter of a transfer's CPU time.
    let _ = socket.set_tcp_congestion(b"reno");
    tcp::start(&socket, server)?;
    // With nothing listening, the kernel may pick the server's port as the source, and connect the socket to itself.
    if socket.local_addr()?.as_socket() == Some(server) {
        tcp::reset(socket);
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(socket.into())
}
