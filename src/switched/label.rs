//! The address that a switched socket has in its program's eyes.
//!
//! We never learn of a `close`, so a table of these would need sweeping, and saving across restarts. Instead each
//! socket carries its own, in its inode's timestamps, which the kernel never touches. A program that overwrites
//! them only misleads itself.
//!
//! The kernel does not clear them either, so a later socket of anyone's may show them. Hence only the nanoseconds
//! are used for the container's own address, which is given by its place in the record's list. The seconds hold
//! only how a peer on another host differs from it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;

use nix::sys::stat::{fstat, futimens};
use nix::sys::time::TimeSpec;

/// The top of the access time's nanoseconds. Its low four bits are the format's version.
const MAGIC: u32 = 0x3a1 << 20;
const BOUND: u32 = 1 << 16;
const INBOUND: u32 = 1 << 17;
const AS_IPV4: u32 = 1 << 18;

/// The modification time's nanoseconds hold, from the bottom: the address's place, the peer's port, and the way.
const PLACE_BITS: u32 = 10;
const WAY_SHIFT: u32 = PLACE_BITS + 16;

/// How a switched connection travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Host,
    /// Through the host, to or from this address on another one. It is never mapped.
    Remote(SocketAddr),
    Pair,
    Sockmap,
}

impl Way {
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Remote(_) => "remote",
            Self::Pair => "pair",
            Self::Sockmap => "sockmap",
        }
    }

    pub fn is_pair(self) -> bool {
        matches!(self, Self::Pair | Self::Sockmap)
    }
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_bits().into(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// Never mapped. Port 0 stands for the host socket's own port.
    pub address: SocketAddr,
    /// The program chose the address, so it stays after a disconnect.
    pub bound: bool,
    pub inbound: bool,
    /// An IPv6 socket stands in for an IPv4 one.
    pub as_ipv4: bool,
    pub way: Way,
}

impl Label {
    pub fn new(address: SocketAddr, inbound: bool, way: Way) -> Self {
        Self { address, bound: false, inbound, as_ipv4: false, way }
    }

    /// `addresses` is [`crate::state::Record::addresses`], here and below.
    pub(super) fn write(self, socket: impl AsFd, addresses: &[IpAddr]) -> io::Result<()> {
        let place =
            addresses.iter().position(|&own| own == self.address.ip()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        let marks = [(self.bound, BOUND), (self.inbound, INBOUND), (self.as_ipv4, AS_IPV4)];
        let rest = marks
            .into_iter()
            .filter(|mark| mark.0)
            .fold(MAGIC | u32::from(self.address.port()), |all, mark| all | mark.1);
        let (way, peer) = match self.way {
            Way::Host => (0, (self.address.ip(), 0).into()),
            Way::Remote(peer) => (1, peer),
            Way::Pair => (2, (self.address.ip(), 0).into()),
            Way::Sockmap => (3, (self.address.ip(), 0).into()),
        };
        let more = way << WAY_SHIFT | u32::from(peer.port()) << PLACE_BITS | place as u32;
        let difference = bits(peer.ip()) ^ bits(self.address.ip());
        Ok(futimens(
            socket,
            &TimeSpec::new(difference as _, rest as _),
            &TimeSpec::new((difference >> 64) as _, more as _),
        )?)
    }

    pub fn read(socket: impl AsFd, addresses: &[IpAddr]) -> Option<Self> {
        let times = fstat(socket).ok()?;
        let (rest, more) = (times.st_atime_nsec as u32, times.st_mtime_nsec as u32);
        let ip = *addresses.get(more as usize % (1 << PLACE_BITS))?;
        let peer = bits(ip) ^ (u128::from(times.st_mtime as u64) << 64 | u128::from(times.st_atime as u64));
        let peer: IpAddr =
            if ip.is_ipv4() { Ipv4Addr::from_bits(peer as u32).into() } else { Ipv6Addr::from_bits(peer).into() };
        let ways = [Way::Host, Way::Remote((peer, (more >> PLACE_BITS) as u16).into()), Way::Pair, Way::Sockmap];
        let way = *ways.get((more >> WAY_SHIFT) as usize)?;
        let [bound, inbound, as_ipv4] = [BOUND, INBOUND, AS_IPV4].map(|mark| rest & mark != 0);
        (rest >> 20 << 20 == MAGIC).then_some(Self { address: (ip, rest as u16).into(), bound, inbound, as_ipv4, way })
    }

    /// What `getsockname` gives, unmapped, for a socket whose real address is `real`.
    pub fn seen(self, real: SocketAddr) -> SocketAddr {
        let dropped = real.ip().to_canonical().is_unspecified() && !self.bound;
        let port = if self.address.port() == 0 { real.port() } else { self.address.port() };
        (if dropped { real.ip() } else { self.address.ip() }, port).into()
    }

    /// What `getpeername` gives for a socket whose real peer is `peer`.
    ///
    /// Servers trust loopback addresses, so a client on the host's loopback appears as a relayed one would.
    pub fn disguise(self, peer: SocketAddr) -> SocketAddr {
        match self.way {
            Way::Remote(remote) => remote,
            _ if peer.ip().to_canonical().is_loopback() => (self.address.ip(), peer.port()).into(),
            _ => peer,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_keeps_its_label() {
        let socket = crate::switched::tcp_socket(false).unwrap();
        let addresses: [SocketAddr; 2] = ["10.89.0.2:0", "[fd00::2]:65535"].map(|text| text.parse().unwrap());
        let list = addresses.map(|address| address.ip());
        let peers = ["10.90.7.3:65535", "[fd00:0:0:ffff:8000::9]:1"].map(|text| Way::Remote(text.parse().unwrap()));
        let ways = [(0, Way::Host), (0, peers[0]), (0, Way::Pair), (1, Way::Sockmap), (1, peers[1])];
        for (place, way) in ways {
            let (address, bound) = (addresses[place], place == 1);
            let label = Label { address, bound, inbound: !bound, as_ipv4: !bound, way };
            label.write(&socket, &list).unwrap();
            assert_eq!(Label::read(&socket, &list), Some(label));
        }
        assert_eq!(Label::read(&socket, &list[..1]), None);
    }
}
