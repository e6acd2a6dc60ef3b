//! Finds the servers' sockets of a network namespace, over `sock_diag` netlink.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bypassd_core::bytes::{field, from_bits};
use bypassd_core::netlink::Attributes;
use bypassd_core::ports::Transport;

use crate::diag::{self, SOCK_DIAG_BY_FAMILY};
use crate::netlink::Netlink;
use crate::tcp;

const INET_DIAG_SKV6ONLY: u16 = 11;
/// The size of `struct inet_diag_msg`.
const MESSAGE_SIZE: usize = 72;
/// The offset of `idiag_cookie` in that.
const COOKIE: usize = 44;
/// The offset of `sdiag_protocol` in a request.
const PROTOCOL: usize = 1;

#[derive(Clone, Copy, Debug)]
pub struct Listening {
    pub address: SocketAddr,
    only_v6: bool,
    /// The interface that it is bound to, or 0.
    interface: u32,
}

impl Listening {
    /// `message` is a `struct inet_diag_msg`, followed by attributes.
    fn parse(message: &[u8]) -> Self {
        let ip = match i32::from(field::<1>(message, 0)[0]) {
            libc::AF_INET => Ipv4Addr::from(field(message, 8)).into(),
            _ => Ipv6Addr::from(field(message, 8)).to_canonical(),
        };
        Self {
            address: SocketAddr::new(ip, u16::from_be_bytes(field(message, 4))),
            only_v6: Attributes::after(message, MESSAGE_SIZE).get(INET_DIAG_SKV6ONLY) == Some(&[1]),
            interface: u32::from_ne_bytes(field(message, 40)),
        }
    }

    /// Whether this listener takes connections that come in on `interface` for this address.
    pub fn serves(&self, address: IpAddr, interface: u32) -> bool {
        let fits = match self.address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.is_ipv4(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.is_ipv6() || !self.only_v6,
            bound => bound == address,
        };
        fits && [0, interface].contains(&self.interface)
    }
}

/// Answers for the namespace in which it was opened.
#[derive(Debug)]
pub struct ListenerTable(Netlink);

fn request(local: SocketAddr, interface: u32) -> Vec<u8> {
    diag::request(local, (Ipv6Addr::UNSPECIFIED, 0).into(), interface, 1 << tcp::LISTEN)
}

impl ListenerTable {
    pub fn open() -> io::Result<Self> {
        Netlink::open(libc::NETLINK_SOCK_DIAG).map(Self)
    }

    pub fn all(&mut self) -> io::Result<Vec<Listening>> {
        let mut found = Vec::new();
        for any in [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()] {
            let request = request((any, 0).into(), 0);
            self.0.dump(SOCK_DIAG_BY_FAMILY, &request, |message| found.push(Listening::parse(message)))?;
        }
        Ok(found)
    }

    /// Whether the socket with this cookie is among those of the address's family that listen on its port.
    pub fn has(&mut self, address: SocketAddr, cookie: u64) -> io::Result<bool> {
        let halves = [cookie as u32, (cookie >> 32) as u32].map(u32::to_ne_bytes).concat();
        let mut found = false;
        self.0.dump(SOCK_DIAG_BY_FAMILY, &request(address, 0), |message| {
            found |= field::<8>(message, COOKIE) == *halves
        })?;
        Ok(found)
    }

    /// Whether the kernel finds a server for a client that comes in on `interface`. IPv4 must not be mapped.
    pub fn takes(&mut self, transport: Transport, address: SocketAddr, interface: u32) -> bool {
        let nobody = (from_bits(0, address.ip()), 0).into();
        // For UDP, the kernel has the two ends the other way round.
        let [first, second] = if transport == Transport::Tcp { [address, nobody] } else { [nobody, address] };
        let mut request = diag::request(first, second, interface, u32::MAX);
        request[PROTOCOL] = transport.number();
        self.0.get(SOCK_DIAG_BY_FAMILY, &request).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Socket, Type};

    use super::*;

    #[test]
    fn the_list_and_the_lookup_agree_on_who_is_served() {
        let mut table = ListenerTable::open().unwrap();
        let clients: [IpAddr; 3] = ["127.0.0.1", "127.0.0.2", "::1"].map(|ip| ip.parse().unwrap());
        for (bound, only_v6, served) in [
            ("0.0.0.0:0", false, [true, true, false]),
            ("127.0.0.2:0", false, [false, true, false]),
            ("[::ffff:127.0.0.2]:0", false, [false, true, false]),
            ("[::]:0", false, [true, true, true]),
            ("[::]:0", true, [false, false, true]),
        ] {
            let address: SocketAddr = bound.parse().unwrap();
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
            if address.is_ipv6() {
                socket.set_only_v6(only_v6).unwrap();
            }
            socket.bind(&address.into()).and_then(|()| socket.listen(1)).unwrap();
            let own = socket.local_addr().unwrap().as_socket().unwrap();
            let own = SocketAddr::new(own.ip().to_canonical(), own.port());
            let listed = table.all().unwrap().into_iter().find(|found| found.address == own).unwrap();
            assert_eq!(clients.map(|ip| listed.serves(ip, 1)), served, "{bound}");
            let mut served = clients.into_iter().zip(served).filter(|(_, served)| *served);
            assert!(served.all(|(ip, _)| table.takes(Transport::Tcp, (ip, own.port()).into(), 1)), "{bound}");
        }
        assert!(!table.takes(Transport::Tcp, "127.0.0.1:0".parse().unwrap(), 1));
    }
}
