//! Copies the options that a program has set on its socket to the host socket that replaces it.
//!
//! `setsockopt` is not trapped, so each option is read back and compared with what a new host socket has.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use Role::{Inherited, NotInherited, PreventsSwitch};
use bypassd_sys::tcp::{self, tcp_socket};
use libc::{IPPROTO_IP as IP, IPPROTO_IPV6 as IPV6, IPPROTO_TCP as TCP, SOL_SOCKET as SOCKET};
use socket2::Socket;

/// How long the host's defaults are cached. They change with its sysctls.
const MAX_AGE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    /// Copied, and also inherited from a listener by its connections.
    Inherited,
    /// Copied for a `connect`, but not inherited from a listener.
    NotInherited,
    /// The option has its effect in the container's namespace, so a socket with it is not switched.
    PreventsSwitch,
}

/// Options are set in this order, because `IP_TOS` overwrites `SO_PRIORITY`.
const OPTIONS: &[(i32, i32, Role)] = &[
    (SOCKET, libc::SO_BINDTOIFINDEX, PreventsSwitch),
    (SOCKET, libc::SO_MARK, PreventsSwitch),
    (SOCKET, libc::SO_DONTROUTE, PreventsSwitch),
    (IP, libc::IP_TRANSPARENT, PreventsSwitch),
    (IP, libc::IP_OPTIONS, PreventsSwitch),
    (TCP, libc::TCP_FASTOPEN_CONNECT, PreventsSwitch),
    (TCP, libc::TCP_REPAIR, PreventsSwitch),
    (IP, libc::IP_TOS, Inherited),
    (IP, libc::IP_TTL, Inherited),
    (IP, libc::IP_MTU_DISCOVER, Inherited),
    (IP, libc::IP_RECVERR, Inherited),
    (IP, libc::IP_MINTTL, Inherited),
    (IP, libc::IP_FREEBIND, Inherited),
    (IP, libc::IP_BIND_ADDRESS_NO_PORT, Inherited),
    (IPV6, libc::IPV6_V6ONLY, NotInherited),
    (IPV6, libc::IPV6_TCLASS, Inherited),
    (IPV6, libc::IPV6_UNICAST_HOPS, Inherited),
    (IPV6, libc::IPV6_MTU_DISCOVER, Inherited),
    (IPV6, libc::IPV6_RECVERR, Inherited),
    (IPV6, libc::IPV6_MINHOPCOUNT, Inherited),
    (SOCKET, libc::SO_REUSEADDR, Inherited),
    (SOCKET, libc::SO_REUSEPORT, Inherited),
    (SOCKET, libc::SO_KEEPALIVE, Inherited),
    (SOCKET, libc::SO_BROADCAST, Inherited),
    (SOCKET, libc::SO_LINGER, Inherited),
    (SOCKET, libc::SO_OOBINLINE, Inherited),
    (SOCKET, libc::SO_RCVLOWAT, Inherited),
    (SOCKET, libc::SO_RCVTIMEO, Inherited),
    (SOCKET, libc::SO_SNDTIMEO, Inherited),
    (SOCKET, libc::SO_PRIORITY, NotInherited),
    (SOCKET, libc::SO_TIMESTAMP, Inherited),
    (SOCKET, libc::SO_TIMESTAMPNS, Inherited),
    (SOCKET, libc::SO_TIMESTAMPING, Inherited),
    (SOCKET, libc::SO_PEEK_OFF, Inherited),
    (SOCKET, libc::SO_BUSY_POLL, Inherited),
    (SOCKET, libc::SO_ZEROCOPY, Inherited),
    (SOCKET, libc::SO_MAX_PACING_RATE, Inherited),
    (TCP, libc::TCP_NODELAY, Inherited),
    (TCP, libc::TCP_CORK, Inherited),
    (TCP, libc::TCP_MAXSEG, Inherited),
    (TCP, libc::TCP_KEEPIDLE, Inherited),
    (TCP, libc::TCP_KEEPINTVL, Inherited),
    (TCP, libc::TCP_KEEPCNT, Inherited),
    (TCP, libc::TCP_SYNCNT, Inherited),
    (TCP, libc::TCP_LINGER2, Inherited),
    (TCP, libc::TCP_DEFER_ACCEPT, NotInherited),
    (TCP, libc::TCP_QUICKACK, NotInherited),
    (TCP, libc::TCP_WINDOW_CLAMP, Inherited),
    (TCP, libc::TCP_USER_TIMEOUT, Inherited),
    (TCP, libc::TCP_NOTSENT_LOWAT, Inherited),
    (TCP, libc::TCP_THIN_LINEAR_TIMEOUTS, Inherited),
    (TCP, libc::TCP_CONGESTION, Inherited),
    (TCP, libc::TCP_INQ, Inherited),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Value {
    bytes: [u8; 16],
    length: usize,
}

impl Value {
    fn of(socket: &Socket, level: i32, name: i32) -> Option<Self> {
        let mut bytes = [0; 16];
        tcp::get(socket, level, name, &mut bytes).ok().map(|length| Self { bytes, length })
    }

    fn number(number: i32) -> Self {
        let mut bytes = [0; 16];
        bytes[..4].copy_from_slice(&number.to_ne_bytes());
        Self { bytes, length: 4 }
    }
}

/// The kernel memory that a socket's options hold. It reveals those that cannot be read: signature keys and filters.
fn option_memory(socket: &Socket) -> Option<[u8; 4]> {
    tcp::get_bytes::<28>(socket, SOCKET, libc::SO_MEMINFO).ok()?.last_chunk().copied()
}

/// The options of a new socket of one address family.
#[derive(Debug)]
pub(crate) struct Defaults {
    values: Vec<Option<Value>>,
    option_memory: Option<[u8; 4]>,
    read_at: Instant,
}

#[derive(Debug)]
pub(crate) struct DefaultsCache {
    families: [Option<Arc<Defaults>>; 2],
    /// Unless the program picks another, congestion control is the host's choice, as it is for unswitched traffic.
    own_congestion: Option<Value>,
}

impl DefaultsCache {
    /// `own` is a new socket of the container's namespace.
    pub(crate) fn new(own: &Socket) -> Self {
        Self { families: [None, None], own_congestion: Value::of(own, TCP, libc::TCP_CONGESTION) }
    }

    pub(crate) fn of(&mut self, ipv6: bool) -> io::Result<Arc<Defaults>> {
        let slot = &mut self.families[usize::from(ipv6)];
        if let Some(fresh) = slot.as_ref().filter(|known| known.read_at.elapsed() < MAX_AGE) {
            return Ok(Arc::clone(fresh));
        }
        let socket = tcp_socket(ipv6)?;
        let values = OPTIONS.iter().map(|&(level, name, _)| match (level, name) {
            (TCP, libc::TCP_CONGESTION) => self.own_congestion,
            _ => Value::of(&socket, level, name),
        });
        let (values, option_memory) = (values.collect(), option_memory(&socket));
        Ok(Arc::clone(slot.insert(Arc::new(Defaults { values, option_memory, read_at: Instant::now() }))))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// For a socket that takes the place of this one.
    Replace,
    /// For a client of this listener.
    Accept,
}

/// How one socket differs from a new one.
#[derive(Debug, Default)]
pub(crate) struct Settings {
    changes: Vec<(i32, i32, Value)>,
    /// The socket has an option that a host socket cannot honour, so it must not be switched.
    pub(crate) prevents_switch: bool,
}

impl Settings {
    pub(crate) fn read(socket: &Socket, purpose: Purpose, defaults: &Defaults) -> io::Result<Self> {
        let mut settings =
            Self { changes: Vec::new(), prevents_switch: option_memory(socket) != defaults.option_memory };
        for (&(level, name, role), default) in OPTIONS.iter().zip(&defaults.values) {
            if default.is_none() || (purpose, role) == (Purpose::Accept, NotInherited) {
                continue;
            }
            if let Some(value) = Value::of(socket, level, name).filter(|value| Some(value) != default.as_ref()) {
                settings.prevents_switch |= role == PreventsSwitch;
                settings.changes.push((level, name, value));
            }
        }
        // Setting a buffer's size ends its automatic tuning, so only what the program has set is set again.
        let locked = tcp::get_int(socket, SOCKET, tcp::SO_BUF_LOCK).unwrap_or(0);
        for (bit, name) in [(1, libc::SO_SNDBUF), (2, libc::SO_RCVBUF)] {
            if locked & bit != 0 {
                settings.changes.push((SOCKET, name, Value::number(tcp::get_int(socket, SOCKET, name)? / 2)));
            }
        }
        Ok(settings)
    }

    pub(crate) fn has(&self, level: i32, name: i32) -> bool {
        self.changes.iter().any(|change| (change.0, change.1) == (level, name))
    }

    /// Sets the options on `socket`, apart from the bound interface. Returns whether the kernel accepted them all.
    pub(crate) fn apply(&self, socket: &Socket) -> bool {
        let wanted = self.changes.iter().filter(|change| (change.0, change.1) != (SOCKET, libc::SO_BINDTOIFINDEX));
        let results = wanted.map(|(level, name, value)| tcp::set(socket, *level, *name, &value.bytes[..value.length]));
        results.filter(Result::is_err).count() == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(socket: &Socket) -> Settings {
        let defaults = DefaultsCache::new(&tcp_socket(false).unwrap()).of(false).unwrap();
        Settings::read(socket, Purpose::Replace, &defaults).unwrap()
    }

    #[test]
    fn only_what_the_program_set_is_copied() {
        let (old, new) = (tcp_socket(false).unwrap(), tcp_socket(false).unwrap());
        assert_eq!(read(&old).changes, []);
        old.set_tcp_nodelay(true).unwrap();
        old.set_linger(Some(Duration::from_secs(3))).unwrap();
        old.set_recv_buffer_size(50_000).unwrap();
        let settings = read(&old);
        assert!(settings.apply(&new) && !settings.prevents_switch);
        assert_eq!((settings.changes.len(), new.recv_buffer_size().unwrap()), (3, 100_000));
        assert_eq!(read(&new).changes, settings.changes);
    }

    #[test]
    fn a_bound_interface_prevents_the_switch() {
        let socket = tcp_socket(false).unwrap();
        tcp::bind_to_interface(&socket, 1).unwrap();
        assert!(read(&socket).prevents_switch);
    }
}
