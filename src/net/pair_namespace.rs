//! A private network namespace for the connections from one container to another on the same network. Each connection
//! is a pair: two sockets connected over this namespace's loopback, with the containers' own addresses.
//!
//! No third container shares the namespace, so a program that reconnects its socket can reach nobody else.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bypassd_core::policy::LOOPBACK_INTERFACE;
use bypassd_core::ports::Transport;
use bypassd_sys::netlink::{Netlink, encode};
use bypassd_sys::netns::NetNs;
use bypassd_sys::routes::{Routes, route_to};
use bypassd_sys::selinux;
use bypassd_sys::sockaddr::{canonical, for_family};
use bypassd_sys::spares::Spares;
use bypassd_sys::tcp::{self, local_address, tcp_socket};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkHeader, LinkMessage};
use netlink_packet_route::route::{RouteAttribute, RouteProtocol, RouteScope, RouteType};
use socket2::Socket;

use super::switched::seal;

const MAX_LISTENERS: usize = 32;
/// The kernel's limit with BIG TCP. Without, it is 64 KiB.
const MAX_GSO_SIZE: u32 = 8 * 65535;
const BACKLOG: i32 = 8;
/// A handshake within the host is over when `connect` returns, unless the kernel is too busy.
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_millis(2);

/// Brings `lo` up with the client's address, and routes the server's address to it.
fn configure_loopback(client: IpAddr, server: IpAddr) -> io::Result<()> {
    let (mut netlink, index) = (Netlink::open(libc::NETLINK_ROUTE)?, LOOPBACK_INTERFACE);
    let up = LinkHeader { index, flags: LinkFlags::Up, change_mask: LinkFlags::Up, ..LinkHeader::default() };
    netlink.set(libc::RTM_SETLINK, &encode(&up))?;
    Routes::open()?.add_to_loopback(client)?;
    // IPv6 adds the local route for a new address only some time later, so the client's is added here too.
    for end in [server, client].into_iter().filter(|&end| end == server || end.is_ipv6()) {
        let mut route = route_to(end);
        (route.header.table, route.header.kind) = (libc::RT_TABLE_LOCAL, RouteType::Local);
        (route.header.protocol, route.header.scope) = (RouteProtocol::Static, RouteScope::Host);
        route.attributes.extend([RouteAttribute::PrefSource(client.into()), RouteAttribute::Oif(index)]);
        netlink.set(libc::RTM_NEWROUTE, &encode(&route))?;
    }
    Ok(())
}

/// Lets `lo` carry large packets. That only adds speed, so a kernel may refuse it.
fn tune_loopback() -> io::Result<()> {
    // Nothing congests here, and the pacing of an algorithm such as BBR would cut the large packets up again.
    let _ = std::fs::write("/proc/sys/net/ipv4/tcp_congestion_control", "reno");
    let mut link = LinkMessage::default();
    link.header.index = LOOPBACK_INTERFACE;
    link.attributes = vec![LinkAttribute::GsoMaxSize(MAX_GSO_SIZE), LinkAttribute::GsoIpv4MaxSize(MAX_GSO_SIZE)];
    Netlink::open(libc::NETLINK_ROUTE)?.set(libc::RTM_SETLINK, &encode(&link))
}

pub(crate) struct PairNamespace {
    namespace: NetNs,
    /// The port that its sockets are sealed with, if the kernel can do that.
    seal_port: Option<u16>,
    spares: Spares,
    /// Each with its port and whether it is IPv6. The most recently used comes last.
    listeners: Vec<((u16, bool), Socket)>,
}

impl PairNamespace {
    pub(crate) fn open(client: IpAddr, server: IpAddr) -> io::Result<Self> {
        let mut seal_port = None;
        let namespace = NetNs::create(|| {
            seal_port = seal::reserve_port()
                .ok()
                .filter(|&port| tcp_socket(false).and_then(|sample| seal::seal(sample, port)).is_ok());
            configure_loopback(client, server).map(|()| drop(tune_loopback()))
        })?;
        Ok(Self { namespace, seal_port, spares: Spares::default(), listeners: Vec::new() })
    }

    pub(crate) fn namespace(&self) -> &NetNs {
        &self.namespace
    }

    pub(crate) fn seal_port(&self) -> Option<u16> {
        self.seal_port
    }

    /// A new, non-blocking socket in this namespace.
    pub(crate) fn socket(&mut self, ipv6: bool) -> io::Result<Socket> {
        self.spares.take(&self.namespace, Transport::Tcp, ipv6)
    }

    /// Listens on `port` for the next [`Self::pair`]. The server's sockets inherit the listener's seal and SELinux
    /// label. Fails with `AddrInUse` if connections of an earlier listener still hold the port.
    pub(crate) fn listen(&mut self, port: u16, ipv6: bool, selinux_label: Option<&str>) -> io::Result<()> {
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

    /// The listener of the last [`Self::listen`].
    pub(crate) fn listener(&self) -> Option<&Socket> {
        self.listeners.last().map(|listener| &listener.1)
    }

    /// Connects a [`Self::socket`] to the last listener. Returns the client's address, and the server's socket.
    pub(crate) fn pair(&self, client: &Socket, ipv6: bool, to: SocketAddr) -> io::Result<(SocketAddr, Socket)> {
        let listener = self.listener().ok_or(io::ErrorKind::NotConnected)?;
        tcp::start(client, for_family(to, ipv6))?;
        let from = canonical(local_address(client)?);
        // Any other connection in the queue comes from a program that has reconnected the socket of an earlier pair.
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
            let mut namespace = PairNamespace::open(own, to.ip()).unwrap();
            namespace.listen(to.port(), listener_ipv6, None).unwrap();
            let mut client = namespace.socket(own.is_ipv6()).unwrap();
            let (from, mut server) = namespace.pair(&client, own.is_ipv6(), to).unwrap();
            assert_eq!((from.ip(), local_address(&server).unwrap()), (own, for_family(to, listener_ipv6)));
            client.write_all(b"x").unwrap();
            server.set_nonblocking(false).unwrap();
            assert_eq!(server.read(&mut [0; 2]).unwrap(), 1);
        }
    }
}
