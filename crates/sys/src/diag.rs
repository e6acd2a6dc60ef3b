//! Looks up one TCP socket of a network namespace by its addresses, over `sock_diag` netlink.

use std::io;
use std::net::{IpAddr, SocketAddr};

use bypassd_core::bytes::field;

use crate::netlink::Netlink;
use crate::tcp;

pub(super) const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// The offsets of `idiag_state` and `idiag_inode` in `struct inet_diag_msg`.
const STATE: usize = 1;
const INODE: usize = 68;

#[derive(Clone, Copy, Debug)]
pub struct SocketStatus {
    pub state: u8,
    /// Whether a process holds the socket. A connection that waits to be accepted, or that was closed, has no file.
    pub open: bool,
}

/// Answers for the namespace in which it was opened.
#[derive(Debug)]
pub struct Diag(Netlink);

/// An address as `struct inet_diag_sockid` holds it, in 16 bytes for either family.
fn padded(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => std::array::from_fn(|index| address.octets().get(index).copied().unwrap_or(0)),
        IpAddr::V6(address) => address.octets(),
    }
}

/// A `struct inet_diag_req_v2` for TCP. `states` has a bit for each TCP state that a dump is to include.
pub(super) fn request(local: SocketAddr, peer: SocketAddr, interface: u32, states: u32) -> Vec<u8> {
    let (family, any_cookie) = (if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }, [0xff; 8]);
    let fields = [
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0][..],
        &states.to_ne_bytes(),
        &local.port().to_be_bytes(),
        &peer.port().to_be_bytes(),
        &padded(local.ip()),
        &padded(peer.ip()),
        &interface.to_ne_bytes(),
        &any_cookie,
    ];
    fields.concat()
}

impl Diag {
    pub fn open() -> io::Result<Self> {
        Netlink::open(libc::NETLINK_SOCK_DIAG).map(Self)
    }

    /// `interface` is the one that the socket may be bound to. IPv4 addresses must not be mapped.
    pub fn find(&mut self, local: SocketAddr, peer: SocketAddr, interface: u32) -> io::Result<Option<SocketStatus>> {
        match self.0.get(SOCK_DIAG_BY_FAMILY, &request(local, peer, interface, u32::MAX)) {
            Ok(answer) => {
                let found =
                    SocketStatus { state: field::<1>(&answer, STATE)[0], open: field(&answer, INODE) != [0; 4] };
                // With no such connection, the kernel answers with the listener that would take it.
                Ok(Some(found).filter(|found| found.state != tcp::LISTEN))
            }
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
