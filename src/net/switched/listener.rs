//! The host listener that a program gets under `accept=direct`, and what keeps it from doing anything but listen.
//!
//! A listener has a named port, which it keeps through a `shutdown`, so the [seal](super::seal) alone would not stop
//! it from connecting. It has these guards:
//!
//! 1. **A source route through the broadcast address.** TCP refuses such a route, so every IPv4 `connect` and fast open
//!    fails before a packet is sent. A listener does not use its own route, and its clients do not inherit it.
//! 2. **IPv4 only.** Clients do inherit an IPv6 routing header, so a listener that took IPv6 could not be guarded. An
//!    `AF_INET6` one is bound for good to a mapped address, and a routing header sends its IPv6 packets to `::1`, which
//!    drops them for that source.
//! 3. **The seal,** which its clients' sockets inherit, and by which the daemon knows them.
//! 4. **Steering.** It shares its port with the port helper's listener, and a BPF program picks between the two. The
//!    lock on its filter keeps the program from attaching another, and `LISTENER_OPTIONS` from leaving the group.
//!
//! The options of 1 to 3 are among the `GUARDED_OPTIONS`.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use bypassd_sys::sockaddr::for_family;
use bypassd_sys::tcp::{self, tcp_socket};
use libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, IPPROTO_IP, sock_filter};
use socket2::Socket;

use super::{Settings, seal};

/// A loose source route with one hop, and a byte of padding.
const THROUGH_BROADCAST: [u8; 8] = [libc::IPOPT_LSRR, 7, 4, 255, 255, 255, 255, libc::IPOPT_END];
/// The start of a segment routing header whose only segment, which follows, is the destination.
const SEGMENT_ROUTING: [u8; 8] = [0, 2, 4, 0, 0, 0, 0, 0];

/// The positions in the group: the port helper's listener joins first.
const HELPERS: u32 = 0;
const PROGRAMS: u32 = 1;

fn forbid_connect(socket: &Socket, ipv6: bool) -> io::Result<()> {
    tcp::set(socket, IPPROTO_IP, libc::IP_OPTIONS, &THROUGH_BROADCAST)?;
    let header = [&SEGMENT_ROUTING[..], &Ipv6Addr::LOCALHOST.octets()].concat();
    if ipv6 { tcp::set(socket, libc::IPPROTO_IPV6, libc::IPV6_RTHDR, &header) } else { Ok(()) }
}

/// Fails unless this kernel refuses a guarded socket's `connect`. `port` is one of ours.
fn trial(port: u16, ipv6: bool) -> io::Result<()> {
    let socket = tcp_socket(ipv6)?;
    forbid_connect(&socket, ipv6)?;
    match tcp::start(&socket, for_family((Ipv4Addr::LOCALHOST, port).into(), ipv6)) {
        Err(error) if error.raw_os_error() == Some(libc::ENETUNREACH) => Ok(()),
        _ => Err(io::Error::other("a guarded listener could connect")),
    }
}

/// A guarded socket that is bound to the IPv4 `address`, which may be mapped, and that has the program's options. It
/// does not listen yet.
pub(crate) fn open(address: SocketAddr, settings: &Settings, seal_port: u16) -> io::Result<Socket> {
    let ipv6 = address.is_ipv6();
    if !address.ip().to_canonical().is_ipv4() {
        return Err(io::ErrorKind::Unsupported.into());
    }
    trial(address.port(), ipv6)?;
    let socket = tcp_socket(ipv6)?;
    settings.apply(&socket).then_some(()).ok_or(io::ErrorKind::InvalidInput)?;
    if ipv6 {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true).and_then(|()| socket.set_reuse_port(true))?;
    socket.bind(&address.into())?;
    forbid_connect(&socket, ipv6).and_then(|()| seal::seal(&socket, seal_port))?;
    tcp::set_int(&socket, libc::SOL_SOCKET, libc::SO_LOCK_FILTER, 1).map(|()| socket)
}

/// Picks a listener for each client. It knows the daemon's own relayed connections by a secret in their IP header,
/// which no other user of the host can read.
pub(crate) struct Steering([u8; 8]);

impl Steering {
    pub(crate) fn new() -> io::Result<Self> {
        let secret = ring::rand::generate(&ring::rand::SystemRandom::new());
        secret.map(|secret| Self(secret.expose())).map_err(|_| io::Error::other("the kernel has no random numbers"))
    }

    /// Has the socket's connection steered to the program, whatever its source. The secret is in a router alert option
    /// of no known value, which the kernel ignores and does not echo.
    pub(crate) fn mark(&self, socket: &Socket) -> io::Result<()> {
        tcp::set(socket, IPPROTO_IP, libc::IP_OPTIONS, &[&[libc::IPOPT_RA, 12, 255, 255][..], &self.0].concat())
    }

    /// Applies to all that share a port with `helpers`. Clients with a loopback address go to that listener, since
    /// servers trust such an address. So do all others unless `is_open`.
    pub(crate) fn apply(&self, helpers: &Socket, is_open: bool) -> io::Result<()> {
        let step = |code: u32, k: u32, jt, jf| sock_filter { code: code as u16, jt, jf, k };
        let load = |size, offset: i32| step(BPF_LD | size | BPF_ABS, offset as u32, 0, 0);
        let header = |size, offset: i32| load(size, libc::SKF_NET_OFF + offset);
        // Skips so many steps if the loaded value is equal, and so many if it is not.
        let compare = |value, equal, other| step(BPF_JMP | BPF_JEQ | BPF_K, value, equal, other);
        let pick = |position| step(BPF_RET | BPF_K, position, 0, 0);
        let secret = u64::from_be_bytes(self.0);
        let program = [
            load(BPF_W, libc::SKF_AD_OFF + libc::SKF_AD_HATYPE),
            compare(libc::ARPHRD_LOOPBACK.into(), 0, 7),
            // IPv4, with 12 bytes of options.
            header(BPF_B, 0),
            compare(0x48, 0, 5),
            header(BPF_W, 24),
            compare((secret >> 32) as u32, 0, 3),
            header(BPF_W, 28),
            compare(secret as u32, 0, 1),
            pick(PROGRAMS),
            // The first byte of the source address.
            header(BPF_B, 12),
            compare(127, 0, 1),
            pick(HELPERS),
            pick(if is_open { PROGRAMS } else { HELPERS }),
        ];
        tcp::set_port_selector(helpers, &program)
    }
}
