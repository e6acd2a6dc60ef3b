//! Opens, inspects and resets the wake-up connections that make a program's listener readable.
//!
//! For a busy listener, the next one is opened ahead of its client, all but the last ACK of the handshake. The
//! listener knows nothing of it until then, and a wake-up costs one packet in place of three.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bypassd_core::policy::Reason;
use bypassd_core::ports::Transport;
use bypassd_core::stand_in;
use bypassd_sys::diag::Diag;
use bypassd_sys::listeners::ListenerTable;
use bypassd_sys::netns::NetNs;
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::tcp::{self, local_address, tcp_socket};
use socket2::Socket;

use super::wakeup::{Wakeup, WakeupKind, WakeupState};

/// The time to live of a wake-up connection's packets. Even a later daemon recognises a left-over one by it.
const WAKEUP_TTL: i32 = 11;
const MAX_IDLE: usize = 4;
/// After wake-ups this close together, the next is opened ahead, from the same source port.
const BUSY_GAP: Duration = Duration::from_millis(5);
/// How long a half-open connection is kept. After 200 ms the kernel would send the ACK by itself.
const HALF_OPEN_FOR: Duration = Duration::from_millis(50);

/// Making a socket in the container's namespace takes a child process, so the sockets are used again.
#[derive(Default)]
pub(crate) struct Waker {
    /// Unbound sockets: IPv4 first, then IPv6.
    idle: [Vec<Socket>; 2],
    /// Connections whose last ACK is held back, each with its deadline. The oldest comes first.
    half_open: Vec<(Wakeup, Instant)>,
    /// The last wake-up needed a new source port, and so will the next.
    needs_new_ports: bool,
    /// Both ends of the connections that an `accept` has just taken.
    accepted: Vec<(Wakeup, Socket)>,
    last_retired: Option<Instant>,
    diag: Option<Diag>,
    listeners: Option<ListenerTable>,
}

impl Waker {
    /// Connects to the listener at `to`, or gives the reason why a client cannot wait for it. The kernel picks among
    /// listeners with `SO_REUSEPORT` by the source port, so they need a `new_port` each time.
    pub(crate) fn wake(&mut self, to: SocketAddr, new_port: bool, namespace: &NetNs) -> Result<Wakeup, Reason> {
        self.needs_new_ports = new_port;
        // If the listener closes just now, the first check tells.
        if let Some(wakeup) = self.take_half_open(|wakeup| !new_port && wakeup.to() == to)
            && tcp::Info::of(wakeup.socket()).is_ok_and(|info| info.state != tcp::CLOSE)
            && wakeup.socket().set_tcp_quickack(true).is_ok()
        {
            return Ok(wakeup);
        }
        // A container without IPv6 is woken at `::1`, where a listener that is not published may be.
        let has_wildcard =
            |all: &mut ListenerTable| all.takes(Transport::Tcp, (stand_in::CONTAINER, to.port()).into(), 0);
        if to.ip().is_loopback() && !self.listeners(namespace).is_some_and(has_wildcard) {
            return Err(Reason::NoListener);
        }
        let wakeup = self.connect(to, namespace).map_err(|_| Reason::Limit)?;
        if wakeup.is_refused() {
            self.reset(wakeup);
            return Err(Reason::NoListener);
        }
        Ok(wakeup)
    }

    fn listeners(&mut self, namespace: &NetNs) -> Option<&mut ListenerTable> {
        self.listeners = self.listeners.take().or_else(|| namespace.enter(ListenerTable::open).ok());
        self.listeners.as_mut()
    }

    /// Whether the container listens at an address that is `wanted`.
    pub(crate) fn any_listener(&mut self, namespace: &NetNs, wanted: impl Fn(SocketAddr) -> bool) -> bool {
        let all = self.listeners(namespace).and_then(|listeners| listeners.all().ok());
        all.into_iter().flatten().any(|listening| wanted(listening.address))
    }

    fn connect(&mut self, to: SocketAddr, namespace: &NetNs) -> io::Result<Wakeup> {
        let idle = self.idle[usize::from(to.is_ipv6())].pop();
        let socket = idle.map_or_else(|| namespace.enter(|| new_socket(to.is_ipv6())), Ok)?;
        tcp::start(&socket, to)?;
        let from = local_address(&socket)?;
        Ok(Wakeup::new(socket, from, to, WakeupKind::NewPort))
    }

    fn take_half_open(&mut self, wanted: impl Fn(&Wakeup) -> bool) -> Option<Wakeup> {
        Some(self.half_open.remove(self.half_open.iter().position(|(wakeup, _)| wanted(wakeup))?).0)
    }

    /// Whether a connection from a listener's backlog is one of ours that stands for nobody: one that has been reset,
    /// or a half-open one that the kernel has completed while the supervisor was held up.
    pub(crate) fn discard(&mut self, connection: &Socket, peer: SocketAddr) -> bool {
        is_stale(connection, peer) || self.take_half_open(|wakeup| wakeup.from() == canonical(peer)).is_some()
    }

    pub(crate) fn state(&mut self, wakeup: &Wakeup, namespace: &NetNs) -> WakeupState {
        match tcp::Info::of(wakeup.socket()) {
            Ok(info) if info.state == tcp::SYN_SENT => return WakeupState::Waiting,
            Ok(info) if info.state == tcp::CLOSE && wakeup.is_refused() => return WakeupState::Refused,
            Ok(info) if info.state == tcp::CLOSE => return WakeupState::Reset,
            Ok(info) if info.state != tcp::ESTABLISHED || info.bytes_received > 0 => return WakeupState::Accepted,
            _ => {}
        }
        if self.diag.is_none() {
            self.diag = namespace.enter(Diag::open).ok();
        }
        match self.diag.as_mut().and_then(|diag| diag.find(wakeup.to(), wakeup.from(), 0).ok().flatten()) {
            Some(server_end) if server_end.open => WakeupState::Accepted,
            Some(server_end) if server_end.state != tcp::SYN_RECV => WakeupState::Waiting,
            _ => WakeupState::Deferred,
        }
    }

    /// Resets the connection, whether it has been accepted or not.
    pub(crate) fn reset(&mut self, wakeup: Wakeup) {
        let idle = &mut self.idle[usize::from(wakeup.to().is_ipv6())];
        if wakeup.kind() == WakeupKind::NewPort && idle.len() < MAX_IDLE && tcp::disconnect(wakeup.socket()).is_ok() {
            idle.push(wakeup.into_socket());
        }
    }

    /// Resets a connection that has woken the program, and opens the next from its port if the listener is busy.
    pub(crate) fn retire(&mut self, wakeup: Wakeup, now: Instant) {
        let busy = self.last_retired.replace(now).is_some_and(|last| now < last + BUSY_GAP);
        let (from, to, is_bound) = (wakeup.from(), wakeup.to(), wakeup.kind() == WakeupKind::KeptPort);
        if wakeup.is_bridge_check() || self.needs_new_ports || self.half_open.len() == MAX_IDLE || !(busy || is_bound) {
            return self.reset(wakeup);
        }
        let socket = wakeup.into_socket();
        let bind = |()| if is_bound { Ok(()) } else { socket.bind(&from.into()) };
        let hold_ack = |()| socket.set_tcp_quickack(false);
        if tcp::disconnect(&socket).and_then(bind).and_then(hold_ack).and_then(|()| tcp::start(&socket, to)).is_ok() {
            self.half_open.push((Wakeup::new(socket, from, to, WakeupKind::KeptPort), now + HALF_OPEN_FOR));
        }
    }

    /// Leaves the retiring to [`Self::tend`], which runs once the `accept` is answered and the program is at work.
    pub(crate) fn retire_later(&mut self, wakeup: Wakeup, server_end: Socket) {
        self.accepted.push((wakeup, server_end));
    }

    pub(crate) fn has_work(&self) -> bool {
        !self.accepted.is_empty()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.half_open.first().map(|(_, until)| *until)
    }

    pub(crate) fn tend(&mut self, now: Instant) {
        while let Some((wakeup, _server_end)) = self.accepted.pop() {
            self.retire(wakeup, now);
        }
        self.half_open.retain(|(_, until)| now < *until);
    }
}

fn new_socket(ipv6: bool) -> io::Result<Socket> {
    let socket = tcp_socket(ipv6)?;
    let (level, ttl) =
        if ipv6 { (libc::IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS) } else { (libc::IPPROTO_IP, libc::IP_TTL) };
    tcp::set_int(&socket, level, ttl, WAKEUP_TTL)?;
    // If the daemon dies, the connection is reset, and the next daemon finds it stale.
    tcp::reset_on_close(&socket)?;
    Ok(socket)
}

/// Whether it is a wake-up connection that has been reset.
fn is_stale(connection: &Socket, peer: SocketAddr) -> bool {
    // On an accepted TCP socket, the multicast option holds the time to live with which the handshake arrived.
    let (level, received_ttl) = match canonical(peer) {
        SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_MULTICAST_TTL),
        SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_MULTICAST_HOPS),
    };
    tcp::get_int(connection, level, received_ttl).is_ok_and(|ttl| ttl == WAKEUP_TTL)
        && tcp::Info::of(connection).is_ok_and(|info| info.state == tcp::CLOSE)
}
