//! A client that we have accepted, and that waits for the program to accept it.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bypassd_core::policy::{LOOPBACK_INTERFACE, Mode, Reason, Route};
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::tcp::{self, local_address};
use socket2::Socket;

use super::Wakeup;
use super::source::{Objection, Source};
use crate::net::switched::{Guard, Label, Labels, PathKind, seal};
use crate::net::view::View;
use crate::shared::inbox::{CrashStore, Decision, InboxHandle, InboxMessage, StoredClient};
use crate::shared::journal::Outcome;

/// When to look at an unanswered bell: first, and at the longest.
const FIRST_CHECK: Duration = Duration::from_millis(10);
const LAST_CHECK: Duration = Duration::from_millis(250);

/// A program's listening socket.
#[derive(Clone, Copy, Debug)]
pub struct Server {
    pub cookie: u64,
    pub address: SocketAddr,
    pub only_v6: bool,
    /// It has `SO_REUSEPORT`.
    pub shared: bool,
    /// It has an option that a host socket cannot honour.
    pub barred: bool,
    pub deferring: bool,
}

impl Server {
    /// The kernel would give it every client for its address, so it needs no ring to be chosen.
    pub fn is_alone(&self) -> bool {
        !self.shared && !self.barred
    }
}

#[derive(Debug)]
enum Kind {
    Switched {
        socket: Socket,
        label: Label,
        route: Route,
        source: Source,
        ipv6: bool,
    },
    /// From the queue of the listener with this cookie, whose `accept` then could not be answered.
    Returned(Socket, u64),
}

#[derive(Debug)]
pub struct PendingClient {
    kind: Kind,
    /// As the program is to see them, unmapped.
    pub peer: SocketAddr,
    pub local: SocketAddr,
    pub(super) bell: Option<Wakeup>,
    /// The number of a pair's offer, until it is claimed.
    pub(super) offer: Option<u64>,
    pub(super) deposit: Option<StoredClient>,
    pub(super) since: Instant,
    pub(super) check_at: Instant,
    /// We have asked at least once what became of its bell.
    pub(super) looked_at: bool,
    /// Unknown, for one that may have come from an earlier daemon.
    nonblocking: Option<bool>,
}

impl PendingClient {
    fn new(kind: Kind, peer: SocketAddr, local: SocketAddr) -> Self {
        let (since, (bell, offer, deposit, looked_at)) = (Instant::now(), Default::default());
        let nonblocking = matches!(kind, Kind::Switched { .. }).then_some(true);
        Self { kind, peer, local, bell, offer, deposit, since, check_at: since + FIRST_CHECK, looked_at, nonblocking }
    }

    /// Admits a non-blocking client of a host port, or gives it back with the reason to relay it.
    pub(super) fn published(
        (socket, peer): (Socket, SocketAddr),
        port: u16,
        view: &mut View,
        max_mode: Mode,
    ) -> Result<Self, (Socket, Reason)> {
        let Ok(dialled) = local_address(&socket) else { return Err((socket, Reason::Unreadable)) };
        let (ipv6, client) = (dialled.is_ipv6(), canonical(peer));
        let interface = tcp::arrival_interface(&socket, ipv6);
        let source = Source::Port { client, dialled: dialled.ip().to_canonical(), interface };
        let route = match source.route(view, max_mode) {
            Ok(route) => route,
            Err(objection) => return Err((socket, objection.reason())),
        };
        let label = Label::new((route.source, port).into(), true, PathKind::Host);
        Ok(Self::new(Kind::Switched { socket, label, route, source, ipv6 }, label.disguise(client), label.address))
    }

    /// Admits a non-blocking client from another host, or gives it back.
    pub(super) fn remote(
        socket: Socket,
        [peer, local]: [SocketAddr; 2],
        view: &mut View,
        max_mode: Mode,
    ) -> Result<Self, (Socket, Objection)> {
        let ipv6 = local_address(&socket).is_ok_and(|own| own.is_ipv6());
        let Some(node) = tcp::peer(&socket, ipv6) else { return Err((socket, Objection::Reset(Reason::Unreadable))) };
        let interface = tcp::arrival_interface(&socket, ipv6);
        let source = Source::Node { peer, local, node: node.ip().to_canonical(), interface };
        let route = match source.route(view, max_mode) {
            Ok(route) => route,
            Err(objection) => return Err((socket, objection)),
        };
        let label = Label::new(local, true, PathKind::Remote(peer));
        Ok(Self::new(Kind::Switched { socket, label, route, source, ipv6 }, peer, local))
    }

    /// The server's end of a pair.
    pub(super) fn paired(socket: Socket, [peer, local]: [SocketAddr; 2], joined: bool) -> Self {
        let ipv6 = local_address(&socket).is_ok_and(|own| own.is_ipv6());
        let label = Label::new(local, true, if joined { PathKind::Sockmap } else { PathKind::Pair });
        let (route, source) = (Route::of_pair(local.ip()), Source::Pair { peer, local, joined });
        Self::new(Kind::Switched { socket, label, route, source, ipv6 }, peer, local)
    }

    pub(super) fn returned(socket: Socket, peer: SocketAddr, listener: u64) -> io::Result<Self> {
        let local = canonical(local_address(&socket)?);
        Ok(Self::new(Kind::Returned(socket, listener), canonical(peer), local))
    }

    fn source(&self) -> Option<Source> {
        match self.kind {
            Kind::Switched { source, .. } => Some(source),
            Kind::Returned(..) => None,
        }
    }

    pub fn is_switched(&self) -> bool {
        self.source().is_some()
    }

    pub(super) fn is_published(&self) -> bool {
        matches!(self.source(), Some(Source::Port { .. }))
    }

    /// The lowest mode in which a container is handed it.
    pub fn needed_mode(&self) -> Mode {
        self.source().map_or(Mode::Off, Source::needed_mode)
    }

    /// What its hand-over counts as.
    pub fn outcome(&self) -> Option<Outcome> {
        self.source().map(Source::outcome)
    }

    /// Why it can no longer be handed over, if that is so.
    pub(super) fn objection(&mut self, view: &mut View, max_mode: Mode) -> Option<Objection> {
        let Kind::Switched { source, route, .. } = &mut self.kind else { return None };
        source.route(view, max_mode).map(|now| *route = now).err()
    }

    pub(super) fn is_undecided(&self, inbox_handle: &InboxHandle) -> bool {
        self.offer.is_some_and(|offer| inbox_handle.decision(offer) != Decision::Confirmed)
    }

    pub fn socket(&self) -> &Socket {
        match &self.kind {
            Kind::Switched { socket, .. } | Kind::Returned(socket, _) => socket,
        }
    }

    pub fn take_bell(&mut self) -> Option<Wakeup> {
        self.bell.take()
    }

    fn proof(&self) -> Option<&Wakeup> {
        self.bell.as_ref().filter(|bell| bell.is_proof)
    }

    /// Gives whether the vault had room.
    pub(super) fn put_in(&mut self, crash_store: &Rc<CrashStore>) -> bool {
        let (peer, local) = (self.peer, self.local);
        let message = match self.kind {
            Kind::Returned(_, listener) => InboxMessage::Returned { peer, listener },
            Kind::Switched { source: Source::Port { client, .. }, .. } => {
                InboxMessage::Published { peer: client, local }
            }
            Kind::Switched { source: Source::Node { .. }, .. } => InboxMessage::Remote { peer, local },
            Kind::Switched { label, .. } => {
                InboxMessage::Pair { offer: None, peer, local, joined: label.way == PathKind::Sockmap }
            }
        };
        // An `accept` that a signal ended may have left it blocking.
        if self.set_nonblocking(true).is_ok() {
            let sockets = [self.socket()].into_iter().chain(self.proof().map(Wakeup::socket));
            self.deposit = crash_store.put(&message, &sockets.map(AsFd::as_fd).collect::<Vec<_>>());
        }
        self.deposit.is_some()
    }

    /// Before a hand-over: a crash right after it must not leave a copy for the next daemon to hand over again.
    pub fn leave_vault(&mut self) {
        self.deposit = None;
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
                let reached = self.is_for(server.address) && !(server.only_v6 && self.local.is_ipv4());
                server.is_alone() && reached && self.proof().is_none()
            }
        }
    }

    /// Gives the socket the listener's address family, and tells whether that could be done.
    pub fn take_family(&mut self, listener_ipv6: bool) -> bool {
        let Kind::Switched { socket, label, ipv6, .. } = &mut self.kind else { return true };
        if *ipv6 && !listener_ipv6 && self.local.is_ipv4() {
            *ipv6 = tcp::set_int(&*socket, libc::IPPROTO_IPV6, libc::IPV6_ADDRFORM, libc::AF_INET).is_err();
            // Newer kernels do not convert, and older ones only while both directions are open. The addresses still can be.
            label.as_ipv4 = *ipv6;
            return true;
        }
        label.as_ipv4 = false;
        *ipv6 == listener_ipv6
    }

    /// Gives a switched socket its label and its guard, without which it must not enter the container. `seal_port`
    /// is the host's, if the seal holds in the container.
    pub fn guard(&self, labels: &Labels, seal_port: Option<u16>) -> io::Result<()> {
        let Kind::Switched { socket, label, route, .. } = &self.kind else { return Ok(()) };
        labels.write(socket, *label)?;
        match label.way.is_pair() {
            // It has its own namespace's seal, from the listener there.
            true if seal_port.is_some() && seal::is_sealed(socket) => Ok(()),
            true => Guard::pinned(LOOPBACK_INTERFACE, None).apply(socket),
            false => Guard::new(*route, seal_port).apply(socket),
        }
    }

    pub fn set_nonblocking(&mut self, nonblocking: bool) -> io::Result<()> {
        if self.nonblocking != Some(nonblocking) {
            self.socket().set_nonblocking(nonblocking)?;
            self.nonblocking = Some(nonblocking);
        }
        Ok(())
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        self.bell.is_some() && self.check_at <= now
    }

    /// Its bell is a new one, however long it has waited for its turn.
    pub(super) fn check_soon(&mut self) {
        self.check_at = Instant::now() + FIRST_CHECK;
    }

    pub(super) fn postpone_check(&mut self, now: Instant) {
        self.check_at = now + (now - self.since).clamp(FIRST_CHECK, LAST_CHECK);
    }

    pub(super) fn into_socket(self) -> Socket {
        match self.kind {
            Kind::Switched { socket, .. } | Kind::Returned(socket, _) => socket,
        }
    }
}
