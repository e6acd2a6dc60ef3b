//! Relays the TCP clients whose sockets cannot be handed over to the container's program, in the caller's epoll loop.

mod connection;
mod pipes;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollEvent};
use socket2::SockRef;

use crate::dial::{Client, Dialled};
use crate::tally::{Tally, Tracked};
use connection::{Connection, Progress};
use stream::Buffers;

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

pub(crate) struct Relays {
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
    tally: Arc<Tally>,
}

impl Relays {
    pub(crate) fn new(tally: Arc<Tally>) -> Self {
        let (limits, connections, next_id, connecting, queue, buffers, next_tick) = Default::default();
        Self { limits, connections, next_id, connecting, queue, buffers, next_tick, tally }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    pub(crate) fn flows(&self) -> impl Iterator<Item = &Tracked> {
        self.connections.values().filter_map(Connection::tracked)
    }

    /// Connects to the client's server, or drops the client.
    pub(crate) fn connect(
        &mut self,
        epoll: &Epoll,
        socket: TcpStream,
        client: &Client,
        dial: impl FnOnce() -> io::Result<Dialled>,
    ) {
        let added = self.check_limit().and_then(|()| {
            let dialled = dial()?;
            // Past the limit, a server with space in its backlog still gets the client: that connect completes at once.
            let waiting = self.connecting.get(&client.port).copied().unwrap_or(0);
            if waiting >= self.limits.connecting && dialled.socket.peer_addr().is_err() {
                return Err(io::ErrorKind::QuotaExceeded.into());
            }
            let tracked = self.tally.begin(client, &dialled);
            self.add(epoll, [socket, dialled.socket.into()], Some(tracked))
        });
        added.unwrap_or_else(|error| self.tally.fail(&error));
    }

    /// Joins a client to a connection into the container that is already made.
    pub(crate) fn join(&mut self, epoll: &Epoll, client: TcpStream, inner: TcpStream) {
        let added = self.check_limit().and_then(|()| {
            inner.set_nonblocking(true)?;
            SockRef::from(&inner).set_linger(None)?;
            self.add(epoll, [client, inner], None)
        });
        added.unwrap_or_else(|error| self.tally.fail(&error));
    }

    pub(crate) fn reset(&mut self, unwanted: impl Fn(&Tracked) -> bool) {
        let found = self.connections.iter().filter(|(_, connection)| connection.tracked().is_some_and(&unwanted));
        let ids: Vec<_> = found.inspect(|(_, connection)| connection.abort()).map(|(&id, _)| id).collect();
        ids.into_iter().for_each(|id| self.remove(id));
    }

    /// Lifts the limits on the clients' send queues, since the kernel goes on sending after this process has exited.
    pub(crate) fn prepare_exit(&mut self) {
        self.connections.values_mut().for_each(Connection::prepare_exit);
    }

    pub(crate) fn on_event(&mut self, event: &EpollEvent) {
        let (id, side) = (event.data() / 2, event.data() % 2);
        if self.connections.get_mut(&id).is_some_and(|connection| connection.on_event(side as usize, event.events())) {
            self.queue.push(id);
        }
    }

    /// Moves some data on each connection that has work. Returns when to call again if no event comes first.
    pub(crate) fn advance(&mut self, now: Instant) -> Option<Instant> {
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

    fn add(&mut self, epoll: &Epoll, sockets: [TcpStream; 2], dialled: Option<Tracked>) -> io::Result<()> {
        let id = self.next_id;
        self.next_id += 1;
        let connection = Connection::new(epoll, id * 2, sockets, dialled)?;
        if let Some(port) = connection.connecting_port() {
            *self.connecting.entry(port).or_default() += 1;
        }
        self.connections.insert(id, connection);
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
