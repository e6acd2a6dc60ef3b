//! The address that a switched socket has in its program's eyes.
//!
//! We never learn of a `close`, so a table of these would need sweeping, and saving across restarts. Instead each
//! socket carries its own, in its inode's timestamps, which the kernel never touches. A program that overwrites
//! them only misleads itself.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;

use nix::sys::stat::{fstat, futimens};
use nix::sys::time::TimeSpec;

/// The top of the access time's nanoseconds. Its low four bits are the format's version.
const MAGIC: u32 = 0x3a1 << 20;
const IPV6: u32 = 1 << 16;
const BOUND: u32 = 1 << 17;
const INBOUND: u32 = 1 << 18;
const AS_IPV4: u32 = 1 << 19;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// Never mapped. Port 0 stands for the host socket's own port.
    pub address: SocketAddr,
    /// The program chose the address, so it stays after a disconnect.
    pub bound: bool,
    pub inbound: bool,
    /// An IPv6 socket stands in for an IPv4 one.
    pub as_ipv4: bool,
}

impl Label {
    pub(super) fn write(self, socket: impl AsFd) -> io::Result<()> {
        let (bits, family) = match self.address.ip() {
            IpAddr::V4(v4) => (u128::from(v4.to_bits()), 0),
            IpAddr::V6(v6) => (v6.to_bits(), IPV6),
        };
        let marks = [(self.bound, BOUND), (self.inbound, INBOUND), (self.as_ipv4, AS_IPV4)];
        let flags = marks.into_iter().filter(|mark| mark.0).fold(family, |flags, mark| flags | mark.1);
        let rest = MAGIC | flags | u32::from(self.address.port());
        Ok(futimens(socket, &TimeSpec::new((bits >> 64) as _, rest as _), &TimeSpec::new(bits as _, 0))?)
    }

    pub fn read(socket: impl AsFd) -> Option<Self> {
        let times = fstat(socket).ok()?;
        let (bits, rest) =
            (u128::from(times.st_atime as u64) << 64 | u128::from(times.st_mtime as u64), times.st_atime_nsec as u32);
        let ip: IpAddr = match rest & IPV6 {
            0 => Ipv4Addr::from_bits(bits as u32).into(),
            _ => Ipv6Addr::from_bits(bits).into(),
        };
        let label = Self {
            address: (ip, rest as u16).into(),
            bound: rest & BOUND != 0,
            inbound: rest & INBOUND != 0,
            as_ipv4: rest & AS_IPV4 != 0,
        };
        (rest >> 20 << 20 == MAGIC).then_some(label)
    }

    /// What `getsockname` gives, unmapped, for a socket whose real address is `real`.
    pub fn seen(self, real: SocketAddr) -> SocketAddr {
        let dropped = real.ip().to_canonical().is_unspecified() && !self.bound;
        let port = if self.address.port() == 0 { real.port() } else { self.address.port() };
        (if dropped { real.ip() } else { self.address.ip() }, port).into()
    }

    /// Servers trust loopback addresses, so a client on the host's loopback appears as a relayed one would.
    pub fn disguise(self, peer: SocketAddr) -> SocketAddr {
        if peer.ip().to_canonical().is_loopback() { (self.address.ip(), peer.port()).into() } else { peer }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_keeps_its_label() {
        let socket = crate::switched::tcp_socket(false).unwrap();
        assert_eq!(Label::read(&socket), None);
        for (address, bound) in [("10.89.0.2:0", false), ("[fd00:ffff::fffe:2]:65535", true)] {
            let label = Label { address: address.parse().unwrap(), bound, inbound: !bound, as_ipv4: !bound };
            label.write(&socket).unwrap();
            assert_eq!(Label::read(&socket), Some(label));
        }
    }
}
