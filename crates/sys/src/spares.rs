//! A pool of new sockets of another network namespace, made in batches because entering it takes a child process.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bypassd_core::ports::Transport;
use socket2::{Domain, Socket, Type};

use crate::netns::NetNs;

const MAX_BATCH: usize = 32;

/// A non-blocking socket in the calling thread's namespace.
pub fn new_socket(transport: Transport, ipv6: bool) -> io::Result<Socket> {
    let kind = if transport == Transport::Tcp { Type::STREAM } else { Type::DGRAM };
    Socket::new(if ipv6 { Domain::IPV6 } else { Domain::IPV4 }, kind.nonblocking(), None)
}

/// One for all addresses of both families, or of IPv4 on a kernel without IPv6.
pub fn wildcard_socket(transport: Transport, port: u16) -> io::Result<Socket> {
    let ipv6 = new_socket(transport, true).and_then(|socket| socket.set_only_v6(false).map(|()| socket));
    let any: IpAddr = if ipv6.is_ok() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let socket = ipv6.or_else(|_| new_socket(transport, false))?;
    socket.bind(&SocketAddr::new(any, port).into()).map(|()| socket)
}

/// For each protocol and address family: the sockets, and how many were made last time.
#[derive(Default)]
pub struct Spares([[(Vec<Socket>, usize); 2]; 2]);

impl Spares {
    /// `namespace` must be the same each time.
    pub fn take(&mut self, namespace: &NetNs, transport: Transport, ipv6: bool) -> io::Result<Socket> {
        let (sockets, made) = &mut self.0[transport as usize][usize::from(ipv6)];
        if let Some(socket) = sockets.pop() {
            return Ok(socket);
        }
        *made = (2 * *made).clamp(2, MAX_BATCH);
        namespace.enter(|| {
            let first = new_socket(transport, ipv6)?;
            sockets.extend((1..*made).map_while(|_| new_socket(transport, ipv6).ok()));
            Ok(first)
        })
    }
}
