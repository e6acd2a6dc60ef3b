//! Host sockets that stand in for a container's: making, marking and finding them.

mod census;
mod label;
mod settings;
mod spares;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use socket2::{Domain, Socket, Type};

pub use census::{Held, census};
pub use label::{Label, Way};
pub use settings::{Defaults, Purpose, Settings};
pub use spares::Spares;

use crate::sys::tcp;

/// A non-blocking TCP socket in the calling thread's namespace.
pub fn tcp_socket(ipv6: bool) -> io::Result<Socket> {
    Socket::new(if ipv6 { Domain::IPV6 } else { Domain::IPV4 }, Type::STREAM.nonblocking(), None)
}

/// A host socket that is bound to one interface, which no container can undo. Only these enter a container.
#[derive(Debug)]
pub struct PinnedSocket(Socket);

impl PinnedSocket {
    /// Gives the socket back if it cannot be pinned.
    pub fn new(socket: Socket, interface: u32, label: Label, addresses: &[IpAddr]) -> Result<Self, Socket> {
        // An earlier daemon may have pinned it, and that cannot be done twice.
        let pin =
            || tcp::bind_to_interface(&socket, interface).is_ok() || tcp::interface(&socket).ok() == Some(interface);
        let pinned = interface != 0 && label.write(&socket, addresses).is_ok() && pin();
        if pinned { Ok(Self(socket)) } else { Err(socket) }
    }

    pub fn relabel(&self, label: Label, addresses: &[IpAddr]) -> io::Result<()> {
        label.write(&self.0, addresses)
    }

    pub fn socket(&self) -> &Socket {
        &self.0
    }

    pub fn into_socket(self) -> Socket {
        self.0
    }
}

impl AsFd for PinnedSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether a socket of the host's namespace is one of ours, rather than one that the user passed in on purpose,
/// as with socket activation. This rests on the pin, since a program can change everything else.
pub fn is_ours(socket: &Socket) -> bool {
    tcp::interface(socket).is_ok_and(|index| index != 0) && is_tcp(socket)
}

pub fn is_tcp(socket: &Socket) -> bool {
    tcp::get_int(socket, libc::SOL_SOCKET, libc::SO_PROTOCOL).is_ok_and(|protocol| protocol == libc::IPPROTO_TCP)
}

pub fn local_address(socket: &Socket) -> io::Result<SocketAddr> {
    socket.local_addr()?.as_socket().ok_or_else(|| io::Error::from_raw_os_error(libc::EAFNOSUPPORT))
}
