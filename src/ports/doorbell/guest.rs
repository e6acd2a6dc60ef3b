//! A client that we have accepted, and that waits for the program to accept it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use socket2::Socket;

use super::Bell;
use crate::policy::{Mode, Reason, Verdict};
use crate::switched::{Label, PinnedSocket, Way, local_address};
use crate::sys::sockaddr::canonical;
use crate::sys::tcp;
use crate::view::View;

/// When to look at an unanswered bell: first, and at the longest.
const FIRST_CHECK: Duration = Duration::from_millis(10);
const LAST_CHECK: Duration = Duration::from_millis(250);

/// A program's listening socket.
#[derive(Clone, Copy, Debug)]
pub struct Server {
    pub cookie: u64,
    pub address: SocketAddr,
    pub only_v6: bool,
    /// The kernel would give it every client for its address, so it needs no ring to be chosen.
    pub alone: bool,
    pub deferring: bool,
}

#[derive(Debug)]
pub(super) enum Kind {
    /// From a host port, with what its verdict rested on.
    Switched { socket: PinnedSocket, label: Label, arrival: Arrival, ipv6: bool },
    /// From the queue of the listener with this cookie, whose `accept` then could not be answered.
    Returned(Socket, u64),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Arrival {
    client: IpAddr,
    dialled: IpAddr,
    interface: Option<u32>,
}

impl Arrival {
    pub(super) fn verdict(self, view: &mut View, cap: Mode) -> Verdict {
        view.inbound(cap, self.client, self.dialled, self.interface)
    }
}

#[derive(Debug)]
pub struct Guest {
    pub(super) kind: Kind,
    /// As the program is to see them, unmapped.
    pub peer: SocketAddr,
    pub local: SocketAddr,
    pub(super) bell: Option<Bell>,
    pub(super) since: Instant,
    pub(super) check_at: Instant,
    nonblocking: bool,
}

impl Guest {
    fn new(kind: Kind, peer: SocketAddr, local: SocketAddr, nonblocking: bool) -> Self {
        let since = Instant::now();
        Self { kind, peer, local, bell: None, since, check_at: since + FIRST_CHECK, nonblocking }
    }

    /// Pins a non-blocking client of a host port, or gives it back with the reason to relay it.
    pub(super) fn switched(
        (socket, peer): (Socket, SocketAddr),
        port: u16,
        view: &mut View,
        cap: Mode,
    ) -> Result<Self, (Socket, Reason)> {
        let Ok(dialled) = local_address(&socket) else { return Err((socket, Reason::Unreadable)) };
        let (ipv6, peer) = (dialled.is_ipv6(), canonical(peer));
        let interface = tcp::arrival_interface(&socket, ipv6);
        let arrival = Arrival { client: peer.ip(), dialled: dialled.ip().to_canonical(), interface };
        let route = match arrival.verdict(view, cap) {
            Verdict::Switch(route) => route,
            Verdict::Leave(reason) => return Err((socket, reason)),
        };
        let local = (route.source, port).into();
        let label = Label::new(local, true, Way::Host);
        let socket = PinnedSocket::new(socket, route.interface, label, &view.addresses)
            .map_err(|socket| (socket, Reason::Unreadable))?;
        Ok(Self::new(Kind::Switched { socket, label, arrival, ipv6 }, label.disguise(peer), local, true))
    }

    pub(super) fn returned(socket: Socket, peer: SocketAddr, server: &Server) -> io::Result<Self> {
        let local = canonical(local_address(&socket)?);
        Ok(Self::new(Kind::Returned(socket, server.cookie), canonical(peer), local, false))
    }

    pub fn is_switched(&self) -> bool {
        matches!(self.kind, Kind::Switched { .. })
    }

    pub fn socket(&self) -> &Socket {
        match &self.kind {
            Kind::Switched { socket, .. } => socket.socket(),
            Kind::Returned(socket, _) => socket,
        }
    }

    pub fn take_bell(&mut self) -> Option<Bell> {
        self.bell.take()
    }

    /// Whether a listener with this address would get it. An IPv6 one may yet refuse IPv4.
    pub(super) fn is_for(&self, address: SocketAddr) -> bool {
        let bound = address.ip().to_canonical();
        bound == self.local.ip() || (bound.is_unspecified() && (bound.is_ipv6() || self.local.is_ipv4()))
    }

    pub(super) fn suits(&self, server: &Server) -> bool {
        match self.kind {
            Kind::Returned(_, cookie) => cookie == server.cookie,
            Kind::Switched { .. } => {
                server.alone && self.is_for(server.address) && !(server.only_v6 && self.local.is_ipv4())
            }
        }
    }

    /// Gives the socket the listener's address family, and tells whether that could be done.
    pub fn take_family(&mut self, listener_ipv6: bool, addresses: &[IpAddr]) -> bool {
        let Kind::Switched { socket, label, ipv6, .. } = &mut self.kind else { return true };
        if *ipv6 && !listener_ipv6 && self.local.is_ipv4() {
            *ipv6 = tcp::set_int(&*socket, libc::IPPROTO_IPV6, libc::IPV6_ADDRFORM, libc::AF_INET).is_err();
            // Newer kernels do not convert, and older ones only while both directions are open. The addresses still can be.
            return !*ipv6 || socket.relabel(Label { as_ipv4: true, ..*label }, addresses).is_ok();
        }
        *ipv6 == listener_ipv6
    }

    pub fn set_nonblocking(&mut self, nonblocking: bool) -> io::Result<()> {
        if self.nonblocking != nonblocking {
            self.socket().set_nonblocking(nonblocking)?;
            self.nonblocking = nonblocking;
        }
        Ok(())
    }

    pub(super) fn postpone_check(&mut self, now: Instant) {
        self.check_at = now + (now - self.since).clamp(FIRST_CHECK, LAST_CHECK);
    }

    pub(super) fn into_socket(self) -> Socket {
        match self.kind {
            Kind::Switched { socket, .. } => socket.into_socket(),
            Kind::Returned(socket, _) => socket,
        }
    }
}
