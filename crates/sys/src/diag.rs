//! Finding one TCP socket of a namespace by its addresses.

use std::io;
use std::net::{IpAddr, SocketAddr};

use bypassd_core::bytes::field;

use crate::netlink::Netlink;
use crate::tcp;

pub(super) const SOCK_DIAG_BY_FAMILY: u16 = 20;

#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub state: u8,
    /// Whether a process holds it. A connection that waits to be accepted, or that was closed, has no file.
    pub open: bool,
}

#[derive(Debug)]
pub struct Diag(Netlink);

pub(super) fn wide(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => std::array::from_fn(|index| address.octets().get(index).copied().unwrap_or(0)),
        IpAddr::V6(address) => address.octets(),
    }
}

impl Diag {
    pub fn open() -> io::Result<Self> {
        Netlink::open(libc::NETLINK_SOCK_DIAG).map(Self)
    }

    /// `interface` is the one that the socket may be bound to. IPv4 addresses must not be mapped.
    pub fn find(&mut self, local: SocketAddr, peer: SocketAddr, interface: u32) -> io::Result<Option<Found>> {
        let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        let (every_state, any_cookie) = ([0xff; 4], [0xff; 8]);
        let request = [
            &[family as u8, libc::IPPROTO_TCP as u8, 0, 0][..],
            &every_state,
            &local.port().to_be_bytes(),
            &peer.port().to_be_bytes(),
            &wide(local.ip()),
            &wide(peer.ip()),
            &interface.to_ne_bytes(),
            &any_cookie,
        ];
        match self.0.get(SOCK_DIAG_BY_FAMILY, &request.concat()) {
            Ok(answer) => {
                let found = Found { state: field::<2>(&answer, 0)[1], open: field::<4>(&answer, 68) != [0; 4] };
                // With no such connection, the kernel answers with the listener that would take it.
                Ok(Some(found).filter(|found| found.state != tcp::LISTEN))
            }
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
