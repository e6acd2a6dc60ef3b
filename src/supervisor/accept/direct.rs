//! `accept=direct`: ports at which the program has a listener of the host's, and accepts without a trap.
//!
//! Such a listener gets clients straight from the wire. All others arrive inside the container: from its own
//! loopback, from neighbours, or through the port helper's relay. So the supervisor keeps a listener there, in the place
//! of the one that it has displaced, and has each of its clients relayed to the host listener.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;

use bypassd_core::policy::{Mode, Reason, Route};
use bypassd_core::ports::Transport;
use bypassd_forward::bind;
use bypassd_sys::listeners::ListenerTable;
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::tcp::{self, local_address};
use socket2::Socket;

use super::host_ports::HostPorts;
use super::relay_link::RelayLink;
use crate::net::switched::listener::{self, Steering};
use crate::net::switched::{Label, PathKind, Settings};
use crate::net::view::View;
use crate::shared::inbox::{CrashStore, InboxMessage, StoredClient};
use crate::supervisor::counters::Counters;
use crate::supervisor::events::{Events, Token};
use crate::supervisor::network::Network;

/// Clients that one port relays before trapped calls get a turn.
const BATCH: usize = 16;

struct Port {
    /// The cookie of the program's host listener. A copy of that would keep it open after the program's `close`.
    cookie: u64,
    /// The listener inside the container.
    inner: Socket,
    /// The port helper's listener. If it closed, the program's would get every client.
    helpers: Socket,
    /// How it has been steered, if it has by this daemon.
    is_open: Option<bool>,
    stored: Option<StoredClient>,
}

/// A `listen` on a socket of the container's own, which a host listener may be able to serve.
pub(crate) struct Listen<'a> {
    pub(crate) socket: &'a Socket,
    pub(crate) settings: &'a Settings,
    pub(crate) backlog: i32,
    pub(crate) route: Route,
}

pub(crate) struct DirectPorts {
    events: Arc<Events>,
    crash_store: Arc<CrashStore>,
    counters: Arc<Counters>,
    steering: Steering,
    /// By the container's port.
    ports: BTreeMap<u16, Port>,
    /// There is a container that may have a host listener.
    is_enabled: bool,
}

/// Listens in the container at the address to which `socket` is bound. As for that socket itself, this fails if
/// another listens there.
fn listen_beside(socket: &Socket, view: &View) -> io::Result<Socket> {
    let (address, reused) = (local_address(socket)?, socket.reuse_address()?);
    socket.set_reuse_address(true)?;
    let inner = view.namespace().enter(|| bind::socket_at(Transport::Tcp, address, false));
    socket.set_reuse_address(reused).and(inner)
}

impl DirectPorts {
    pub(crate) fn new(events: Arc<Events>, crash_store: Arc<CrashStore>, counters: Arc<Counters>) -> io::Result<Self> {
        Ok(Self {
            events,
            crash_store,
            counters,
            steering: Steering::new()?,
            ports: BTreeMap::new(),
            is_enabled: false,
        })
    }

    pub(crate) fn configure(&mut self, is_enabled: bool) {
        self.is_enabled = is_enabled;
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    pub(crate) fn has(&self, port: u16) -> bool {
        self.ports.contains_key(&port)
    }

    /// Makes the host listener that is to take the place of the program's socket.
    pub(crate) fn open(
        &mut self,
        Listen { socket, settings, backlog, route }: Listen<'_>,
        network: &mut Network,
        (host_ports, relay_link): (&mut HostPorts, &mut RelayLink),
    ) -> io::Result<Socket> {
        let own = local_address(socket)?;
        let bound = !own.ip().to_canonical().is_unspecified();
        // Steering cannot share clients out among several listeners of the program's.
        let is_shared = settings.has(libc::SOL_SOCKET, libc::SO_REUSEPORT) || self.has(own.port());
        let takes_ipv4 =
            if bound { own.ip().to_canonical() == route.source } else { own.is_ipv4() || !socket.only_v6()? };
        let is_plain = takes_ipv4 && !is_shared && network.view_mut().host_ipv4().is_some();
        let is_unscreened = !self.counters.screens_clients(network.view().owner());
        let seal_port = network.seal_port().filter(|_| is_plain && is_unscreened).ok_or(io::ErrorKind::Unsupported)?;
        let send = |message, sockets| relay_link.send(message, sockets);
        let helpers = host_ports.share(own, &self.steering, send)?;
        let new = listener::open(local_address(&helpers)?, settings, seal_port)?;
        let label =
            Label { bound, listener: true, ..Label::new((route.source, own.port()).into(), true, PathKind::Host) };
        network.view().labels().write(&new, label)?;
        if let Some(mtu) = route.mtu.filter(|_| !settings.has(libc::IPPROTO_TCP, libc::TCP_MAXSEG)) {
            tcp::limit_segments(&new, mtu, false)?;
        }
        let inner = listen_beside(socket, network.view())?;
        new.listen(backlog).and_then(|()| new.set_reuse_address(socket.reuse_address()?))?;
        self.add(tcp::cookie(&new)?, inner, helpers)?;
        self.store();
        if self.ports.get(&own.port()).is_some_and(|port| port.stored.is_some()) {
            return Ok(new);
        }
        self.remove(own.port());
        Err(io::ErrorKind::QuotaExceeded.into())
    }

    /// Takes in a port, which may be an earlier daemon's. No client is relayed before [`Self::steer`].
    pub(crate) fn add(&mut self, cookie: u64, inner: Socket, helpers: Socket) -> io::Result<()> {
        self.ports.insert(local_address(&inner)?.port(), Port { cookie, inner, helpers, is_open: None, stored: None });
        Ok(())
    }

    /// Copies the listeners to the crash store, for the next daemon.
    pub(crate) fn store(&mut self) {
        for port in self.ports.values_mut().filter(|port| port.stored.is_none()) {
            let message = InboxMessage::Direct { listener: port.cookie };
            port.stored = self.crash_store.put(&message, &[port.inner.as_fd(), port.helpers.as_fd()]);
        }
    }

    fn remove(&mut self, number: u16) {
        let Some(port) = self.ports.remove(&number) else { return };
        self.events.unwatch(&port.inner);
        // A program that wins a race can have its old socket listen again. That must get no client.
        let _ = self.steering.apply(&port.helpers, false);
        self.tell_meter();
    }

    /// No `accept` is trapped, so the meter knows these clients by their port.
    fn tell_meter(&self) {
        let open = self.ports.iter().filter(|(_, port)| port.is_open == Some(true));
        let ports = open.filter_map(|(&number, port)| Some((local_address(&port.helpers).ok()?.port(), number)));
        let (meter, account) = self.counters.meter();
        meter.set_direct(account, &ports.collect::<Vec<_>>());
    }

    /// Frees the container's port if the program's listener has closed, of which nothing tells us.
    pub(crate) fn free_if_closed(&mut self, number: u16) {
        let listens = |port: &Port| ListenerTable::open()?.has(local_address(&port.helpers)?, port.cookie);
        if self.ports.get(&number).is_some_and(|port| listens(port).is_ok_and(|listens| !listens)) {
            self.remove(number);
        }
    }

    /// The listeners that the ports share with the port helper, by the container's port.
    pub(crate) fn shared(&self) -> impl Iterator<Item = (u16, &Socket)> {
        self.ports.iter().map(|(&number, port)| (number, &port.helpers))
    }

    /// Keeps clients from the wire away for as long as rules expect to see them. A lower mode does not, since no
    /// other way could show the server their addresses.
    pub(crate) fn steer(&mut self, view: &mut View) {
        let is_open = !self.ports.is_empty()
            && matches!(view.direct(Mode::HIGHEST), Ok(_) | Err(Reason::Mode))
            && self.is_enabled
            && !self.counters.screens_clients(view.owner())
            && !view.has_filters();
        if self.ports.values().all(|port| port.is_open == Some(is_open)) {
            return;
        }
        for (&number, port) in self.ports.iter_mut().filter(|(_, port)| port.is_open != Some(is_open)) {
            let watch = |()| self.events.watch(&port.inner, Token::Displaced(number), libc::EPOLLIN | libc::EPOLLET);
            port.is_open = self.steering.apply(&port.helpers, is_open).and_then(watch).is_ok().then_some(is_open);
        }
        self.tell_meter();
    }

    /// Steers if a port has not been yet.
    pub(crate) fn steer_new(&mut self, view: &mut View) {
        if self.ports.values().any(|port| port.is_open.is_none()) {
            self.steer(view);
        }
    }

    /// Has the clients that wait at the container's listener relayed to the program's.
    pub(crate) fn relay_clients(&mut self, number: u16, view: &mut View, relay_link: &mut RelayLink) {
        // Without the program's listener, our connection would come back here through the port helper's.
        self.free_if_closed(number);
        let Some(port) = self.ports.get(&number) else { return };
        for _ in 0..BATCH {
            let Ok((client, peer)) = port.inner.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) else { return };
            let peer = peer.as_socket().map(|peer| peer.ip().to_canonical());
            // The server would take a client from another machine for the host itself.
            let near = peer.filter(|&peer| peer.is_loopback() || view.is_near(peer)).ok_or(Reason::Direct);
            match near.and_then(|peer| self.dial(port, peer.is_loopback(), view).or(Err(Reason::Limit))) {
                Ok(onward) => relay_link.relay((number, None), vec![client, onward], None),
                Err(reason) => relay_link.refuse(number, vec![client], reason),
            }
        }
        // This asks for another event if clients are left.
        let _ = self.events.watch(&port.inner, Token::Displaced(number), libc::EPOLLIN | libc::EPOLLET);
    }

    /// Connects to the program's listener. Only for a client on the container's loopback is that from `127.0.0.1`.
    fn dial(&self, port: &Port, is_loopback: bool, view: &mut View) -> io::Result<Socket> {
        let at = canonical(local_address(&port.helpers)?);
        let named = Some(at.ip()).filter(|ip| !ip.is_unspecified());
        let from: Option<IpAddr> =
            if is_loopback { Some(Ipv4Addr::LOCALHOST.into()) } else { named.or_else(|| view.host_ipv4()) };
        let (from, socket) = (from.ok_or(io::ErrorKind::AddrNotAvailable)?, tcp::tcp_socket(false)?);
        tcp::set_int(&socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)?;
        socket.bind(&SocketAddr::new(from, 0).into()).and_then(|()| self.steering.mark(&socket))?;
        tcp::start(&socket, (named.unwrap_or(from), at.port()).into()).map(|()| socket)
    }
}
