//! Calls on TCP sockets that `socket2` lacks, and raw socket options, for copying them from one socket to another.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use bypassd_core::bytes::field;
use bypassd_core::ports::Transport;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::AttachReusePortCbpf;
use socket2::{SockRef, Socket};

use crate::check;

pub const SO_BUF_LOCK: i32 = 72;

pub const ESTABLISHED: u8 = 1;
pub const SYN_SENT: u8 = 2;
pub const SYN_RECV: u8 = 3;
pub const CLOSE: u8 = 7;
const CLOSE_WAIT: u8 = 8;
const LAST_ACK: u8 = 9;
pub const LISTEN: u8 = 10;
const CLOSING: u8 = 11;

/// `getsockopt`. Returns the number of bytes that the kernel filled.
pub fn get(socket: impl AsFd, level: i32, name: i32, into: &mut [u8]) -> io::Result<usize> {
    let mut length = into.len() as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `length` bytes for the options that we read. `SO_GET_FILTER` is not one.
    check(unsafe { libc::getsockopt(fd, level, name, into.as_mut_ptr().cast(), &mut length) })?;
    Ok(length as usize)
}

pub fn set(socket: impl AsFd, level: i32, name: i32, value: &[u8]) -> io::Result<()> {
    let (fd, length) = (socket.as_fd().as_raw_fd(), value.len() as libc::socklen_t);
    // SAFETY: the kernel reads at most `length` bytes.
    check(unsafe { libc::setsockopt(fd, level, name, value.as_ptr().cast(), length) }).map(drop)
}

pub fn get_bytes<const N: usize>(socket: impl AsFd, level: i32, name: i32) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    get(socket, level, name, &mut bytes).map(|_| bytes)
}

pub fn get_int(socket: impl AsFd, level: i32, name: i32) -> io::Result<i32> {
    get_bytes(socket, level, name).map(i32::from_ne_bytes)
}

pub fn set_int(socket: impl AsFd, level: i32, name: i32, value: i32) -> io::Result<()> {
    set(socket, level, name, &value.to_ne_bytes())
}

/// The peer's address. Unlike `getpeername`, this also answers while the handshake is under way, and after a reset.
pub fn peer(socket: impl AsFd, ipv6: bool) -> Option<SocketAddr> {
    let bytes = &mut [0; 28][..if ipv6 { 28 } else { 16 }];
    get(socket, libc::SOL_SOCKET, libc::SO_PEERNAME, bytes).ok().and_then(|_| super::sockaddr::parse(bytes))
}

/// The socket's cookie, a number that no other socket gets until the next boot.
pub fn cookie(socket: impl AsFd) -> io::Result<u64> {
    get_bytes(socket, libc::SOL_SOCKET, libc::SO_COOKIE).map(u64::from_ne_bytes)
}

/// The cookie of the socket's network namespace, a number that no other namespace gets until the next boot.
pub fn namespace(socket: impl AsFd) -> io::Result<u64> {
    get_bytes(socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE).map(u64::from_ne_bytes)
}

/// The interface that the socket is bound to, or 0.
pub fn interface(socket: impl AsFd) -> io::Result<u32> {
    get_int(socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX).map(|index| index as u32)
}

/// Only a process with `CAP_NET_RAW` over the socket's namespace can undo or change this.
pub fn bind_to_interface(socket: impl AsFd, index: u32) -> io::Result<()> {
    set_int(socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, index as i32)
}

/// The interface on which an accepted socket's handshake came in. An IPv4 socket needs `IP_PKTINFO` to tell.
pub fn arrival_interface(socket: impl AsFd, ipv6: bool) -> Option<u32> {
    const HEADER: usize = size_of::<libc::cmsghdr>();
    let index = match ipv6 {
        true => get_bytes(socket, libc::IPPROTO_IPV6, libc::IPV6_MULTICAST_IF).ok()?,
        false => field(&get_bytes::<32>(socket, libc::IPPROTO_IP, libc::IP_PKTOPTIONS).ok()?, HEADER),
    };
    Some(u32::from_ne_bytes(index)).filter(|&index| index != 0)
}

/// `bind`, with an address of any family as a program has written it.
pub fn bind_raw(socket: impl AsFd, address: &[u8]) -> io::Result<()> {
    // SAFETY: the kernel reads `address.len()` bytes.
    check(unsafe { libc::bind(socket.as_fd().as_raw_fd(), address.as_ptr().cast(), address.len() as _) }).map(drop)
}

/// Sets the classic BPF program that picks a socket, by its position, among those that share this one's port.
pub fn set_port_selector(socket: impl AsFd, program: &[libc::sock_filter]) -> io::Result<()> {
    // The kernel only reads through this pointer.
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    Ok(setsockopt(&socket, AttachReusePortCbpf, &program)?)
}

/// Makes segments fit packets of `mtu` bytes, in both directions. It holds from the next handshake on.
pub fn limit_segments(socket: impl AsFd, mtu: u16, ipv6: bool) -> io::Result<()> {
    // The bounds of `TCP_MAXSEG`.
    const SIZES: std::ops::RangeInclusive<i32> = 88..=32767;
    let size = (i32::from(mtu) - if ipv6 { 60 } else { 40 }).max(*SIZES.start());
    if SIZES.contains(&size) { set_int(socket, libc::IPPROTO_TCP, libc::TCP_MAXSEG, size) } else { Ok(()) }
}

/// Starts to connect a non-blocking socket.
pub fn start(socket: &Socket, to: SocketAddr) -> io::Result<()> {
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
        other => other,
    }
}

/// Whether `event` comes within `limit`, and with no error.
pub fn await_event(socket: impl AsFd, event: i16, limit: Duration) -> bool {
    let event = PollFlags::from_bits_retain(event);
    let mut polled = [PollFd::new(socket.as_fd(), event)];
    ppoll(&mut polled, Some(limit.into()), None).is_ok() && polled[0].revents() == Some(event)
}

pub fn await_handshake(socket: impl AsFd, limit: Duration) -> bool {
    await_event(socket, libc::POLLOUT, limit)
}

/// Makes the socket's last `close` send a reset, and leave no `TIME_WAIT` behind.
pub fn reset_on_close(socket: impl AsFd) -> io::Result<()> {
    SockRef::from(&socket).set_linger(Some(Duration::ZERO))
}

pub fn reset(socket: Socket) {
    let _ = reset_on_close(socket);
}

/// `connect(AF_UNSPEC)`: resets the connection, and leaves the socket ready for another.
pub fn disconnect(socket: impl AsFd) -> io::Result<()> {
    let nowhere = [0u16; 8];
    // SAFETY: the kernel reads 16 bytes.
    check(unsafe { libc::connect(socket.as_fd().as_raw_fd(), nowhere.as_ptr().cast(), 16) }).map(drop)
}

/// The parts of `struct tcp_info` that we use.
#[derive(Clone, Copy, Debug)]
pub struct Info {
    pub state: u8,
    /// For a listener, the connections that wait to be accepted.
    pub queued: u32,
    pub round_trip_micros: u32,
    pub bytes_acked: u64,
    pub bytes_received: u64,
    /// Without retransmissions.
    bytes_sent: u64,
    segments: (u32, u32),
    had_round_trip: bool,
}

impl Info {
    pub fn of(socket: impl AsFd) -> io::Result<Self> {
        get_bytes::<216>(socket, libc::IPPROTO_TCP, libc::TCP_INFO).map(|bytes| Self::parse(&bytes))
    }

    pub(crate) fn parse(bytes: &[u8]) -> Self {
        let word = |at: usize| u32::from_ne_bytes(field(bytes, at));
        let long = |at: usize| u64::from_ne_bytes(field(bytes, at));
        Self {
            state: field::<1>(bytes, 0)[0],
            queued: word(24),
            round_trip_micros: word(68),
            bytes_acked: long(120),
            bytes_received: long(128),
            bytes_sent: long(200).saturating_sub(long(208)),
            segments: (word(136), word(140)),
            had_round_trip: word(148) != u32::MAX,
        }
    }

    /// The bytes of data that were sent and received. The kernel counts the peer's FIN as a byte, and a closed socket
    /// does not tell whether one came, so there the second number can be one short.
    ///
    /// `None` if the program has reset the connection, which clears the counts.
    pub fn payload(&self) -> Option<[u64; 2]> {
        let fin = matches!(self.state, CLOSE | CLOSE_WAIT | LAST_ACK | CLOSING);
        let counts = [self.bytes_sent.min(self.bytes_acked), self.bytes_received.saturating_sub(fin.into())];
        (!(self.is_unconnected() && self.had_round_trip)).then_some(counts)
    }

    /// Whether `connect` would start a connection. A closed socket that has carried segments gives an error
    /// instead, and every way back from there to the unconnected state clears the counts.
    pub fn is_unconnected(&self) -> bool {
        self.state == CLOSE && self.segments == (0, 0)
    }
}

/// A non-blocking TCP socket in the calling thread's namespace.
pub fn tcp_socket(ipv6: bool) -> io::Result<Socket> {
    crate::spares::new_socket(Transport::Tcp, ipv6)
}

pub fn is_tcp(socket: &Socket) -> bool {
    get_int(socket, libc::SOL_SOCKET, libc::SO_PROTOCOL).is_ok_and(|protocol| protocol == libc::IPPROTO_TCP)
}

pub fn local_address(socket: &Socket) -> io::Result<SocketAddr> {
    socket.local_addr()?.as_socket().ok_or_else(|| io::Error::from_raw_os_error(libc::EAFNOSUPPORT))
}

/// Where the client of an accepted socket had connected to, before NAT.
pub fn original_destination(socket: &Socket) -> io::Result<SocketAddr> {
    let is_ipv4 = local_address(socket)?.ip().to_canonical().is_ipv4();
    let found = if is_ipv4 { socket.original_dst_v4() } else { socket.original_dst_v6() }?;
    found.as_socket().map(crate::sockaddr::canonical).ok_or(io::ErrorKind::InvalidData.into())
}

/// Whether the kernel does TLS on it.
pub fn has_kernel_tls(socket: impl AsFd) -> bool {
    let mut name = [0; 16];
    get(socket, libc::IPPROTO_TCP, libc::TCP_ULP, &mut name).is_ok() && name.starts_with(b"tls\0")
}

/// Lets the socket have an address that is not its namespace's.
pub fn make_transparent(socket: &Socket, ipv6: bool) -> io::Result<()> {
    match ipv6 {
        true => set_int(socket, libc::IPPROTO_IPV6, libc::IPV6_TRANSPARENT, 1),
        false => set_int(socket, libc::IPPROTO_IP, libc::IP_TRANSPARENT, 1),
    }
}

/// Connects from this address of the host's. A port from `bind` would outlast a disconnect, and so void a seal.
pub fn bind_without_port(socket: &Socket, address: SocketAddr) -> io::Result<()> {
    set_int(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1).and_then(|()| socket.bind(&address.into()))
}

/// The bytes that were written and are not sent yet.
pub fn unsent_bytes(socket: impl AsFd) -> io::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    check(unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut count) })?;
    Ok(count as usize)
}
