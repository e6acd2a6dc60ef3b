//! Carrying a socket's options over to another socket.
//!
//! `setsockopt` is not trapped, so each option is read back and compared with what a new host socket has.

use std::io;
use std::time::{Duration, Instant};

use Role::{Bars, BeforeConnect, Carry};
use bypassd_sys::tcp::{self, tcp_socket};
use libc::{IPPROTO_IP as IP, IPPROTO_IPV6 as IPV6, IPPROTO_TCP as TCP, SOL_SOCKET as SOCKET};
use socket2::Socket;

const SO_MEMINFO: i32 = 55;
const SO_ZEROCOPY: i32 = 60;
const SO_MAX_PACING_RATE: i32 = 47;
const TCP_INQ: i32 = 36;
/// The host's defaults follow its sysctls.
const FRESH_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    /// Carried over, and passed on from a listener to its connections.
    Carry,
    /// Carried over, but not passed on by a listener.
    BeforeConnect,
    /// Its effect lies in the container's namespace, so the socket stays there.
    Bars,
}

/// In the order in which they are set: `IP_TOS` overwrites the priority.
const OPTIONS: &[(i32, i32, Role)] = &[
    (SOCKET, libc::SO_BINDTOIFINDEX, Bars),
    (SOCKET, libc::SO_MARK, Bars),
    (SOCKET, libc::SO_DONTROUTE, Bars),
    (IP, libc::IP_TRANSPARENT, Bars),
    (IP, libc::IP_OPTIONS, Bars),
    (TCP, libc::TCP_FASTOPEN_CONNECT, Bars),
    (TCP, libc::TCP_REPAIR, Bars),
    (IP, libc::IP_TOS, Carry),
    (IP, libc::IP_TTL, Carry),
    (IP, libc::IP_MTU_DISCOVER, Carry),
    (IP, libc::IP_RECVERR, Carry),
    (IP, libc::IP_MINTTL, Carry),
    (IP, libc::IP_FREEBIND, Carry),
    (IP, libc::IP_BIND_ADDRESS_NO_PORT, Carry),
    (IPV6, libc::IPV6_V6ONLY, BeforeConnect),
    (IPV6, libc::IPV6_TCLASS, Carry),
    (IPV6, libc::IPV6_UNICAST_HOPS, Carry),
    (IPV6, libc::IPV6_MTU_DISCOVER, Carry),
    (IPV6, libc::IPV6_RECVERR, Carry),
    (IPV6, libc::IPV6_MINHOPCOUNT, Carry),
    (SOCKET, libc::SO_REUSEADDR, Carry),
    (SOCKET, libc::SO_REUSEPORT, Carry),
    (SOCKET, libc::SO_KEEPALIVE, Carry),
    (SOCKET, libc::SO_BROADCAST, Carry),
    (SOCKET, libc::SO_LINGER, Carry),
    (SOCKET, libc::SO_OOBINLINE, Carry),
    (SOCKET, libc::SO_RCVLOWAT, Carry),
    (SOCKET, libc::SO_RCVTIMEO, Carry),
    (SOCKET, libc::SO_SNDTIMEO, Carry),
    (SOCKET, libc::SO_PRIORITY, BeforeConnect),
    (SOCKET, libc::SO_TIMESTAMP, Carry),
    (SOCKET, libc::SO_TIMESTAMPNS, Carry),
    (SOCKET, libc::SO_TIMESTAMPING, Carry),
    (SOCKET, libc::SO_PEEK_OFF, Carry),
    (SOCKET, libc::SO_BUSY_POLL, Carry),
    (SOCKET, SO_ZEROCOPY, Carry),
    (SOCKET, SO_MAX_PACING_RATE, Carry),
    (TCP, libc::TCP_NODELAY, Carry),
    (TCP, libc::TCP_CORK, Carry),
    (TCP, libc::TCP_MAXSEG, Carry),
    (TCP, libc::TCP_KEEPIDLE, Carry),
    (TCP, libc::TCP_KEEPINTVL, Carry),
    (TCP, libc::TCP_KEEPCNT, Carry),
    (TCP, libc::TCP_SYNCNT, Carry),
    (TCP, libc::TCP_LINGER2, Carry),
    (TCP, libc::TCP_DEFER_ACCEPT, BeforeConnect),
    (TCP, libc::TCP_QUICKACK, BeforeConnect),
    (TCP, libc::TCP_WINDOW_CLAMP, Carry),
    (TCP, libc::TCP_USER_TIMEOUT, Carry),
    (TCP, libc::TCP_NOTSENT_LOWAT, Carry),
    (TCP, libc::TCP_THIN_LINEAR_TIMEOUTS, Carry),
    (TCP, libc::TCP_CONGESTION, Carry),
    (TCP, TCP_INQ, Carry),
];

/// What even a hurried read takes in: what routes and firewalls go by, and what programs commonly set.
const ALWAYS: &[(i32, i32)] = &[
    (SOCKET, libc::SO_BINDTOIFINDEX),
    (SOCKET, libc::SO_MARK),
    (SOCKET, libc::SO_REUSEADDR),
    (SOCKET, libc::SO_KEEPALIVE),
    (SOCKET, libc::SO_LINGER),
    (SOCKET, libc::SO_RCVTIMEO),
    (SOCKET, libc::SO_SNDTIMEO),
    (IP, libc::IP_TOS),
    (IPV6, libc::IPV6_V6ONLY),
    (IPV6, libc::IPV6_TCLASS),
    (TCP, libc::TCP_FASTOPEN_CONNECT),
    (TCP, libc::TCP_NODELAY),
    (TCP, libc::TCP_KEEPIDLE),
    (TCP, libc::TCP_USER_TIMEOUT),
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

/// Memory that options hold. It gives away what cannot be read back: signature keys, and filters.
fn option_memory(socket: &Socket) -> Option<[u8; 4]> {
    tcp::get_bytes::<28>(socket, SOCKET, SO_MEMINFO).ok()?.last_chunk().copied()
}

#[derive(Debug)]
struct Pristine {
    values: Vec<Option<Value>>,
    option_memory: Option<[u8; 4]>,
    read_at: Instant,
}

/// The options of new sockets, for each address family.
#[derive(Debug)]
pub struct Defaults {
    families: [Option<Pristine>; 2],
    /// Unless the program picks another, congestion control is the host's choice, as it is for unswitched traffic.
    own_congestion: Option<Value>,
    /// A bit for each of [`OPTIONS`] that the container has ever set.
    used: u64,
}

const _: () = assert!(OPTIONS.len() <= 64);

impl Defaults {
    /// `own` is a new socket of the container's namespace.
    pub fn new(own: &Socket) -> Self {
        Self { families: [None, None], used: 0, own_congestion: Value::of(own, TCP, libc::TCP_CONGESTION) }
    }

    fn of(&mut self, ipv6: bool) -> io::Result<&Pristine> {
        let slot = &mut self.families[usize::from(ipv6)];
        if let Some(fresh) = slot.take().filter(|known| known.read_at.elapsed() < FRESH_FOR) {
            return Ok(slot.insert(fresh));
        }
        let socket = tcp_socket(ipv6)?;
        let values = OPTIONS.iter().map(|&(level, name, _)| match (level, name) {
            (TCP, libc::TCP_CONGESTION) => self.own_congestion,
            _ => Value::of(&socket, level, name),
        });
        Ok(slot.insert(Pristine {
            values: values.collect(),
            option_memory: option_memory(&socket),
            read_at: Instant::now(),
        }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Connect,
    /// For a thread that does nothing but connect: rare options that the container has never set are not read.
    HighRateConnect,
    Accept,
}

/// How one socket differs from a new one.
#[derive(Debug, Default)]
pub struct Settings {
    changes: Vec<(i32, i32, Value)>,
    /// It has an option that a host socket cannot honour.
    pub barred: bool,
}

impl Settings {
    pub fn read(socket: &Socket, ipv6: bool, purpose: Purpose, defaults: &mut Defaults) -> io::Result<Self> {
        let (used, mut found) = (defaults.used, 0);
        let pristine = defaults.of(ipv6)?;
        let mut settings = Self { changes: Vec::new(), barred: option_memory(socket) != pristine.option_memory };
        for (index, (&(level, name, role), default)) in OPTIONS.iter().zip(&pristine.values).enumerate() {
            let wanted = match purpose {
                Purpose::Connect => true,
                Purpose::HighRateConnect => used & 1 << index != 0 || ALWAYS.contains(&(level, name)),
                Purpose::Accept => role != BeforeConnect,
            };
            if default.is_none() || !wanted {
                continue;
            }
            if let Some(value) = Value::of(socket, level, name).filter(|value| Some(value) != default.as_ref()) {
                settings.barred |= role == Bars;
                found |= 1 << index;
                settings.changes.push((level, name, value));
            }
        }
        defaults.used |= found;
        // One new option is a sign of others.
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

    pub fn has(&self, level: i32, name: i32) -> bool {
        self.changes.iter().any(|change| (change.0, change.1) == (level, name))
    }

    /// Sets all that it can, apart from the interface, and gives whether that was all.
    pub fn apply(&self, socket: &Socket) -> bool {
        let wanted = self.changes.iter().filter(|change| (change.0, change.1) != (SOCKET, libc::SO_BINDTOIFINDEX));
        wanted
            .filter(|(level, name, value)| tcp::set(socket, *level, *name, &value.bytes[..value.length]).is_err())
            .count()
            == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(socket: &Socket) -> Settings {
        Settings::read(socket, false, Purpose::Connect, &mut Defaults::new(&tcp_socket(false).unwrap())).unwrap()
    }

    #[test]
    fn only_what_the_program_set_is_carried() {
        let (old, new) = (tcp_socket(false).unwrap(), tcp_socket(false).unwrap());
        assert_eq!(read(&old).changes, []);
        old.set_tcp_nodelay(true).unwrap();
        old.set_linger(Some(Duration::from_secs(3))).unwrap();
        old.set_recv_buffer_size(50_000).unwrap();
        let settings = read(&old);
        assert!(settings.apply(&new) && !settings.barred);
        assert_eq!((settings.changes.len(), new.recv_buffer_size().unwrap()), (3, 100_000));
        assert_eq!(read(&new).changes, settings.changes);
    }

    #[test]
    fn a_hurried_read_takes_in_each_option_that_was_ever_seen() {
        let mut defaults = Defaults::new(&tcp_socket(false).unwrap());
        let mut changes = |purpose, options: &[i32]| {
            let socket = tcp_socket(false).unwrap();
            options.iter().for_each(|&name| tcp::set_int(&socket, TCP, name, 1).unwrap());
            Settings::read(&socket, false, purpose, &mut defaults).unwrap().changes.len()
        };
        assert_eq!(changes(Purpose::HighRateConnect, &[libc::TCP_NODELAY, libc::TCP_CORK]), 2);
        assert_eq!(changes(Purpose::HighRateConnect, &[libc::TCP_CORK]), 1);
        assert_eq!(changes(Purpose::HighRateConnect, &[TCP_INQ]), 0);
        assert_eq!(changes(Purpose::Connect, &[TCP_INQ]), 1);
        assert_eq!(changes(Purpose::HighRateConnect, &[TCP_INQ]), 1);
    }

    #[test]
    fn an_interface_bars_the_switch() {
        let socket = tcp_socket(false).unwrap();
        tcp::bind_to_interface(&socket, 1).unwrap();
        assert!(read(&socket).barred);
    }
}
