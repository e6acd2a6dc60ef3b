//! Opening published ports on the host, and saying why when that fails.

use std::collections::HashSet;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::{fmt, fs, io};

use bypassd_core::ports::{PublishedPort, Transport};
use bypassd_sys::sockaddr::for_family;
use bypassd_sys::spares::new_socket;
use bypassd_sys::tcp::local_address;
use socket2::Socket;

use crate::port_owner;

pub const BACKLOG: i32 = 4096;

/// An open port. The socket is non-blocking.
#[derive(Clone, Debug)]
pub struct Port {
    pub published: PublishedPort,
    pub socket: Arc<Socket>,
    /// The socket is in Podman's namespace, for clients in containers. Otherwise it is the host's.
    pub for_containers: bool,
}

/// Whether a port takes clients of both address families. As in stock Podman, `0.0.0.0` and `::` each do, unless the
/// other family has a mapping of its own among `all`.
pub fn is_dual_stack(all: &[PublishedPort]) -> impl Fn(&PublishedPort) -> bool + use<> {
    let key = |port: &PublishedPort, ipv4| (port.transport, port.mapping.host.port(), ipv4);
    let families: HashSet<_> = all.iter().map(|port| key(port, port.mapping.host.is_ipv4())).collect();
    move |port| {
        let host = port.mapping.host;
        host.ip().is_unspecified() && (host.port() == 0 || !families.contains(&key(port, !host.is_ipv4())))
    }
}

/// Opens all of the ports on the host or none, as `AF_INET6` sockets wherever the host has IPv6. Port 0 becomes the
/// one that the kernel picks. With `may_share`, a TCP port may be one that the user holds with `SO_REUSEPORT`.
pub fn open(ports: &[PublishedPort], may_share: bool) -> Result<Vec<Port>, BindError> {
    let is_dual_stack = is_dual_stack(ports);
    let open_port = |&(mut published): &PublishedPort| {
        let (transport, host) = (published.transport, published.mapping.host);
        let open = |shared| open_socket(transport, host, is_dual_stack(&published), shared);
        let socket =
            open(false).or_else(|error| if may_share && transport == Transport::Tcp { open(true) } else { Err(error) });
        let opened = socket.and_then(|socket| Ok((local_address(&socket)?.port(), socket)));
        let (number, socket) = opened.map_err(|cause| BindError { transport, host, cause })?;
        published.mapping.host.set_port(number);
        Ok(Port { published, socket: socket.into(), for_containers: false })
    };
    ports.iter().map(open_port).collect()
}

fn open_socket(transport: Transport, host: SocketAddr, dual_stack: bool, shared: bool) -> io::Result<Socket> {
    let open = |address, only_v6| {
        socket_with(transport, address, only_v6, |socket| if shared { socket.set_reuse_port(true) } else { Ok(()) })
    };
    // Prefer IPv6: an accepted `AF_INET6` socket can pass for an `AF_INET` one, but not the other way round.
    let ipv6_address = if dual_stack { (Ipv6Addr::UNSPECIFIED, host.port()).into() } else { for_family(host, true) };
    match open(ipv6_address, host.is_ipv6() && !dual_stack) {
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) && host.is_ipv4() => open(host, false),
        opened => opened,
    }
}

/// A non-blocking socket of the address's family, which listens if it is TCP.
pub fn socket_at(transport: Transport, address: SocketAddr, only_v6: bool) -> io::Result<Socket> {
    socket_with(transport, address, only_v6, |_| Ok(()))
}

/// Like [`socket_at`], with options that have to come before `bind`.
pub(crate) fn socket_with(
    transport: Transport,
    address: SocketAddr,
    only_v6: bool,
    prepare: impl FnOnce(&Socket) -> io::Result<()>,
) -> io::Result<Socket> {
    let socket = new_socket(transport, address.is_ipv6())?;
    if address.is_ipv6() {
        socket.set_only_v6(only_v6)?;
    }
    // Accepted sockets inherit options, so set no other. On UDP, `SO_REUSEADDR` would let others share the port.
    socket.set_reuse_address(transport == Transport::Tcp).and_then(|()| prepare(&socket))?;
    socket.bind(&address.into())?;
    if transport == Transport::Tcp {
        socket.listen(BACKLOG)?;
    }
    Ok(socket)
}

/// A failure to bind. Its text keeps the words of stock Podman's errors, which scripts and API clients look for.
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
                match port_owner::find(self.transport, self.host) {
                    Some(owner) => write!(f, "(by {owner})")?,
                    None => write!(f, "(`ss -tulpn sport = {port}` shows by what)")?,
                }
                write!(f, "; free it, or publish another one")
            }
            (Some(libc::EACCES), Some(first)) if port < first => write!(
                f,
                "permission denied: cannot expose privileged port {port}; add \
                 'net.ipv4.ip_unprivileged_port_start={port}' to a file in /etc/sysctl.d (currently {first}) and run \
                 `sysctl --system`, or choose a larger port number (>= {first})"
            ),
            (Some(libc::EADDRNOTAVAIL), _) => write!(
                f,
                "cannot assign requested address: {address} is not an address of this host; give one that \
                 `ip address` lists, or none"
            ),
            (Some(libc::EAFNOSUPPORT), _) => write!(f, "this host has no IPv6; give an IPv4 address, or none"),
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

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use bypassd_core::ports::Mapping;
    use socket2::{Domain, Type};

    use super::*;

    fn open_at(transport: Transport, addresses: &[&str], port: u16) -> Result<Vec<Port>, BindError> {
        let mapping =
            |address: &&str| Mapping { host: SocketAddr::new(address.parse().unwrap(), port), container_port: 80 };
        open(
            &addresses.iter().map(mapping).map(|mapping| PublishedPort { transport, mapping }).collect::<Vec<_>>(),
            false,
        )
    }

    /// For each of three loopback addresses, the index of the port that accepts a client of it.
    fn accepting_ports(addresses: &[&str]) -> [Option<usize>; 3] {
        // This socket keeps the port number from other tests, but lets a listener share it.
        let reserved = Socket::new(Domain::IPV6, Type::STREAM, None).unwrap();
        reserved.set_reuse_address(true).unwrap();
        reserved.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)).into()).unwrap();
        let number = reserved.local_addr().unwrap().as_socket().unwrap().port();
        let ports = open_at(Transport::Tcp, addresses, number).unwrap();
        assert!(ports.iter().all(|port| port.socket.domain().unwrap() == Domain::IPV6));
        ["127.0.0.1", "127.0.0.2", "::1"].map(|address| {
            let _client = TcpStream::connect((address, number)).ok()?;
            (0..ports.len()).cycle().take(1_000_000).find(|&index| ports[index].socket.accept().is_ok())
        })
    }

    #[test]
    fn either_wildcard_serves_both_families() {
        assert_eq!([accepting_ports(&["0.0.0.0"]), accepting_ports(&["::"])], [[Some(0); 3]; 2]);
    }

    #[test]
    fn an_address_serves_only_itself() {
        assert_eq!(accepting_ports(&["127.0.0.2"]), [None, Some(0), None]);
        assert_eq!(accepting_ports(&["::1", "127.0.0.1"]), [Some(1), None, Some(0)]);
    }

    #[test]
    fn a_wildcard_leaves_the_other_family_to_its_own_mapping() {
        assert_eq!(accepting_ports(&["0.0.0.0", "::"]), [Some(0), Some(0), Some(1)]);
        assert_eq!(accepting_ports(&["::", "127.0.0.2"]), [None, Some(1), Some(0)]);
    }

    #[test]
    fn a_port_in_use_names_the_process() {
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let udp = open_at(Transport::Udp, &["127.0.0.1"], 0).unwrap();
        for (transport, port) in
            [(Transport::Tcp, tcp.local_addr().unwrap().port()), (Transport::Udp, udp[0].published.mapping.host.port())]
        {
            let text = open_at(transport, &["0.0.0.0"], port).unwrap_err().to_string();
            let start = format!("listen {} 0.0.0.0:{port}: bind: address already in use", transport.name());
            assert!(text.starts_with(&start) && text.contains(&format!(", pid {})", std::process::id())), "{text}");
        }
    }

    #[test]
    fn a_foreign_address_is_named() {
        let text = open_at(Transport::Tcp, &["192.0.2.77"], 0).unwrap_err().to_string();
        assert!(text.contains("cannot assign requested address: 192.0.2.77 is not an address of this host"), "{text}");
    }
}
