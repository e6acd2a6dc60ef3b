//! An inbound client whose socket the supervisor holds until the program calls `accept`.

use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_core::policy::{LOOPBACK_INTERFACE, Mode, Reason, Route};
use bypassd_ipc::protocol::Ends;
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::tcp::{self, local_address};
use socket2::Socket;

use super::listener::Listener;
use super::source::{ClientSource, Fallback};
use super::wakeup::{Wakeup, WakeupKind};
use crate::net::switched::{Guard, Label, PathKind, Settings, seal};
use crate::net::view::View;
use crate::shared::inbox::{CrashStore, InboxMessage, StoredClient};
use crate::supervisor::network::Network;

/// The shortest and the longest time between checks of a wake-up connection that has not been accepted.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(10);
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug)]
#[expect(
    clippy::large_enum_variant,
    reason = "nearly every client is the large one, and a box would cost each an allocation"
)]
enum Kind {
    /// A socket from outside the container's namespace. `ipv6` is the socket's own family.
    Switched { label: Label, route: Route, source: ClientSource, ipv6: bool },
    /// A socket from the backlog of the listener with this cookie, whose `accept` then could not be answered.
    Native { listener: u64 },
}

/// `S` is another type than `Socket` only in tests. The methods for any `S` do no I/O and read no clock.
#[derive(Debug)]
pub(crate) struct PendingClient<S = Socket> {
    socket: S,
    kind: Kind,
    /// The two addresses as the program is to see them, but never IPv4-mapped.
    peer: SocketAddr,
    local: SocketAddr,
    wakeup: Option<Wakeup<S>>,
    /// The number under which a neighbour has offered this pair, until the offer is claimed.
    offer: Option<u64>,
    stored: Option<StoredClient>,
    since: Instant,
    check_at: Instant,
    /// The state of its wake-up connection has been asked for at least once.
    checked: bool,
    /// Unknown for a native socket, which may have come from an earlier daemon.
    nonblocking: Option<bool>,
}

impl<S> PendingClient<S> {
    fn new(socket: S, kind: Kind, [peer, local]: [SocketAddr; 2], since: Instant) -> Self {
        let (wakeup, offer, stored, checked) = Default::default();
        let nonblocking = matches!(kind, Kind::Switched { .. }).then_some(true);
        let check_at = since + MIN_CHECK_INTERVAL;
        Self { socket, kind, peer, local, wakeup, offer, stored, since, check_at, checked, nonblocking }
    }

    /// `socket` is non-blocking, and `ipv6` is its family.
    pub(crate) fn switched(socket: S, ipv6: bool, source: ClientSource, route: Route, now: Instant) -> Self {
        let (peer, label) = match source {
            ClientSource::Published { client, port, .. } => {
                let label = Label::new((route.source, port).into(), true, PathKind::Host);
                (label.peer_address(client), label)
            }
            ClientSource::Remote { peer, local, .. } => (peer, Label::new(local, true, PathKind::Remote(peer))),
            ClientSource::Pair { peer, local, joined } => {
                (peer, Label::new(local, true, if joined { PathKind::Sockmap } else { PathKind::Pair }))
            }
        };
        // A container without IPv6 still has `::1`, at which a listener that takes IPv6 can be woken.
        let is_mixed = peer.is_ipv6() && label.address.is_ipv4();
        let local = if is_mixed { (Ipv6Addr::LOCALHOST, label.address.port()).into() } else { label.address };
        Self::new(socket, Kind::Switched { label, route, source, ipv6 }, [peer, local], now)
    }

    /// Makes it a pair on offer. The neighbour's connection over the bridge serves as its wake-up connection.
    pub(crate) fn offered(self, offer: Option<u64>, bridge_check: Option<S>) -> Self {
        let wakeup = bridge_check.map(|socket| Wakeup::new(socket, self.peer, self.local, WakeupKind::BridgeCheck));
        Self { offer, wakeup, ..self }
    }

    pub(crate) fn socket(&self) -> &S {
        &self.socket
    }

    pub(crate) fn into_socket(self) -> S {
        self.socket
    }

    pub(crate) fn peer(&self) -> SocketAddr {
        self.peer
    }

    pub(crate) fn local(&self) -> SocketAddr {
        self.local
    }

    /// The container's end, and the client's address before any is put in its place.
    pub(crate) fn real_ends(&self) -> [SocketAddr; 2] {
        match self.kind {
            Kind::Switched { label, source: ClientSource::Published { client, .. }, .. } => [label.address, client],
            _ => [self.local, self.peer],
        }
    }

    /// `None` for a native socket, which needs no switch.
    pub(crate) fn source(&self) -> Option<ClientSource> {
        match self.kind {
            Kind::Switched { source, .. } => Some(source),
            Kind::Native { .. } => None,
        }
    }

    pub(crate) fn is_switched(&self) -> bool {
        self.source().is_some()
    }

    pub(crate) fn is_published(&self) -> bool {
        matches!(self.source(), Some(ClientSource::Published { .. }))
    }

    pub(crate) fn is_from_another_machine(&self) -> bool {
        match self.source() {
            Some(ClientSource::Published { client, dialled, .. }) => {
                !client.ip().is_loopback() && client.ip() != dialled
            }
            source => matches!(source, Some(ClientSource::Remote { .. })),
        }
    }

    /// Where the port helper is to relay it to.
    pub(crate) fn destination(&self) -> (u16, Option<Ends>) {
        let ends = Ends { peer: self.is_from_another_machine().then_some(self.peer), local: self.local.ip() };
        (self.local.port(), (!self.is_published()).then_some(ends))
    }

    pub(crate) fn is_stored(&self) -> bool {
        self.stored.is_some()
    }

    /// Whether a listener with this address would get it. An IPv6 listener may yet refuse IPv4.
    pub(crate) fn is_for(&self, address: SocketAddr) -> bool {
        let bound = address.ip().to_canonical();
        bound == self.local.ip() || (bound.is_unspecified() && (bound.is_ipv6() || self.local.is_ipv4()))
    }

    /// Whether it is certain to go to `listener`, so that no wake-up connection has to be accepted to find that out.
    pub(crate) fn belongs_to(&self, listener: &Listener) -> bool {
        if let Kind::Native { listener: cookie } = self.kind {
            return cookie == listener.cookie;
        }
        let reached = self.is_for(listener.address) && !(listener.only_v6 && self.local.is_ipv4());
        listener.gets_every_client() && reached && self.bridge_check().is_none()
    }

    pub(crate) fn offer(&self) -> Option<u64> {
        self.offer
    }

    pub(crate) fn take_offer(&mut self) -> Option<u64> {
        self.offer.take()
    }

    pub(crate) fn wakeup(&self) -> Option<&Wakeup<S>> {
        self.wakeup.as_ref()
    }

    pub(crate) fn wakeup_mut(&mut self) -> Option<&mut Wakeup<S>> {
        self.wakeup.as_mut()
    }

    pub(crate) fn take_wakeup(&mut self) -> Option<Wakeup<S>> {
        self.wakeup.take()
    }

    /// The new wake-up connection is checked soon, however long the client has waited for its turn.
    pub(crate) fn set_wakeup(&mut self, wakeup: Wakeup<S>, now: Instant) {
        (self.wakeup, self.check_at) = (Some(wakeup), now + MIN_CHECK_INTERVAL);
    }

    fn bridge_check(&self) -> Option<&Wakeup<S>> {
        self.wakeup().filter(|wakeup| wakeup.is_bridge_check())
    }

    pub(crate) fn since(&self) -> Instant {
        self.since
    }

    /// When its wake-up connection is to be checked, if it has one.
    pub(crate) fn next_check(&self) -> Option<Instant> {
        self.wakeup().map(|_| self.check_at)
    }

    pub(crate) fn check_at(&mut self, at: Instant) {
        self.check_at = at;
    }

    /// The longer it has waited, the later the next check comes.
    pub(crate) fn postpone_check(&mut self, now: Instant) {
        self.check_at = now + (now - self.since).clamp(MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL);
    }

    pub(crate) fn was_checked(&self) -> bool {
        self.checked
    }

    pub(crate) fn set_checked(&mut self) {
        self.checked = true;
    }
}

impl PendingClient {
    /// A non-blocking client of the container's published `port`, or its socket back with the reason to relay it.
    pub(crate) fn published(
        (socket, peer): (Socket, SocketAddr),
        port: u16,
        view: &mut View,
        max_mode: Mode,
    ) -> Result<Self, (Socket, Reason)> {
        let Ok(own) = local_address(&socket) else { return Err((socket, Reason::Unreadable)) };
        let (dialled, interface) = (own.ip().to_canonical(), tcp::arrival_interface(&socket, own.is_ipv6()));
        let source = ClientSource::Published { client: canonical(peer), dialled, port, interface };
        match source.route(view, max_mode) {
            Ok(route) => Ok(Self::switched(socket, own.is_ipv6(), source, route, Instant::now())),
            Err(Fallback::Relay(reason) | Fallback::Reset(reason)) => Err((socket, reason)),
        }
    }

    /// A non-blocking client from another host, or its socket back with what to do instead.
    pub(crate) fn remote(
        socket: Socket,
        [peer, local]: [SocketAddr; 2],
        view: &mut View,
        max_mode: Mode,
    ) -> Result<Self, (Socket, Fallback)> {
        let ipv6 = local_address(&socket).is_ok_and(|own| own.is_ipv6());
        let Some(node) = tcp::peer(&socket, ipv6) else { return Err((socket, Fallback::Reset(Reason::Unreadable))) };
        let interface = tcp::arrival_interface(&socket, ipv6);
        let source = ClientSource::Remote { peer, local, node: node.ip().to_canonical(), interface };
        match source.route(view, max_mode) {
            Ok(route) => Ok(Self::switched(socket, ipv6, source, route, Instant::now())),
            Err(fallback) => Err((socket, fallback)),
        }
    }

    /// The server's end of a pair.
    pub(crate) fn pair(socket: Socket, [peer, local]: [SocketAddr; 2], joined: bool) -> Self {
        let ipv6 = local_address(&socket).is_ok_and(|own| own.is_ipv6());
        let source = ClientSource::Pair { peer, local, joined };
        Self::switched(socket, ipv6, source, Route::of_pair(local.ip()), Instant::now())
    }

    /// A connection from the backlog of the program's own listener, which has this cookie.
    pub(crate) fn native(socket: Socket, peer: SocketAddr, listener: u64) -> Option<Self> {
        let local = canonical(local_address(&socket).ok()?);
        Some(Self::new(socket, Kind::Native { listener }, [canonical(peer), local], Instant::now()))
    }

    /// Follows a change to the container's network or mode. Fails if the client can no longer be handed over.
    pub(crate) fn reroute(&mut self, view: &mut View, max_mode: Mode) -> Result<(), Fallback> {
        if let Kind::Switched { source, route, .. } = &mut self.kind {
            *route = source.route(view, max_mode)?;
        }
        Ok(())
    }

    /// Copies its sockets to the crash store, and gives whether that had room.
    pub(crate) fn store(&mut self, crash_store: &Arc<CrashStore>) -> bool {
        let (peer, local) = (self.peer, self.local);
        let message = match self.kind {
            Kind::Native { listener } => InboxMessage::Native { peer, listener },
            Kind::Switched { source, .. } => match source {
                ClientSource::Published { client, .. } => InboxMessage::Published { peer: client, local },
                ClientSource::Remote { .. } => InboxMessage::Remote { peer, local },
                ClientSource::Pair { joined, .. } => InboxMessage::Pair { offer: None, peer, local, joined },
            },
        };
        // An `accept` that a signal ended may have left it blocking.
        if self.set_nonblocking(true).is_ok() {
            let sockets = [&self.socket].into_iter().chain(self.bridge_check().map(Wakeup::socket));
            self.stored = crash_store.put(&message, &sockets.map(AsFd::as_fd).collect::<Vec<_>>());
        }
        self.is_stored()
    }

    /// Makes the socket what the kernel would have made for `listener`, or gives the reason to relay it. A switched
    /// socket also gets its label and its guard, without which it must not enter the container.
    pub(crate) fn prepare(
        &mut self,
        (listener, settings): &(Listener, Settings),
        max_mode: Mode,
        network: &Network,
    ) -> Result<(), Reason> {
        // A crash right after the hand-over must not leave a copy for the next daemon to hand over again.
        self.stored = None;
        let (socket, Kind::Switched { label, route, source, ipv6 }) = (&self.socket, &mut self.kind) else {
            return Ok(());
        };
        if max_mode < source.needed_mode() {
            return Err(Reason::Mode);
        }
        if network.forbids_sockets() {
            return Err(Reason::Unsealed);
        }
        if listener.unsupported_option {
            return Err(Reason::SocketOption);
        }
        label.as_ipv4 = false;
        if *ipv6 && listener.address.is_ipv4() && self.local.is_ipv4() {
            // Newer kernels do not convert a socket, and older ones only while both directions are open. The label
            // can still have its addresses shown as IPv4.
            *ipv6 = tcp::set_int(socket, libc::IPPROTO_IPV6, libc::IPV6_ADDRFORM, libc::AF_INET).is_err();
            label.as_ipv4 = *ipv6;
        } else if *ipv6 != listener.address.is_ipv6() {
            return Err(Reason::Family);
        }
        // An option that is too late now, such as a segment size, is no reason to lose the client's address.
        settings.apply(socket);
        let seal_port = network.seal_port();
        let guarded = network.view().labels().write(socket, *label).and_then(|()| match source {
            // It has inherited the seal of the pair's namespace from the listener there.
            ClientSource::Pair { .. } if seal_port.is_some() && seal::is_sealed(socket) => Ok(()),
            ClientSource::Pair { .. } => Guard::pinned(LOOPBACK_INTERFACE, None).apply(socket),
            _ => Guard::new(*route, seal_port).apply(socket),
        });
        guarded.map_err(|_| Reason::Unreadable)
    }

    pub(crate) fn set_nonblocking(&mut self, nonblocking: bool) -> io::Result<()> {
        if self.nonblocking != Some(nonblocking) {
            self.socket.set_nonblocking(nonblocking)?;
            self.nonblocking = Some(nonblocking);
        }
        Ok(())
    }
}
