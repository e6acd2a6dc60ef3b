//! Copies the options that a program has set on its socket to the host socket that replaces it.
//!
//! `setsockopt` is not trapped, so each option is read back and compared with what a new host socket has.

use std::io;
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

/// Even [`Purpose::HighRateConnect`] reads this option: routes and firewalls match on it, or many programs set it.
const COMMON: bool = true;
const RARE: bool = false;

/// Options are set in this order, because `IP_TOS` overwrites `SO_PRIORITY`.
const OPTIONS: &[(i32, i32, Role, bool)] = &[
    (SOCKET, libc::SO_BINDTOIFINDEX, PreventsSwitch, COMMON),
    (SOCKET, libc::SO_MARK, PreventsSwitch, COMMON),
    (SOCKET, libc::SO_DONTROUTE, PreventsSwitch, RARE),
    (IP, libc::IP_TRANSPARENT, PreventsSwitch, RARE),
    (IP, libc::IP_OPTIONS, PreventsSwitch, RARE),
    (TCP, libc::TCP_FASTOPEN_CONNECT, PreventsSwitch, COMMON),
    (TCP, libc::TCP_REPAIR, PreventsSwitch, RARE),
    (IP, libc::IP_TOS, Inherited, COMMON),
    (IP, libc::IP_TTL, Inherited, RARE),
    (IP, libc::IP_MTU_DISCOVER, Inherited, RARE),
    (IP, libc::IP_RECVERR, Inherited, RARE),
    (IP, libc::IP_MINTTL, Inherited, RARE),
    (IP, libc::IP_FREEBIND, Inherited, RARE),
    (IP, libc::IP_BIND_ADDRESS_NO_PORT, Inherited, RARE),
    (IPV6, libc::IPV6_V6ONLY, NotInherited, COMMON),
    (IPV6, libc::IPV6_TCLASS, Inherited, COMMON),
    (IPV6, libc::IPV6_UNICAST_HOPS, Inherited, RARE),
    (IPV6, libc::IPV6_MTU_DISCOVER, Inherited, RARE),
    (IPV6, libc::IPV6_RECVERR, Inherited, RARE),
    (IPV6, libc::IPV6_MINHOPCOUNT, Inherited, RARE),
    (SOCKET, libc::SO_REUSEADDR, Inherited, COMMON),
    (SOCKET, libc::SO_REUSEPORT, Inherited, RARE),
    (SOCKET, libc::SO_KEEPALIVE, Inherited, COMMON),
    (SOCKET, libc::SO_BROADCAST, Inherited, RARE),
    (SOCKET, libc::SO_LINGER, Inherited, COMMON),
    (SOCKET, libc::SO_OOBINLINE, Inherited, RARE),
    (SOCKET, libc::SO_RCVLOWAT, Inherited, RARE),
    (SOCKET, libc::SO_RCVTIMEO, Inherited, COMMON),
    (SOCKET, libc::SO_SNDTIMEO, Inherited, COMMON),
    (SOCKET, libc::SO_PRIORITY, NotInherited, RARE),
    (SOCKET, libc::SO_TIMESTAMP, Inherited, RARE),
    (SOCKET, libc::SO_TIMESTAMPNS, Inherited, RARE),
    (SOCKET, libc::SO_TIMESTAMPING, Inherited, RARE),
    (SOCKET, libc::SO_PEEK_OFF, Inherited, RARE),
    (SOCKET, libc::SO_BUSY_POLL, Inherited, RARE),
    (SOCKET, libc::SO_ZEROCOPY, Inherited, RARE),
    (SOCKET, libc::SO_MAX_PACING_RATE, Inherited, RARE),
    (TCP, libc::TCP_NODELAY, Inherited, COMMON),
    (TCP, libc::TCP_CORK, Inherited, RARE),
    (TCP, libc::TCP_MAXSEG, Inherited, RARE),
    (TCP, libc::TCP_KEEPIDLE, Inherited, COMMON),
    (TCP, libc::TCP_KEEPINTVL, Inherited, RARE),
    (TCP, libc::TCP_KEEPCNT, Inherited, RARE),
    (TCP, libc::TCP_SYNCNT, Inherited, RARE),
    (TCP, libc::TCP_LINGER2, Inherited, RARE),
    (TCP, libc::TCP_DEFER_ACCEPT, NotInherited, RARE),
    (TCP, libc::TCP_QUICKACK, NotInherited, RARE),
    (TCP, libc::TCP_WINDOW_CLAMP, Inherited, RARE),
    (TCP, libc::TCP_USER_TIMEOUT, Inherited, COMMON),
    (TCP, libc::TCP_NOTSENT_LOWAT, Inherited, RARE),
    (TCP, libc::TCP_THIN_LINEAR_TIMEOUTS, Inherited, RARE),
    (TCP, libc::TCP_CONGESTION, Inherited, RARE),
    (TCP, libc::TCP_INQ, Inherited, RARE),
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

#[derive(Debug)]
struct FamilyDefaults {
    values: Vec<Option<Value>>,
    option_memory: Option<[u8; 4]>,
    read_at: Instant,
}

/// The options of new sockets, for each address family.
#[derive(Debug)]
pub(crate) struct Defaults {
    families: [Option<FamilyDefaults>; 2],
    /// Unless the program picks another, congestion control is the host's choice, as it is for unswitched traffic.
    own_congestion: Option<Value>,
    /// A bit for each of [`OPTIONS`] that the container has ever set.
    used: u64,
}

const _: () = assert!(OPTIONS.len() <= 64);

impl Defaults {
    /// `own` is a new socket of the container's namespace.
    pub(crate) fn new(own: &Socket) -> Self {
        Self { families: [None, None], used: 0, own_congestion: Value::of(own, TCP, libc::TCP_CONGESTION) }
    }

    fn of(&mut self, ipv6: bool) -> io::Result<&FamilyDefaults> {
        let slot = &mut self.families[usize::from(ipv6)];
        if let Some(fresh) = slot.take().filter(|known| known.read_at.elapsed() < MAX_AGE) {
            return Ok(slot.insert(fresh));
        }
        let socket = tcp_socket(ipv6)?;
        let values = OPTIONS.iter().map(|&(level, name, ..)| match (level, name) {
            (TCP, libc::TCP_CONGESTION) => self.own_congestion,
            _ => Value::of(&socket, level, name),
        });
        Ok(slot.insert(FamilyDefaults {
            values: values.collect(),
            option_memory: option_memory(&socket),
            read_at: Instant::now(),
        }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Connect,
    /// For a thread that does nothing but connect: rare options that the container has never set are not read.
    HighRateConnect,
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
    pub(crate) fn read(socket: &Socket, ipv6: bool, purpose: Purpose, defaults: &mut Defaults) -> io::Result<Self> {
        let (used, mut found) = (defaults.used, 0);
        let expected = defaults.of(ipv6)?;
        let mut settings =
            Self { changes: Vec::new(), prevents_switch: option_memory(socket) != expected.option_memory };
        for (index, (&(level, name, role, common), default)) in OPTIONS.iter().zip(&expected.values).enumerate() {
            let wanted = match purpose {
                Purpose::Connect => true,
                Purpose::HighRateConnect => common || used & 1 << index != 0,
                Purpose::Accept => role != NotInherited,
            };
            if default.is_none() || !wanted {
                continue;
            }
            if let Some(value) = Value::of(socket, level, name).filter(|value| Some(value) != default.as_ref()) {
                settings.prevents_switch |= role == PreventsSwitch;
                found |= 1 << index;
                settings.changes.push((level, name, value));
            }
        }
        defaults.used |= found;
        // A program that sets one new option may have set rare ones too, so read them all.
        if purpose == Purpose::HighRateConnect && found & !used != 0 {
            return Self::read(socket, ipv6, Purpose::Connect, defaults);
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
        Settings::read(socket, false, Purpose::Connect, &mut Defaults::new(&tcp_socket(false).unwrap())).unwrap()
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
    fn a_high_rate_read_includes_each_option_that_was_ever_seen() {
        let mut defaults = Defaults::new(&tcp_socket(false).unwrap());
        let mut changes = |purpose, options: &[i32]| {
            let socket = tcp_socket(false).unwrap();
            options.iter().for_each(|&name| tcp::set_int(&socket, TCP, name, 1).unwrap());
            Settings::read(&socket, false, purpose, &mut defaults).unwrap().changes.len()
        };
        assert_eq!(changes(Purpose::HighRateConnect, &[libc::TCP_NODELAY, libc::TCP_CORK]), 2);
        assert_eq!(changes(Purpose::HighRateConnect, &[libc::TCP_CORK]), 1);
        assert_eq!(changes(Purpose::HighRateConnect, &[libc::TCP_INQ]), 0);
        assert_eq!(changes(Purpose::Connect, &[libc::TCP_INQ]), 1);
        assert_eq!(changes(Purpose::HighRateConnect, &[libc::TCP_INQ]), 1);
    }

    #[test]
    fn a_bound_interface_prevents_the_switch() {
        let socket = tcp_socket(false).unwrap();
        tcp::bind_to_interface(&socket, 1).unwrap();
        assert!(read(&socket).prevents_switch);
    }
}
