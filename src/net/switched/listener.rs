//! The host listener that a program gets under `accept=direct`, and what keeps it from doing anything but listen.
//!
//! A listener has a named port, which it keeps through a `shutdown`, so the [seal](super::seal) alone would not stop
//! it from connecting. It has these guards:
//!
//! 1. **The kernel's.** Linux 7.3 lets no socket connect that has listened. We know of no way for a user without
//!    privilege to get the same from an older kernel, so there the program keeps its own listener.
//! 2. **The seal,** which its clients' sockets inherit, and by which the daemon knows them.
//! 3. **Steering.** It shares its port with the port helper's listener, and a BPF program picks between the two. The
//!    lock on its filter keeps the program from attaching another, and `LISTENER_OPTIONS` from leaving the group.

use std::io;
use std::net::{Ipv4Addr, Shutdown, SocketAddr};

use bypassd_sys::tcp::{self, tcp_socket};
use libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, IPPROTO_IP, sock_filter};
use socket2::{SockAddr, Socket};

use super::{Settings, seal};

/// The positions in the group: the port helper's listener joins first.
const HELPERS: u32 = 0;
const PROGRAMS: u32 = 1;

/// Tries out whether this kernel refuses both `connect` and fast open on a socket that has listened.
pub(crate) fn can_be_guarded() -> bool {
    let is_refused = |attempt: fn(&Socket, &SockAddr) -> io::Result<()>| {
        let socket = tcp_socket(false)?;
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
        let own = socket.listen(1).and_then(|()| socket.local_addr())?;
        socket.shutdown(Shutdown::Both)?;
        // The second error is for a host that has fast open switched off.
        let errors = [Some(libc::EINVAL), Some(libc::EOPNOTSUPP)];
        io::Result::Ok(attempt(&socket, &own).is_err_and(|error| errors.contains(&error.raw_os_error())))
    };
    let fast_open = |socket: &Socket, to: &SockAddr| {
        socket.send_to_with_flags(b"?", to, libc::MSG_FASTOPEN | libc::MSG_NOSIGNAL).map(drop)
    };
    matches!((is_refused(Socket::connect), is_refused(fast_open)), (Ok(true), Ok(true)))
}

/// A guarded socket that is bound to `address`, and that has the program's options. It does not listen yet.
pub(crate) fn open(address: SocketAddr, settings: &Settings, seal_port: u16) -> io::Result<Socket> {
    let ipv6 = address.is_ipv6();
    let socket = tcp_socket(ipv6)?;
    settings.apply(&socket).then_some(()).ok_or(io::ErrorKind::InvalidInput)?;
    if ipv6 {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true).and_then(|()| socket.set_reuse_port(true))?;
    socket.bind(&address.into())?;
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

    /// Applies to all that share a port with `helpers`. The host's own clients go to that listener if they use a
    /// loopback address or IPv6, since servers trust a loopback address. So do all others unless `is_open`.
    pub(crate) fn apply(&self, helpers: &Socket, is_open: bool) -> io::Result<()> {
        let step = |code: u32, k: u32, jt, jf| sock_filter { code: code as u16, jt, jf, k };
        let load = |size, offset: i32| step(BPF_LD | size | BPF_ABS, offset as u32, 0, 0);
        let header = |size, offset: i32| load(size, libc::SKF_NET_OFF + offset);
        // Skips so many steps if the loaded value is equal, and so many if it is not.
        let compare = |value, equal, other| step(BPF_JMP | BPF_JEQ | BPF_K, value, equal, other);
        let pick = |position| step(BPF_RET | BPF_K, position, 0, 0);
        let secret = u64::from_be_bytes(self.0);
        let outside = pick(if is_open { PROGRAMS } else { HELPERS });
        let program = [
            load(BPF_W, libc::SKF_AD_OFF + libc::SKF_AD_HATYPE),
            compare(libc::ARPHRD_LOOPBACK.into(), 1, 0),
            outside,
            // IPv4, with 12 bytes of options.
            header(BPF_B, 0),
            compare(0x48, 0, 5),
            header(BPF_W, 24),
            compare((secret >> 32) as u32, 0, 3),
            header(BPF_W, 28),
            compare(secret as u32, 0, 1),
            pick(PROGRAMS),
            load(BPF_W, libc::SKF_AD_OFF + libc::SKF_AD_PROTOCOL),
            compare(libc::ETH_P_IP as u32, 0, 2),
            // The first byte of the source address.
            header(BPF_B, 12),
            compare(127, 0, 1),
            pick(HELPERS),
            outside,
        ];
        tcp::set_port_selector(helpers, &program)
    }
}
