//! Opens, inspects and resets the wake-up connections that make a program's listener readable.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bypassd_core::policy::Reason;
use bypassd_sys::diag::Diag;
use bypassd_sys::netns::NetNs;
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::tcp::{self, local_address, tcp_socket};
use socket2::Socket;

use super::wakeup::{Wakeup, WakeupKind, WakeupState};

/// The time to live of a wake-up connection's packets. Even a later daemon recognises a left-over one by it.
const WAKEUP_TTL: i32 = 11;
const MAX_IDLE: usize = 4;
/// Wake-ups this close together reuse their source port, which makes each a sixth cheaper. The port is freed after
/// ten times this long idle.
const BUSY_GAP: Duration = Duration::from_millis(5);

/// Making a socket in the container's namespace takes a child process, so the sockets are used again.
#[derive(Default)]
pub(crate) struct Waker {
    /// Unbound sockets: IPv4 first, then IPv6.
    idle: [Vec<Socket>; 2],
    /// Idle sockets that have kept their source address.
    bound: Vec<(Socket, SocketAddr)>,
    /// Both ends of the connections that an `accept` has just taken.
    accepted: Vec<(Wakeup, Socket)>,
    last_retired: Option<Instant>,
    diag: Option<Diag>,
}

impl Waker {
    /// Connects to the listener at `to`, or gives the reason why a client cannot wait for it. The kernel picks among
    /// listeners with `SO_REUSEPORT` by the source port, so they need a `new_port` each time.
    pub(crate) fn wake(&mut self, to: SocketAddr, new_port: bool, namespace: &NetNs) -> Result<Wakeup, Reason> {
        let wakeup = self.connect(to, new_port, namespace).map_err(|_| Reason::Limit)?;
        // A kept port means that the listener accepted a moment ago. If it has closed since, the first check tells.
        if wakeup.kind() == WakeupKind::NewPort && wakeup.is_refused() {
            self.reset(wakeup);
            return Err(Reason::NoListener);
        }
        Ok(wakeup)
    }

    fn connect(&mut self, to: SocketAddr, new_port: bool, namespace: &NetNs) -> io::Result<Wakeup> {
        if let Some(index) = self.bound.iter().position(|(_, from)| !new_port && from.ip() == to.ip()) {
            let (socket, from) = self.bound.swap_remove(index);
            tcp::start(&socket, to)?;
            return Ok(Wakeup::new(socket, from, to, WakeupKind::KeptPort));
        }
        let idle = self.idle[usize::from(to.is_ipv6())].pop();
        let socket = idle.map_or_else(|| namespace.enter(|| new_socket(to.is_ipv6())), Ok)?;
        tcp::start(&socket, to)?;
        let from = local_address(&socket)?;
        Ok(Wakeup::new(socket, from, to, WakeupKind::NewPort))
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

    /// Resets a connection that has woken the program, and keeps its source port if the listener is busy.
    pub(crate) fn retire(&mut self, wakeup: Wakeup, now: Instant) {
        let busy = self.last_retired.replace(now).is_some_and(|last| now < last + BUSY_GAP);
        let (from, is_bound) = (wakeup.from(), wakeup.kind() == WakeupKind::KeptPort);
        if wakeup.is_bridge_check() || self.bound.len() == MAX_IDLE || !(busy || is_bound) {
            return self.reset(wakeup);
        }
        let socket = wakeup.into_socket();
        if tcp::disconnect(&socket).is_ok() && (is_bound || socket.bind(&from.into()).is_ok()) {
            self.bound.push((socket, from));
        }
    }

    /// Leaves the retiring to [`Self::tend`], which runs once the `accept` is answered and the program is at work.
    pub(crate) fn retire_later(&mut self, wakeup: Wakeup, server_end: Socket) {
        self.accepted.push((wakeup, server_end));
    }

    pub(crate) fn has_work(&self) -> bool {
        !self.accepted.is_empty()
    }

    /// When the kept source ports are to be freed for the container's own use.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.last_retired.filter(|_| !self.bound.is_empty()).map(|last| last + 10 * BUSY_GAP)
    }

    pub(crate) fn tend(&mut self, now: Instant) {
        while let Some((wakeup, _server_end)) = self.accepted.pop() {
            self.retire(wakeup, now);
        }
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            self.bound.clear();
        }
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

/// Whether a connection from a listener's backlog is a wake-up connection that has been reset, and stands for nobody.
pub(crate) fn is_stale(connection: &Socket, peer: SocketAddr) -> bool {
    // On an accepted TCP socket, the multicast option holds the time to live with which the handshake arrived.
    let (level, received_ttl) = match canonical(peer) {
        SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_MULTICAST_TTL),
        SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_MULTICAST_HOPS),
    };
    tcp::get_int(connection, level, received_ttl).is_ok_and(|ttl| ttl == WAKEUP_TTL)
        && tcp::Info::of(connection).is_ok_and(|info| info.state == tcp::CLOSE)
}
