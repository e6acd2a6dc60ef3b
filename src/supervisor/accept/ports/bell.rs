//! A placeholder connection, which makes the program's listener readable as any client would.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bypassd_sys::diag::Diag;
use bypassd_sys::netns::NetNs;
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::tcp::{self, local_address, tcp_socket};
use socket2::Socket;

/// A bell's packets have this time to live, by which even a later daemon knows a placeholder that is left over.
const MARK: i32 = 11;
const MAX_IDLE: usize = 4;
/// Bells that are answered less than this apart keep their port, which saves a sixth of a ring, until such a pause.
const BUSY: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub struct Wakeup {
    socket: Socket,
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// It was rung for an earlier guest, so nobody has been woken for this one.
    pub reused: bool,
    /// A neighbour has made it over the bridge, to prove that it may have a pair.
    pub is_proof: bool,
    knocked: bool,
    /// It has kept its port from a ring that was answered a moment ago.
    pub is_warm: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Waiting,
    /// The listener holds it back until it has data (`TCP_DEFER_ACCEPT`).
    Deferred,
    /// Something that is not supervised has accepted it.
    Taken,
    Refused,
    /// The listener has closed.
    Reset,
}

impl Wakeup {
    /// `socket` is non-blocking, and is reset when it closes.
    pub fn proof(socket: Socket, from: SocketAddr, to: SocketAddr) -> Self {
        Self { socket, from, to, reused: false, is_proof: true, knocked: false, is_warm: false }
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Urgent data is no part of the stream, so the connection can still serve as a relay's.
    pub fn knock(&mut self) {
        self.knocked = self.knocked || self.socket.send_with_flags(b"!", libc::MSG_OOB | libc::MSG_NOSIGNAL).is_ok();
    }

    pub fn is_refused(&self) -> bool {
        self.socket
            .take_error()
            .is_ok_and(|error| error.is_some_and(|error| error.kind() != io::ErrorKind::ConnectionReset))
    }

    pub fn into_socket(self) -> Socket {
        self.socket
    }
}

/// Whether a connection from a listener's queue is a placeholder that nobody waits behind any more.
pub fn is_spent(connection: &Socket, peer: SocketAddr) -> bool {
    let (level, received_with) = match canonical(peer) {
        SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_MULTICAST_TTL),
        SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_MULTICAST_HOPS),
    };
    tcp::get_int(connection, level, received_with).is_ok_and(|hops| hops == MARK)
        && tcp::Info::of(connection).is_ok_and(|info| info.state == tcp::CLOSE)
}

/// Making a socket in the container's namespace takes a child process, so they are used again.
#[derive(Default)]
pub struct Wakeups {
    idle: [Vec<Socket>; 2],
    /// Each is bound to the address beside it.
    warm: Vec<(Socket, SocketAddr)>,
    answered_at: Option<Instant>,
    diag: Option<Diag>,
}

fn make(ipv6: bool) -> io::Result<Socket> {
    let socket = tcp_socket(ipv6)?;
    let (level, hops) =
        if ipv6 { (libc::IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS) } else { (libc::IPPROTO_IP, libc::IP_TTL) };
    tcp::set_int(&socket, level, hops, MARK)?;
    // If the daemon dies, the placeholder is reset, and so spent.
    tcp::reset_on_close(&socket)?;
    Ok(socket)
}

impl Wakeups {
    /// Listeners that share a port are picked by the source port, so for them it has to `vary`.
    pub fn ring(&mut self, to: SocketAddr, vary: bool, namespace: &NetNs) -> io::Result<Wakeup> {
        let warm = self
            .warm
            .iter()
            .position(|(_, from)| !vary && from.ip() == to.ip())
            .map(|index| self.warm.swap_remove(index));
        let (socket, bound) = match warm {
            Some((socket, from)) => (socket, Some(from)),
            None => match self.idle[usize::from(to.is_ipv6())].pop() {
                Some(socket) => (socket, None),
                None => (namespace.enter(|| make(to.is_ipv6()))?, None),
            },
        };
        tcp::start(&socket, to)?;
        let from = bound.map_or_else(|| local_address(&socket), Ok)?;
        Ok(Wakeup { socket, from, to, reused: false, is_proof: false, knocked: false, is_warm: bound.is_some() })
    }

    /// Resets the placeholder, wherever it is.
    pub fn silence(&mut self, bell: Wakeup) {
        let idle = &mut self.idle[usize::from(bell.to.is_ipv6())];
        if !bell.is_proof && !bell.is_warm && idle.len() < MAX_IDLE && tcp::disconnect(&bell.socket).is_ok() {
            idle.push(bell.socket);
        }
    }

    /// Resets a placeholder that has done its work.
    pub fn retire(&mut self, bell: Wakeup, now: Instant) {
        let busy = self.answered_at.replace(now).is_some_and(|last| now < last + BUSY);
        if bell.is_proof || self.warm.len() == MAX_IDLE || !(busy || bell.is_warm) {
            return self.silence(bell);
        }
        if tcp::disconnect(&bell.socket).is_ok() && (bell.is_warm || bell.socket.bind(&bell.from.into()).is_ok()) {
            self.warm.push((bell.socket, bell.from));
        }
    }

    /// When the ports of warm bells are to be the container's again.
    pub fn deadline(&self) -> Option<Instant> {
        self.answered_at.filter(|_| !self.warm.is_empty()).map(|last| last + 10 * BUSY)
    }

    pub fn cool(&mut self, now: Instant) {
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            self.warm.clear();
        }
    }

    pub fn fate(&mut self, bell: &Wakeup, namespace: &NetNs) -> Fate {
        match tcp::Info::of(&bell.socket) {
            Ok(info) if info.state == tcp::SYN_SENT => return Fate::Waiting,
            Ok(info) if info.state == tcp::CLOSE => return if bell.is_refused() { Fate::Refused } else { Fate::Reset },
            Ok(info) if info.state != tcp::ESTABLISHED || info.bytes_received > 0 => return Fate::Taken,
            _ => {}
        }
        if self.diag.is_none() {
            self.diag = namespace.enter(Diag::open).ok();
        }
        match self.diag.as_mut().and_then(|diag| diag.find(bell.to, bell.from, 0).ok().flatten()) {
            Some(found) if found.open => Fate::Taken,
            Some(found) if found.state != tcp::SYN_RECV => Fate::Waiting,
            _ => Fate::Deferred,
        }
    }
}
