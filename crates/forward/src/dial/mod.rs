//! Making the socket that leads to a server, for a client that is to be relayed.

mod container;
mod inside;
mod podman;
mod screen;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use bypassd_core::policy::Reason;
use bypassd_core::ports::Transport;
use bypassd_sys::tcp::{self, local_address};
use socket2::Socket;

pub use container::Container;
pub use screen::Screen;

/// Where a client has come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Through a port of the host's: from another machine, or from the host itself.
    HostPort,
    /// From a container, through a socket in Podman's namespace. It came in on this interface there.
    Bridge(u32),
    /// From a container on this host, which connected to this address.
    Neighbour(IpAddr),
    /// The same for a container on another host.
    Node(IpAddr),
}

#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub transport: Transport,
    /// Never IPv4-mapped.
    pub peer: SocketAddr,
    pub origin: Origin,
    /// The server's port.
    pub port: u16,
    pub reason: Reason,
    /// The daemon has counted it.
    pub is_counted: bool,
    /// The server may be shown the client's own port.
    pub keeps_port: bool,
}

/// A non-blocking socket that has started to connect.
pub struct Dialled {
    pub socket: Socket,
    pub shown: SocketAddr,
    pub server: SocketAddr,
    /// Its packets cross the container's interface, and are counted there.
    pub crosses_bridge: bool,
    /// Keeps the routing rule that its replies need.
    pub rule: Option<Arc<()>>,
}

impl Dialled {
    pub(crate) fn start(socket: Socket, transport: Transport, server: SocketAddr) -> io::Result<Self> {
        if transport == Transport::Tcp {
            // Nothing congests inside one host, and BBR's pacing, once begun, costs a quarter of a transfer's CPU time.
            let _ = socket.set_tcp_congestion(b"reno");
        }
        tcp::start(&socket, server)?;
        let shown = local_address(&socket)?;
        // With no server, the kernel may pick its port as the source, and connect the socket to itself.
        if shown == server {
            tcp::reset(socket);
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(Self { socket, shown, server, crosses_bridge: false, rule: None })
    }
}

pub trait Dial: Send {
    fn dial(&mut self, client: &Client) -> io::Result<Dialled>;
}

/// The TCP relay and the thread for UDP share one.
pub type SharedDial = Arc<Mutex<dyn Dial>>;

/// Takes every client to one address of the caller's own namespace.
#[cfg(test)]
pub(crate) struct Fixed(pub(crate) IpAddr);

#[cfg(test)]
impl Dial for Fixed {
    fn dial(&mut self, client: &Client) -> io::Result<Dialled> {
        let socket = bypassd_sys::spares::new_socket(client.transport, self.0.is_ipv6())?;
        Dialled::start(socket, client.transport, (self.0, client.port).into())
    }
}
