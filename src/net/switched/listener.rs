//! The host listener that a program gets under `accept=direct`, and what keeps it from doing anything but listen.
//!
//! A listener has a named port, which it keeps through a `shutdown`, so the [seal](super::seal) alone would not stop
//! it from connecting. It has these guards:
//!
//! 1. **No `connect`.** Linux 7.3 lets no socket connect that has listened. Older kernels do, so there it gets a source
//!    route through the broadcast address. TCP refuses such a route, so every IPv4 `connect` and fast open fails before
//!    a packet is sent. A listener does not use its own route, and its clients do not inherit it.
//! 2. **IPv4 only.** Clients do inherit an IPv6 routing header, so a listener that took IPv6 could not be guarded that
//!    way. An `AF_INET6` one is bound for good to a mapped address, and a routing header sends its IPv6 packets to
//!    `::1`, which drops them for that source.
//! 3. **The seal,** which its clients' sockets inherit, and by which the daemon knows them.
//! 4. **Steering.** It shares its port with the port helper's listener, and a BPF program picks between the two. The
//!    lock on its filter keeps the program from attaching another, and `LISTENER_OPTIONS` from leaving the group.
//!
//! The options of 1 to 3 are among the `GUARDED_OPTIONS`.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};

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

fn add_source_routes(socket: &Socket, ipv6: bool) -> io::Result<()> {
    tcp::set(socket, IPPROTO_IP, libc::IP_OPTIONS, &THROUGH_BROADCAST)?;
    let header = [&SEGMENT_ROUTING[..], &Ipv6Addr::LOCALHOST.octets()].concat();
    if ipv6 { tcp::set(socket, libc::IPPROTO_IPV6, libc::IPV6_RTHDR, &header) } else { Ok(()) }
}

/// The errors of a `connect` and a fast open on a socket that has listened, if they are the same.
fn try_to_connect(ipv6: bool, source_routes: bool) -> io::Result<Option<i32>> {
    let socket = tcp_socket(ipv6)?;
    if ipv6 {
        socket.set_only_v6(false)?;
    }
    socket.bind(&for_family((Ipv4Addr::LOCALHOST, 0).into(), ipv6).into())?;
    if source_routes {
        add_source_routes(&socket, ipv6)?;
    }
    let own = socket.listen(1).and_then(|()| socket.local_addr())?;
    socket.shutdown(Shutdown::Both)?;
    let connected = socket.connect(&own).err().and_then(|error| error.raw_os_error());
    let sent = socket.send_to_with_flags(b"?", &own, libc::MSG_FASTOPEN | libc::MSG_NOSIGNAL).err();
    // The host may have fast open switched off.
    Ok(connected.filter(|&code| matches!(sent.and_then(|error| error.raw_os_error()), Some(other) if other == code || other == libc::EOPNOTSUPP)))
}

/// Tries out whether a listener needs the source routes. Fails if nothing keeps it from connecting on this kernel.
fn needs_source_routes(ipv6: bool) -> io::Result<bool> {
    if try_to_connect(ipv6, false)? == Some(libc::EINVAL) {
        return Ok(false);
    }
    (try_to_connect(ipv6, true)? == Some(libc::ENETUNREACH)).then_some(true).ok_or(io::ErrorKind::Unsupported.into())
}

/// Some kernels that let a former listener connect keep source routes for the privileged.
pub(crate) fn can_be_guarded() -> bool {
    needs_source_routes(false).is_ok()
}

/// A guarded socket that is bound to the IPv4 `address`, which may be mapped, and that has the program's options. It
/// does not listen yet.
pub(crate) fn open(address: SocketAddr, settings: &Settings, seal_port: u16) -> io::Result<Socket> {
    let ipv6 = address.is_ipv6();
    if !address.ip().to_canonical().is_ipv4() {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let socket = tcp_socket(ipv6)?;
    settings.apply(&socket).then_some(()).ok_or(io::ErrorKind::InvalidInput)?;
    if ipv6 {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true).and_then(|()| socket.set_reuse_port(true))?;
    socket.bind(&address.into())?;
    if needs_source_routes(ipv6)? {
        add_source_routes(&socket, ipv6)?;
    }
    seal::seal(&socket, seal_port)?;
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
