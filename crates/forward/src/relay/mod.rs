//! Relays the TCP clients of published ports whose sockets cannot be handed over to the container's program.
//!
//! It runs in the caller's epoll loop. For [`Relays::connect`], the thread must be in the container's namespace.

mod connection;
mod pipes;
pub mod standalone;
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
use stream::Buffers;

/// Epoll tokens from here up are the caller's.
pub const FIRST_FREE_TOKEN: u64 = 1 << 63;

/// The interval for setting keep-alives, timing resets out and closing idle pipes, while any of that is pending.
const TICK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
struct Limits {
    connections: usize,
    /// The most clients for each container port that may wait for space in its server's backlog.
    connecting: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { connections: 8192, connecting: 400 }
    }
}

#[derive(Default)]
pub struct Relays {
    limits: Limits,
    /// The open connections. IDs are never reused: if the daemon still has a copy of a socket that we have closed,
    /// epoll goes on reporting it.
    connections: HashMap<u64, Connection>,
    next_id: u64,
    connecting: HashMap<u16, usize>,
    /// The connections that have work for the next [`Self::advance`].
    queue: Vec<u64>,
    buffers: Buffers,
    next_tick: Option<Instant>,
    refused: u64,
}

impl Relays {
    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    /// How many clients were dropped at a limit since the last call.
    pub fn take_refused(&mut self) -> u64 {
        std::mem::take(&mut self.refused)
    }

    /// Connects to `server` for this client, or drops the client.
    pub fn connect(&mut self, epoll: &Epoll, client: TcpStream, server: SocketAddr) {
        let added = self.check_limit().and_then(|()| {
            let inner = start_connecting(server)?;
            // Past the limit, a server with space in its backlog still gets the client: that connect completes at once.
            let waiting = self.connecting.get(&server.port()).copied().unwrap_or(0);
            if waiting >= self.limits.connecting && inner.peer_addr().is_err() {
                return Err(io::ErrorKind::QuotaExceeded.into());
            }
            self.add(epoll, [client, inner], Some(server.port()))
        });
        self.count_refusal(added);
    }

    /// Joins a client to a connection into the container that is already made.
    pub fn join(&mut self, epoll: &Epoll, client: TcpStream, inner: TcpStream) {
        let added = self.check_limit().and_then(|()| {
            inner.set_nonblocking(true)?;
            SockRef::from(&inner).set_linger(None)?;
            self.add(epoll, [client, inner], None)
        });
        self.count_refusal(added);
    }

    /// Lifts the limits on the clients' send queues, since the kernel goes on sending after this process has exited.
    pub fn prepare_exit(&mut self) {
        self.connections.values_mut().for_each(Connection::prepare_exit);
    }

    /// Takes in an event whose token is below [`FIRST_FREE_TOKEN`].
    pub fn on_event(&mut self, event: &EpollEvent) {
        let (id, side) = (event.data() / 2, event.data() % 2);
        if self.connections.get_mut(&id).is_some_and(|connection| connection.on_event(side as usize, event.events())) {
            self.queue.push(id);
        }
    }

    /// Moves some data on each connection that has work. Returns when to call again if no event comes first.
    pub fn advance(&mut self, now: Instant) -> Option<Instant> {
        let mut queue = std::mem::take(&mut self.queue);
        let mut wants_tick = false;
        queue.retain(|&id| {
            let Some(connection) = self.connections.get_mut(&id) else { return false };
            let connecting = connection.connecting_port();
            let progress = connection.advance(&mut self.buffers);
            wants_tick |= connection.wants_tick();
            if let (Some(port), None) = (connecting, connection.connecting_port()) {
                self.stop_connecting(port);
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
        if wants_tick || self.buffers.pipes.wants_trim() {
            self.next_tick.get_or_insert(now + TICK);
        }
        if self.queue.is_empty() { self.next_tick } else { Some(now) }
    }

    /// Returns whether another tick is needed.
    fn tick(&mut self) -> bool {
        let overdue = self.connections.iter_mut().filter_map(|(&id, connection)| connection.tick().then_some(id));
        overdue.collect::<Vec<_>>().into_iter().for_each(|id| self.remove(id));
        self.buffers.pipes.trim();
        self.connections.values().any(Connection::wants_tick)
    }

    fn check_limit(&self) -> io::Result<()> {
        if self.connections.len() < self.limits.connections { Ok(()) } else { Err(io::ErrorKind::QuotaExceeded.into()) }
    }

    fn count_refusal(&mut self, added: io::Result<()>) {
        use io::ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable};
        let is_no_server = |kind| matches!(kind, ConnectionRefused | HostUnreachable | NetworkUnreachable);
        self.refused += u64::from(added.is_err_and(|error| !is_no_server(error.kind())));
    }

    fn add(&mut self, epoll: &Epoll, sockets: [TcpStream; 2], connecting: Option<u16>) -> io::Result<()> {
        let id = self.next_id;
        self.next_id += 1;
        self.connections.insert(id, Connection::new(epoll, id * 2, sockets, connecting)?);
        if let Some(port) = connecting {
            *self.connecting.entry(port).or_default() += 1;
        }
        Ok(())
    }

    fn stop_connecting(&mut self, port: u16) {
        self.connecting.entry(port).and_modify(|count| *count -= 1);
    }

    fn remove(&mut self, id: u64) {
        if let Some(connection) = self.connections.remove(&id) {
            if let Some(port) = connection.connecting_port() {
                self.stop_connecting(port);
            }
            connection.close(&mut self.buffers.pipes);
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
