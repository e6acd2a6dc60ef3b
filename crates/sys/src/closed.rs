//! The kernel's announcements of closed TCP sockets, as `ss --events` prints them.
//!
//! While anybody listens in any namespace, the kernel makes one for every TCP socket of the machine.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bypassd_core::bytes::field;
use bypassd_core::netlink::Attributes;
use socket2::SockRef;

use crate::netlink::Netlink;
use crate::tcp::{self, Info};

/// `SKNLGRP_INET_TCP_DESTROY` and `SKNLGRP_INET6_TCP_DESTROY`.
const GROUPS: [i32; 2] = [1, 3];
const INET_DIAG_INFO: u16 = 2;
/// The size of `struct inet_diag_msg`.
const HEADER: usize = 72;
/// The kernel lowers this to `net.core.rmem_max`.
const QUEUE_BYTES: usize = 16 << 20;

/// No address in it is IPv4-mapped.
#[derive(Clone, Copy, Debug)]
pub struct Closed {
    pub cookie: u64,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// As from [`Info::payload`].
    pub payload: Option<[u64; 2]>,
}

impl Closed {
    fn parse(body: &[u8]) -> Self {
        let address = |port: usize, at: usize| {
            let is_ipv4 = field(body, 0) == [libc::AF_INET as u8];
            let ip: IpAddr = if is_ipv4 { field::<4>(body, at).into() } else { field::<16>(body, at).into() };
            SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(field(body, port)))
        };
        let [low, high] = [44, 48].map(|at| u64::from(u32::from_ne_bytes(field(body, at))));
        let payload = Attributes::after(body, HEADER).get(INET_DIAG_INFO).and_then(|info| Info::parse(info).payload());
        Self { cookie: high << 32 | low, local: address(4, 8), peer: address(6, 24), payload }
    }
}

/// Hears of the sockets of the namespace in which it was opened.
#[derive(Debug)]
pub struct Announcements(Netlink);

impl Announcements {
    /// It does not listen yet.
    pub fn open() -> io::Result<Self> {
        let netlink = Netlink::subscribe(libc::NETLINK_SOCK_DIAG, &[])?;
        SockRef::from(&netlink).set_recv_buffer_size(QUEUE_BYTES).map(|()| Self(netlink))
    }

    pub fn listen(&self, listens: bool) -> io::Result<()> {
        let option = if listens { libc::NETLINK_ADD_MEMBERSHIP } else { libc::NETLINK_DROP_MEMBERSHIP };
        GROUPS.into_iter().try_for_each(|group| tcp::set_int(self, libc::SOL_NETLINK, option, group))
    }

    /// Reads all that are queued. Gives whether any were lost.
    pub fn drain(&self, mut each: impl FnMut(Closed)) -> bool {
        self.0.drain(|_, body| {
            each(Closed::parse(body));
            false
        })
    }
}

impl From<OwnedFd> for Announcements {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

impl AsFd for Announcements {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
