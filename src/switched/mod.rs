//! Host sockets that stand in for a container's: making, marking and finding them.

mod census;
mod guard;
mod label;
pub mod seal;
mod settings;
mod spares;

use std::io;
use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};

pub use census::{Connection, Held, census};
pub use guard::{Guard, is_pinned};
pub use label::{Label, Labels, Way};
pub use seal::Seal;
pub use settings::{Defaults, Purpose, Settings};
pub use spares::Spares;

use crate::sys::tcp;

/// A non-blocking TCP socket in the calling thread's namespace.
pub fn tcp_socket(ipv6: bool) -> io::Result<Socket> {
    Socket::new(if ipv6 { Domain::IPV6 } else { Domain::IPV4 }, Type::STREAM.nonblocking(), None)
}

pub fn is_tcp(socket: &Socket) -> bool {
    tcp::get_int(socket, libc::SOL_SOCKET, libc::SO_PROTOCOL).is_ok_and(|protocol| protocol == libc::IPPROTO_TCP)
}

pub fn local_address(socket: &Socket) -> io::Result<SocketAddr> {
    socket.local_addr()?.as_socket().ok_or_else(|| io::Error::from_raw_os_error(libc::EAFNOSUPPORT))
}
