//! A private network namespace, in which one container's connections to one neighbour are loopback pairs.
//!
//! Each couple has its own, so a program that aims its end elsewhere can meet no third party.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bypassd_core::bytes::octets;
use bypassd_core::netlink::push_attribute;
use bypassd_core::policy::LOOPBACK_INTERFACE;
use bypassd_sys::netlink::Netlink;
use bypassd_sys::netns::NetNs;
use bypassd_sys::selinux;
use bypassd_sys::sockaddr::{canonical, for_family};
use bypassd_sys::tcp::{self, local_address, tcp_socket};
use socket2::Socket;

use super::switched::{Spares, seal};

const MAX_LISTENERS: usize = 32;
const IFLA_GSO_IPV4_MAX_SIZE: u16 = 63;
/// The kernel's limit with BIG TCP. Without, it is 64 KiB.
const LARGEST_PACKET: u32 = 8 * 65535;
const BACKLOG: i32 = 8;
/// A handshake within the host is over when `connect` returns, unless the kernel is too busy.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_millis(2);

/// Brings `lo` up with the client's address, and routes the server's address to it.
fn furnish(client: IpAddr, server: IpAddr) -> io::Result<()> {
    let (family, bits) = if client.is_ipv4() { (libc::AF_INET as u8, 32) } else { (libc::AF_INET6 as u8, 128) };
    let (lo, up) = (LOOPBACK_INTERFACE.to_ne_bytes(), (libc::IFF_UP as u32).to_ne_bytes());
    let mut netlink = Netlink::open(libc::NETLINK_ROUTE)?;
    netlink.set(libc::RTM_SETLINK, &[[0; 4], lo, up, up].concat())?;
    let mut address = [[family, bits, libc::IFA_F_NODAD as u8, 0], lo].concat();
    push_attribute(&mut address, libc::IFA_LOCAL, &octets(client));
    netlink.set(libc::RTM_NEWADDR, &address)?;
    // IPv6 adds the route to an address of its own only some time later.
    for end in [server, client].into_iter().filter(|&end| end == server || end.is_ipv6()) {
        let (table, origin, scope) = (libc::RT_TABLE_LOCAL, libc::RTPROT_STATIC, libc::RT_SCOPE_HOST);
        let mut route = vec![family, bits, 0, 0, table, origin, scope, libc::RTN_LOCAL, 0, 0, 0, 0];
        push_attribute(&mut route, libc::RTA_DST, &octets(end));
        push_attribute(&mut route, libc::RTA_PREFSRC, &octets(client));
        push_attribute(&mut route, libc::RTA_OIF, &lo);
        netlink.set(libc::RTM_NEWROUTE, &route)?;
    }
    Ok(())
}

/// Each of these only adds speed, so a kernel may refuse it.
fn tune() -> io::Result<()> {
    // Nothing congests here, and the pacing of an algorithm such as BBR would cut the large packets up again.
    let _ = std::fs::write("/proc/sys/net/ipv4/tcp_congestion_control", "reno");
    let mut link = [[0; 4], LOOPBACK_INTERFACE.to_ne_bytes(), [0; 4], [0; 4]].concat();
    for kind in [libc::IFLA_GSO_MAX_SIZE, IFLA_GSO_IPV4_MAX_SIZE] {
        push_attribute(&mut link, kind, &LARGEST_PACKET.to_ne_bytes());
    }
    Netlink::open(libc::NETLINK_ROUTE)?.set(libc::RTM_SETLINK, &link)
}

pub struct PairNamespace {
    namespace: NetNs,
    /// The port that its sockets are sealed with, if the kernel can do that.
    seal_port: Option<u16>,
    spares: Spares,
    /// With the port and the family of each. The most recent comes last.
    listeners: Vec<((u16, bool), Socket)>,
}

impl PairNamespace {
    pub fn open(client: IpAddr, server: IpAddr) -> io::Result<Self> {
        let mut seal_port = None;
        let namespace = NetNs::create(|| {
            seal_port = seal::reserve_port()
                .ok()
                .filter(|&port| tcp_socket(false).and_then(|sample| seal::seal(sample, port)).is_ok());
            furnish(client, server).map(|()| drop(tune()))
        })?;
        Ok(Self { namespace, seal_port, spares: Spares::default(), listeners: Vec::new() })
    }

    pub fn seal_port(&self) -> Option<u16> {
        self.seal_port
    }

    /// A new, non-blocking socket in here.
    pub fn socket(&mut self, ipv6: bool) -> io::Result<Socket> {
        self.spares.take(&self.namespace, ipv6)
    }

    /// Fails with `AddrInUse` if connections of an earlier listener still hold the port. The server's ends get their
    /// seal and their SELinux label from the listener.
    pub fn listen(&mut self, port: u16, ipv6: bool, selinux_label: Option<&str>) -> io::Result<()> {
        if let Some(index) = self.listeners.iter().rposition(|listener| listener.0 == (port, ipv6)) {
            self.listeners[index..].rotate_left(1);
            return Ok(());
        }
        self.listeners.retain(|listener| listener.0.0 != port);
        if self.listeners.len() == MAX_LISTENERS {
            self.listeners.remove(0);
        }
        let listener = self.namespace.enter(|| {
            if selinux::is_enabled() {
                selinux::make_sockets_as(selinux_label)?;
            }
            tcp_socket(ipv6)
        })?;
        let any: IpAddr = if ipv6 { [0u8; 16].into() } else { [0u8; 4].into() };
        tcp::bind_to_interface(&listener, LOOPBACK_INTERFACE)?;
        listener.bind(&SocketAddr::new(any, port).into())?;
        listener.listen(BACKLOG)?;
        self.seal_port.map_or(Ok(()), |port| seal::seal(&listener, port))?;
        self.listeners.push(((port, ipv6), listener));
        Ok(())
    }

    /// That of the last port of [`Self::listen`].
    pub fn listener(&self) -> Option<&Socket> {
        self.listeners.last().map(|listener| &listener.1)
    }

    /// Connects one of our sockets to the last port of [`Self::listen`]. Gives its address, and the server's end.
    pub fn pair(&self, client: &Socket, ipv6: bool, to: SocketAddr) -> io::Result<(SocketAddr, Socket)> {
        let listener = self.listener().ok_or(io::ErrorKind::NotConnected)?;
        tcp::start(client, for_family(to, ipv6))?;
        let from = canonical(local_address(client)?);
        // Anything else in the queue comes from one of the two programs, which has aimed an earlier end here.
        for _ in 0..=2 * BACKLOG {
            match listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
                Ok((server, peer)) if peer.as_socket().map(canonical) == Some(from) => return Ok((from, server)),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if !tcp::await_event(listener, libc::POLLIN, HANDSHAKE_TIMEOUT) => break,
                _ => {}
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn both_ends_have_the_containers_addresses() {
        for (client, server, listener_ipv6) in [
            ("10.89.0.2", "10.89.0.3:80", false),
            ("10.89.0.2", "10.89.0.3:80", true),
            ("fd00::2", "[fd00::3]:80", true),
        ] {
            let (own, to): (IpAddr, SocketAddr) = (client.parse().unwrap(), server.parse().unwrap());
            let mut room = PairNamespace::open(own, to.ip()).unwrap();
            room.listen(to.port(), listener_ipv6, None).unwrap();
            let mut client = room.socket(own.is_ipv6()).unwrap();
            let (from, mut server) = room.pair(&client, own.is_ipv6(), to).unwrap();
            assert_eq!((from.ip(), local_address(&server).unwrap()), (own, for_family(to, listener_ipv6)));
            client.write_all(b"x").unwrap();
            server.set_nonblocking(false).unwrap();
            assert_eq!(server.read(&mut [0; 2]).unwrap(), 1);
        }
    }
}
