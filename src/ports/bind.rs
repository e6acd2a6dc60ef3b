//! Opening published ports on the host, and saying why when that fails.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::{fmt, fs, io};

use socket2::{Domain, Socket, Type};

use super::holder;
use crate::protocol::Mapping;

const BACKLOG: i32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transport {
    Tcp,
    Udp,
}

impl Transport {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }
}

/// An open port. The socket is non-blocking, and `AF_INET6` wherever the host has IPv6.
#[derive(Debug)]
pub struct Port {
    pub mapping: Mapping,
    pub socket: Socket,
}

/// Opens all of the ports or none. As in stock Podman, `0.0.0.0` and `::` each serve both families; but where the
/// other family has a mapping of its own for that port, they leave it to that one.
pub fn open(transport: Transport, mappings: &[Mapping]) -> Result<Vec<Port>, BindError> {
    let families: HashSet<_> = mappings.iter().map(|mapping| (mapping.host.port(), mapping.host.is_ipv4())).collect();
    let open_port = |&mapping: &Mapping| {
        let host = mapping.host;
        let dual_stack = host.ip().is_unspecified() && !families.contains(&(host.port(), !host.is_ipv4()));
        let socket = open_socket(transport, host, dual_stack).map_err(|cause| BindError { transport, host, cause })?;
        Ok(Port { mapping, socket })
    };
    mappings.iter().map(open_port).collect()
}

fn open_socket(transport: Transport, host: SocketAddr, dual_stack: bool) -> io::Result<Socket> {
    let kind = if transport == Transport::Tcp { Type::STREAM } else { Type::DGRAM }.nonblocking();
    // An accepted `AF_INET6` socket can be turned into an `AF_INET` one, but not the other way round.
    let (socket, address) = match Socket::new(Domain::IPV6, kind, None) {
        Ok(socket) => {
            socket.set_only_v6(host.is_ipv6() && !dual_stack)?;
            let address = match host.ip() {
                _ if dual_stack => Ipv6Addr::UNSPECIFIED,
                IpAddr::V4(address) => address.to_ipv6_mapped(),
                IpAddr::V6(address) => address,
            };
            (socket, SocketAddr::from((address, host.port())))
        }
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) && host.is_ipv4() => {
            (Socket::new(Domain::IPV4, kind, None)?, host)
        }
        Err(error) => return Err(error),
    };
    // Set nothing else here: accepted sockets inherit it, and programs would see it. On UDP this would share the port.
    socket.set_reuse_address(transport == Transport::Tcp)?;
    socket.bind(&address.into())?;
    if transport == Transport::Tcp {
        socket.listen(BACKLOG)?;
    }
    Ok(socket)
}

/// Its text keeps the words of stock Podman's errors, which scripts and Podman's API clients look for.
#[derive(Debug)]
pub struct BindError {
    transport: Transport,
    host: SocketAddr,
    cause: io::Error,
}

impl BindError {
    pub fn in_use(&self) -> bool {
        self.cause.kind() == io::ErrorKind::AddrInUse
    }
}

impl fmt::Display for BindError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (address, port) = (self.host.ip(), self.host.port());
        write!(f, "listen {} {}: bind: ", self.transport.name(), self.host)?;
        match (self.cause.raw_os_error(), first_unprivileged_port()) {
            (Some(libc::EADDRINUSE), _) => {
                write!(f, "address already in use: port {port} is taken on this host ")?;
                match holder::find(self.transport, self.host) {
                    Some(holder) => write!(f, "(by {holder})")?,
                    None => write!(f, "(`ss -tulpn sport = {port}` shows by what)")?,
                }
                write!(f, "; free it, or publish another one with -p")
            }
            (Some(libc::EACCES), Some(first)) if port < first => write!(
                f,
                "permission denied: cannot expose privileged port {port}; add \
                 'net.ipv4.ip_unprivileged_port_start={port}' to a file in /etc/sysctl.d (currently {first}) and run \
                 `sysctl --system`, or choose a larger port number (>= {first})"
            ),
            (Some(libc::EADDRNOTAVAIL), _) => write!(
                f,
                "cannot assign requested address: {address} is not an address of this host; give -p one that \
                 `ip address` lists, or none"
            ),
            (Some(libc::EAFNOSUPPORT), _) => write!(f, "this host has no IPv6; give -p an IPv4 address, or none"),
            (Some(libc::EMFILE), _) => {
                write!(f, "too many open files: each port takes one; publish fewer, or raise `ulimit -Hn`")
            }
            _ => write!(f, "{}", self.cause),
        }
    }
}

impl std::error::Error for BindError {}

fn first_unprivileged_port() -> Option<u16> {
    fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start").ok()?.trim().parse().ok()
}
