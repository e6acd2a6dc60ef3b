//! A switched socket's label: its kind of path, and the container's address, which `getsockname` must report.
//!
//! We never learn of a `close`, so a table of labels would need sweeping, and saving across restarts. Instead each
//! socket carries its own, in its inode's timestamps, which the kernel never touches.
//!
//! A program can overwrite them, and the kernel may pass them on to a later socket of anyone's. So a label is signed
//! together with the socket's cookie, and it never decides whether a socket is ours. Its seal or pin does.

use std::hash::Hasher;
use std::io;
use std::net::{IpAddr, SocketAddr};

use bypassd_core::bytes::{from_bits, to_bits};
use bypassd_core::record::Record;
use bypassd_sys::tcp::{self, is_tcp, local_address};
use nix::sys::stat::{fstat, futimens};
use nix::sys::time::TimeSpec;
use socket2::Socket;

use super::guard::{is_guarded, is_pinned};

// The access time's nanoseconds hold, from the bottom: the port, four flags, and a magic number whose low four bits
// are the format's version. The seconds of both times hold the address of a peer on another host, XORed with the
// container's. Version 2 leaves out the top 32 bits of that, to make room for the signature.
const UNSIGNED: u32 = 0x3a1 << 20;
const SIGNED: u32 = 0x3a2 << 20;
const BOUND: u32 = 1 << 16;
const INBOUND: u32 = 1 << 17;
const AS_IPV4: u32 = 1 << 18;
const LISTENER: u32 = 1 << 19;

// The modification time's nanoseconds hold, from the bottom: the address's index, the peer's port, and the `PathKind`.
const INDEX_BITS: u32 = 10;
const KIND_SHIFT: u32 = INDEX_BITS + 16;

/// How a switched connection travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PathKind {
    Host,
    /// Through the host, to or from a container of another host. Its address is never IPv4-mapped.
    Remote(SocketAddr),
    Pair,
    Sockmap,
    /// To the host's loopback, which the program has dialled at this address.
    HostPort(SocketAddr),
    /// Through a proxy, to this address.
    Proxy(SocketAddr),
}

impl PathKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Host | Self::HostPort(_) => "host",
            Self::Proxy(_) => "proxy",
            Self::Remote(_) => "remote",
            Self::Pair => "pair",
            Self::Sockmap => "sockmap",
        }
    }

    /// The peer as the program knows it, if that is not the socket's.
    pub(crate) fn peer(self) -> Option<SocketAddr> {
        if let Self::Remote(peer) | Self::HostPort(peer) | Self::Proxy(peer) = self { Some(peer) } else { None }
    }

    /// Whether the peer is no container.
    pub(crate) fn leads_outside(self) -> bool {
        matches!(self, Self::Host | Self::HostPort(_) | Self::Proxy(_))
    }

    pub(crate) fn is_pair(self) -> bool {
        matches!(self, Self::Pair | Self::Sockmap)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// The container's address, never IPv4-mapped. Port 0 stands for the host socket's own port.
    pub address: SocketAddr,
    /// The program chose the address, so it stays after a disconnect.
    pub bound: bool,
    pub inbound: bool,
    /// The host socket is IPv6, but the program expects an IPv4 one.
    pub(crate) as_ipv4: bool,
    /// It has taken the place of a listener.
    pub(crate) listener: bool,
    pub(crate) path: PathKind,
}

impl Label {
    pub(crate) fn new(address: SocketAddr, inbound: bool, path: PathKind) -> Self {
        Self { address, bound: false, inbound, as_ipv4: false, listener: false, path }
    }

    /// What `getsockname` gives, unmapped, for a socket whose real address is `real`.
    pub(crate) fn local_address(self, real: SocketAddr) -> SocketAddr {
        if self.listener && !self.bound {
            return (from_bits(0, real.ip()), self.address.port()).into();
        }
        let dropped = real.ip().to_canonical().is_unspecified() && !self.bound;
        let port = if self.address.port() == 0 { real.port() } else { self.address.port() };
        (if dropped { real.ip() } else { self.address.ip() }, port).into()
    }

    /// What `getpeername` gives for a socket whose real peer is `peer`.
    ///
    /// Servers trust loopback addresses, so a client on the host's loopback appears as a relayed one would.
    pub(crate) fn peer_address(self, peer: SocketAddr) -> SocketAddr {
        match self.path.peer() {
            Some(known) => known,
            _ if peer.ip().to_canonical().is_loopback() => (self.address.ip(), peer.port()).into(),
            _ => peer,
        }
    }
}

/// Writes and reads the labels of one namespace.
#[derive(Clone, Debug, Default)]
pub struct Labels {
    /// A label gives the container's address by its index in this list.
    addresses: Vec<IpAddr>,
    key: Option<[u64; 2]>,
    /// The cluster's subnet is so wide that a peer's address may leave no room for a signature.
    accepts_unsigned: bool,
}

impl Labels {
    pub fn of(record: &Record) -> Self {
        let mut ranges = record.attachments.iter().flat_map(|attachment| &attachment.network.options.cluster_subnet);
        let accepts_unsigned = ranges.any(|range| range.addr().is_ipv6() && range.prefix_len() < 32);
        Self { addresses: record.addresses.clone(), key: record.label_key, accepts_unsigned }
    }

    /// A signature has only 31 bits, so that it is a valid date to any program that calls `fstat`.
    #[allow(deprecated, reason = "the one keyed hash of the standard library that is the same in every release")]
    fn signature(key: [u64; 2], socket: &Socket, nanoseconds: [u32; 2], difference: u128) -> io::Result<u64> {
        let mut hasher = std::hash::SipHasher::new_with_keys(key[0], key[1]);
        hasher.write_u64(tcp::cookie(socket)?);
        nanoseconds.into_iter().for_each(|word| hasher.write_u32(word));
        hasher.write_u128(difference);
        Ok(hasher.finish() >> 33)
    }

    pub(crate) fn write(&self, socket: &Socket, label: Label) -> io::Result<()> {
        let own = label.address.ip();
        let index = self.addresses.iter().position(|&known| known == own).ok_or(io::ErrorKind::AddrNotAvailable)?;
        let (kind, peer) = match label.path {
            PathKind::Host => (0, (own, 0).into()),
            PathKind::Remote(peer) => (1, peer),
            PathKind::Pair => (2, (own, 0).into()),
            PathKind::Sockmap => (3, (own, 0).into()),
            PathKind::HostPort(peer) => (4, peer),
            PathKind::Proxy(peer) => (5, peer),
        };
        let difference = to_bits(peer.ip()) ^ to_bits(own);
        let key = self.key.filter(|_| difference >> 96 == 0);
        let flags =
            [(label.bound, BOUND), (label.inbound, INBOUND), (label.as_ipv4, AS_IPV4), (label.listener, LISTENER)];
        let start = key.map_or(UNSIGNED, |_| SIGNED) | u32::from(label.address.port());
        let atime_ns = flags.into_iter().filter(|flag| flag.0).fold(start, |all, flag| all | flag.1);
        let mtime_ns = kind << KIND_SHIFT | u32::from(peer.port()) << INDEX_BITS | index as u32;
        let high = match (key, (difference >> 64) as u64) {
            (Some(key), high) => high << 32 | Self::signature(key, socket, [atime_ns, mtime_ns], difference)?,
            (None, high) => high,
        };
        Ok(futimens(socket, &TimeSpec::new(difference as _, atime_ns as _), &TimeSpec::new(high as _, mtime_ns as _))?)
    }

    /// `None` if the socket has no label that we wrote.
    pub fn read(&self, socket: &Socket) -> Option<Label> {
        let times = fstat(socket).ok()?;
        let (atime_ns, mtime_ns, high) =
            (times.st_atime_nsec as u32, times.st_mtime_nsec as u32, times.st_mtime as u64);
        let with = |high: u64| u128::from(high) << 64 | u128::from(times.st_atime as u64);
        let difference = match (atime_ns >> 20 << 20, self.key) {
            (SIGNED, Some(key)) => {
                let signature = Self::signature(key, socket, [atime_ns, mtime_ns], with(high >> 32)).ok()?;
                (signature == high & u64::from(u32::MAX)).then(|| with(high >> 32))?
            }
            (UNSIGNED, key) if key.is_none() || self.accepts_unsigned => with(high),
            _ => return None,
        };
        let ip = *self.addresses.get(mtime_ns as usize % (1 << INDEX_BITS))?;
        let peer = from_bits(to_bits(ip) ^ difference, ip);
        let peer = (peer, (mtime_ns >> INDEX_BITS) as u16).into();
        let kinds = [
            PathKind::Host,
            PathKind::Remote(peer),
            PathKind::Pair,
            PathKind::Sockmap,
            PathKind::HostPort(peer),
            PathKind::Proxy(peer),
        ];
        let path = *kinds.get((mtime_ns >> KIND_SHIFT) as usize)?;
        let [bound, inbound, as_ipv4, listener] = [BOUND, INBOUND, AS_IPV4, LISTENER].map(|flag| atime_ns & flag != 0);
        Some(Label { address: (ip, atime_ns as u16).into(), bound, inbound, as_ipv4, listener, path })
    }

    /// Rebuilds a label that the program has overwritten, from the socket's real address. For a pair, that is the
    /// container's already. `published` maps a port of the host to the container's.
    pub(crate) fn infer(&self, socket: &Socket, paired: bool, published: impl Fn(u16) -> Option<u16>) -> Option<Label> {
        let real = local_address(socket).ok()?;
        let ip = real.ip().to_canonical();
        if paired {
            return Some(Label::new((ip, 0).into(), false, PathKind::Pair));
        }
        let own = self.addresses.iter().rfind(|own| own.is_ipv4() == ip.is_ipv4()).or(self.addresses.last())?;
        let port = published(real.port());
        Some(Label::new((*own, port.unwrap_or(0)).into(), port.is_some(), PathKind::Host))
    }

    /// Whether a socket from outside the container's namespace is one of ours, rather than one that the user passed
    /// in on purpose, as with socket activation. Before labels were signed, ours had only the pin and the label.
    pub(crate) fn is_ours(&self, socket: &Socket) -> bool {
        is_guarded(socket) || (self.key.is_none() && is_pinned(socket) && is_tcp(socket) && self.read(socket).is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::switched::Guard;
    use bypassd_sys::tcp::tcp_socket;

    fn labels(key: Option<[u64; 2]>) -> Labels {
        Labels {
            addresses: ["10.89.0.2", "fd00::2"].map(|text| text.parse().unwrap()).into(),
            key,
            accepts_unsigned: false,
        }
    }

    #[test]
    fn a_socket_keeps_its_label() {
        let socket = tcp_socket(false).unwrap();
        let addresses: [SocketAddr; 2] = ["10.89.0.2:0", "[fd00::2]:65535"].map(|text| text.parse().unwrap());
        let peers =
            ["10.90.7.3:65535", "[fd00:0:0:ffff:8000::9]:1"].map(|text| PathKind::Remote(text.parse().unwrap()));
        let kinds = [(0, PathKind::Host), (0, peers[0]), (0, PathKind::Pair), (1, PathKind::Sockmap), (1, peers[1])];
        for mut labels in [None, Some([1, 2])].map(labels) {
            for (index, path) in kinds {
                let (address, bound) = (addresses[index], index == 1);
                let label = Label { address, bound, inbound: !bound, as_ipv4: !bound, listener: bound, path };
                labels.write(&socket, label).unwrap();
                assert_eq!(labels.read(&socket), Some(label));
            }
            labels.addresses.pop();
            assert_eq!(labels.read(&socket), None);
        }
    }

    #[test]
    fn a_signed_label_fits_no_other_socket_and_cannot_be_changed() {
        let label = Label::new("10.89.0.2:80".parse().unwrap(), true, PathKind::Host);
        let accepted = |labels: Labels| {
            let [ours, other] = [(); 2].map(|()| tcp_socket(false).unwrap());
            labels.write(&ours, label).unwrap();
            let times = fstat(&ours).unwrap();
            [(&other, 0), (&ours, 1)].map(|(socket, change)| {
                let access = TimeSpec::new(times.st_atime, times.st_atime_nsec + change);
                futimens(socket, &access, &TimeSpec::new(times.st_mtime, times.st_mtime_nsec)).unwrap();
                labels.read(socket).is_some()
            })
        };
        assert_eq!([None, Some([1, 2])].map(labels).map(accepted), [[true; 2], [false; 2]]);
    }

    #[test]
    fn a_device_alone_does_not_make_a_socket_ours() {
        let (socket, labels) = (tcp_socket(false).unwrap(), labels(Some([1, 2])));
        tcp::bind_to_interface(&socket, 1).unwrap();
        assert!(!labels.is_ours(&socket));
        Guard::pinned(1, None).apply(&socket).unwrap();
        assert!(labels.is_ours(&socket));
    }
}
