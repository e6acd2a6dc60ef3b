//! The host's listening sockets for a container's published TCP ports, which the port helper lends to the supervisor.

use std::collections::BTreeMap;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_core::ports::Mapping;
use bypassd_forward::bind::BACKLOG;
use bypassd_ipc::protocol::ToHelper;
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::tcp::{self, local_address};
use socket2::Socket;

use super::family;
use crate::net::switched::listener::Steering;
use crate::supervisor::events::{Events, Token};

/// The pause after `accept` had no descriptor or memory.
const PAUSE: Duration = Duration::from_millis(20);
const CLIENTS: i32 = libc::EPOLLIN | libc::EPOLLET;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Backlog {
    Empty,
    NotEmpty,
    /// A client has been accepted since it was last known not to be empty.
    Unknown,
}

struct HostListener {
    socket: Socket,
    /// As it is published.
    host: SocketAddr,
    /// Listeners are numbered as they come, for epoll tokens and for port helpers of the first release.
    position: usize,
    backlog: Backlog,
    /// New clients raise no event, until the backlog is found empty.
    muted: bool,
}

impl HostListener {
    /// This takes a quarter of the time of an `accept` that finds nobody.
    fn read_backlog(&mut self, events: &Events) {
        match tcp::Info::of(&self.socket).is_ok_and(|info| info.queued > 0) {
            true => self.backlog = Backlog::NotEmpty,
            false => self.set_empty(events),
        }
    }

    fn set_empty(&mut self, events: &Events) {
        self.muted = self.muted && events.watch(&self.socket, Token::Client(self.position), CLIENTS).is_err();
        self.backlog = if self.muted { Backlog::Unknown } else { Backlog::Empty };
    }

    /// While earlier clients wait, the server's next `accept` finds the new one, and waking for it only costs time.
    fn on_client(&mut self, events: &Events) {
        if std::mem::replace(&mut self.backlog, Backlog::NotEmpty) != Backlog::Empty && !self.muted {
            self.muted = events.watch(&self.socket, Token::Client(self.position), libc::EPOLLET).is_ok();
        }
    }
}

/// The listeners that lead to one port of the container.
#[derive(Default)]
struct Group {
    listeners: Vec<HostListener>,
    last_used: usize,
}

pub(crate) struct HostPorts {
    events: Arc<Events>,
    /// By the container's port.
    groups: BTreeMap<u16, Group>,
    /// The container's port for each position.
    positions: BTreeMap<usize, u16>,
    next_position: usize,
    /// The helper has lent all its listeners, and leaves accepting to the supervisor.
    taken_over: bool,
    /// One of the helper's listeners could not be used, as for want of a descriptor.
    incomplete: bool,
    paused_until: Option<Instant>,
    /// The smallest `mtu` option of the container's networks.
    mtu: Option<u16>,
}

impl HostPorts {
    pub(crate) fn new(events: Arc<Events>) -> Self {
        let (groups, positions, next_position, taken_over, incomplete, paused_until, mtu) = Default::default();
        Self { events, groups, positions, next_position, taken_over, incomplete, paused_until, mtu }
    }

    fn watch(&self, socket: &Socket, position: usize) -> bool {
        self.events.watch(socket, Token::Client(position), CLIENTS).is_ok()
    }

    fn push(&mut self, Mapping { host, container_port }: Mapping, socket: Socket) {
        let listener =
            HostListener { socket, host, position: self.next_position, backlog: Backlog::Empty, muted: false };
        self.groups.entry(container_port).or_default().listeners.push(listener);
        self.positions.insert(self.next_position, container_port);
        self.next_position += 1;
    }

    /// Takes the helper's next listener. Gives whether it can be used.
    pub(crate) fn add(&mut self, mapping: Mapping, listener: Option<OwnedFd>) -> bool {
        let usable = |socket: &Socket| family::listen(socket).is_ok() && self.watch(socket, self.next_position);
        let added = listener.map(Socket::from).filter(usable).map(|socket| self.push(mapping, socket)).is_some();
        self.incomplete |= !added;
        added
    }

    /// Closes a mapping's listeners. Gives whether they were the last for the container's port.
    pub(crate) fn remove(&mut self, Mapping { host, container_port }: Mapping) -> bool {
        let Some(group) = self.groups.get_mut(&container_port) else { return false };
        for listener in group.listeners.extract_if(.., |listener| listener.host == host) {
            self.events.unwatch(&listener.socket);
            self.positions.remove(&listener.position);
        }
        group.listeners.is_empty() && self.groups.remove(&container_port).is_some()
    }

    /// Takes in a listener of a helper that was killed, which `accept=direct` has kept open, and sends it to the new one.
    pub(crate) fn adopt(
        &mut self,
        port: u16,
        kept: &Socket,
        mut send: impl FnMut(ToHelper, Vec<Socket>),
    ) -> io::Result<()> {
        let (cookie, number) = (tcp::cookie(kept)?, local_address(kept)?.port());
        let listeners = || self.groups.get(&port).into_iter().flat_map(|group| &group.listeners);
        let is_known = listeners().any(|one| tcp::cookie(&one.socket).ok() == Some(cookie));
        let Some(beside) = listeners().find(|one| !is_known && one.host.port() == number) else { return Ok(()) };
        let message = ToHelper::Reopened { position: beside.position, cookie: Some(tcp::cookie(&beside.socket)?) };
        send(message, vec![beside.socket.try_clone()?, kept.try_clone()?]);
        self.add(Mapping { host: beside.host, container_port: port }, Some(kept.try_clone()?.into()));
        Ok(())
    }

    /// Starts to accept, and gives whether it did. If one listener is missing, the helper goes on relaying them all.
    pub(crate) fn take_over(&mut self) -> bool {
        self.taken_over = !self.incomplete;
        if self.taken_over {
            self.limit_segments();
        }
        self.taken_over
    }

    pub(crate) fn is_taken_over(&self) -> bool {
        self.taken_over
    }

    pub(crate) fn close_all(&mut self) {
        let closed = std::mem::replace(self, Self { mtu: self.mtu, ..Self::new(Arc::clone(&self.events)) });
        for listener in closed.groups.into_values().flat_map(|group| group.listeners) {
            self.events.unwatch(&listener.socket);
        }
    }

    /// Until the helper has listed its ports, any port may be published.
    pub(crate) fn may_publish(&self, port: u16) -> bool {
        !self.taken_over || self.groups.contains_key(&port)
    }

    pub(crate) fn set_mtu(&mut self, mtu: Option<u16>) {
        self.mtu = mtu;
        self.limit_segments();
    }

    /// Makes the listeners offer segments that fit the network's `mtu`. The handshake is over by the time that we see
    /// a client, so a listener that takes both families goes by IPv6's larger header.
    fn limit_segments(&self) {
        let Some(mtu) = self.mtu else { return };
        for HostListener { socket, .. } in self.groups.values().flat_map(|group| &group.listeners) {
            let _ = local_address(socket).and_then(|own| tcp::limit_segments(socket, mtu, canonical(own).is_ipv6()));
        }
    }

    /// The listener at this position has a client. Gives the container's port.
    pub(crate) fn set_readable(&mut self, position: usize) -> Option<u16> {
        let port = *self.positions.get(&position)?;
        self.groups.get_mut(&port)?.listeners.iter_mut().find(|one| one.position == position)?.on_client(&self.events);
        Some(port)
    }

    /// Whether a client of the container's `port` may be waiting, by what is known without a system call.
    pub(crate) fn may_have_client(&self, port: u16) -> bool {
        self.groups.get(&port).is_some_and(|group| group.listeners.iter().any(|one| one.backlog != Backlog::Empty))
    }

    /// Asks the kernel whether a client of the container's `port` is waiting.
    pub(crate) fn poll(&mut self, port: u16) -> bool {
        self.groups
            .get_mut(&port)
            .into_iter()
            .flat_map(|group| &mut group.listeners)
            .for_each(|listener| listener.read_backlog(&self.events));
        self.may_have_client(port)
    }

    pub(crate) fn can_accept(&self, port: u16) -> bool {
        self.taken_over && self.paused_until.is_none() && self.may_have_client(port)
    }

    /// The next client of the container's `port`, from each of its listeners in turn. Fails only for want of
    /// descriptors or memory, and all ports then pause.
    pub(crate) fn accept(&mut self, port: u16) -> io::Result<Option<(Socket, SocketAddr)>> {
        let Some(Group { listeners, last_used }) = self.groups.get_mut(&port) else { return Ok(None) };
        for _ in 0..listeners.len() {
            *last_used = (*last_used + 1) % listeners.len();
            let listener = &mut listeners[*last_used];
            if listener.backlog == Backlog::Unknown {
                listener.read_backlog(&self.events);
            }
            if listener.backlog == Backlog::Empty {
                continue;
            }
            listener.backlog = Backlog::Unknown;
            match listener.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
                Ok((client, peer)) => return Ok(peer.as_socket().map(|peer| (client, peer))),
                // `EINVAL` comes once the helper has shut the port down.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINVAL)) => {
                    listener.set_empty(&self.events);
                }
                Err(error) => {
                    self.paused_until = Some(Instant::now() + PAUSE);
                    return Err(error);
                }
            }
        }
        Ok(None)
    }

    /// When the pause ends, if there is one.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.paused_until
    }

    pub(crate) fn tend(&mut self, now: Instant) {
        self.paused_until.take_if(|until| *until <= now);
    }

    /// The program is about to listen for IPv4 clients on `port`, with an IPv6 socket or not. Reopens the host's
    /// listeners in that family, unless that would reset a client, and has the new ones sent to the helper.
    pub(crate) fn follow_family(&mut self, port: u16, ipv6: bool, mut send: impl FnMut(ToHelper, Vec<Socket>)) {
        if !self.taken_over || !self.groups.contains_key(&port) || self.poll(port) {
            return;
        }
        for index in 0..self.groups[&port].listeners.len() {
            let old = &self.groups[&port].listeners[index].socket;
            if let Some(addresses) =
                family::split(old, ipv6).filter(|_| local_address(old).is_ok_and(|old| old.is_ipv6() != ipv6))
            {
                self.reopen(port, index, addresses, &mut send);
            }
        }
    }

    fn reopen(
        &mut self,
        port: u16,
        index: usize,
        addresses: Vec<SocketAddr>,
        mut send: impl FnMut(ToHelper, Vec<Socket>),
    ) {
        let &HostListener { socket: ref old, host, position, .. } = &self.groups[&port].listeners[index];
        let cookie = tcp::cookie(old).ok();
        // The first takes the old one's position, and a second one goes at the end of the list.
        let positions = [position, self.next_position];
        let watched = |new: &[Socket]| new.iter().zip(positions).all(|(new, position)| self.watch(new, position));
        let Some((new, copies)) = family::reopen(old, addresses).ok().filter(|(new, _)| watched(new)) else {
            return drop(old.listen(BACKLOG));
        };
        self.events.unwatch(old);
        let mut new = new.into_iter();
        if let Some((group, socket)) = self.groups.get_mut(&port).zip(new.next()) {
            group.listeners[index].socket = socket;
        }
        new.for_each(|socket| self.push(Mapping { host, container_port: port }, socket));
        send(ToHelper::Reopened { position, cookie }, copies);
        self.limit_segments();
    }

    /// Opens a host port to a second listener, like the program's at `own`, and gives a copy of the first. That keeps
    /// every client until it is steered otherwise. Clients in its backlog have no server yet, and are reset.
    pub(crate) fn share(
        &mut self,
        own: SocketAddr,
        steering: &Steering,
        send: impl FnMut(ToHelper, Vec<Socket>),
    ) -> io::Result<Socket> {
        let (port, ipv6) = (own.port(), own.is_ipv6());
        let listeners =
            self.groups.get(&port).filter(|_| self.taken_over).into_iter().flat_map(|group| &group.listeners);
        let found = listeners.enumerate().filter_map(|(index, one)| Some((index, family::split(&one.socket, ipv6)?)));
        let outside: Vec<_> = found.filter(|(_, addresses)| !addresses[0].ip().to_canonical().is_loopback()).collect();
        // The clients of a second host port could not be shown with their addresses.
        let [(index, addresses)] = outside.try_into().map_err(|_| io::ErrorKind::NotFound)?;
        let present = local_address(&self.groups[&port].listeners[index].socket)?;
        // Two listeners that each take both families need no split.
        let wanted = if addresses.len() == 2 && own.ip() == present.ip() { present } else { addresses[0] };
        if present != wanted {
            self.reopen(port, index, addresses, send);
        }
        let socket = self.groups[&port].listeners[index].socket.try_clone()?;
        if local_address(&socket)? != wanted {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        // `SO_REUSEPORT` takes effect at `listen`.
        if !socket.reuse_port()? {
            socket.shutdown(Shutdown::Both)?;
            let shared = socket.set_reuse_port(true);
            socket.listen(BACKLOG).and(shared)?;
        }
        steering.apply(&socket, false)?;
        Ok(socket)
    }
}
