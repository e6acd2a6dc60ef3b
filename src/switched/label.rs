//! The address that a switched socket has in its program's eyes.
//!
//! We never learn of a `close`, so a table of these would need sweeping, and saving across restarts. Instead each
//! socket carries its own, in its inode's timestamps, which the kernel never touches. A program that overwrites
//! them only misleads itself.
//!
//! The kernel does not clear them either, so a later socket of anyone's may show them. Hence only the nanoseconds
//! are used, and the address is given by its place in the record's list.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use nix::sys::stat::{fstat, futimens};
use nix::sys::time::TimeSpec;

/// The top of the access time's nanoseconds. Its low four bits are the format's version.
const MAGIC: u32 = 0x3a1 << 20;
const BOUND: u32 = 1 << 16;
const INBOUND: u32 = 1 << 17;
const AS_IPV4: u32 = 1 << 18;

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
    /// `addresses` is [`crate::state::Record::addresses`], here and below.
    pub(super) fn write(self, socket: impl AsFd, addresses: &[IpAddr]) -> io::Result<()> {
        let place =
            addresses.iter().position(|&own| own == self.address.ip()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        let marks = [(self.bound, BOUND), (self.inbound, INBOUND), (self.as_ipv4, AS_IPV4)];
        let rest = marks
            .into_iter()
            .filter(|mark| mark.0)
            .fold(MAGIC | u32::from(self.address.port()), |all, mark| all | mark.1);
        Ok(futimens(socket, &TimeSpec::new(0, rest as _), &TimeSpec::new(0, place as _))?)
    }

    pub fn read(socket: impl AsFd, addresses: &[IpAddr]) -> Option<Self> {
        let times = fstat(socket).ok()?;
        let (rest, ip) = (times.st_atime_nsec as u32, *addresses.get(times.st_mtime_nsec as usize)?);
        let [bound, inbound, as_ipv4] = [BOUND, INBOUND, AS_IPV4].map(|mark| rest & mark != 0);
        (rest >> 20 << 20 == MAGIC).then_some(Self { address: (ip, rest as u16).into(), bound, inbound, as_ipv4 })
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
        let addresses: [SocketAddr; 2] = ["10.89.0.2:0", "[fd00::2]:65535"].map(|text| text.parse().unwrap());
        let list = addresses.map(|address| address.ip());
        for (address, bound) in addresses.into_iter().zip([false, true]) {
            let label = Label { address, bound, inbound: !bound, as_ipv4: !bound };
            label.write(&socket, &list).unwrap();
            assert_eq!(Label::read(&socket, &list), Some(label));
        }
        assert_eq!(Label::read(&socket, &list[..1]), None);
    }
}
