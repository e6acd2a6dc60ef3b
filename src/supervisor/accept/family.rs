//! Reopens a published port's listener on the host in the address family of the program's listener.
//!
//! An IPv4 client reaches an IPv6 listener as an `AF_INET6` socket, and an IPv4 one as `AF_INET`. Only a host listener
//! of the same family yields the right kind, and the two cannot listen side by side. So the host's is opened anew when
//! the program starts to listen, before which no client could have been served.

use std::io;
use std::net::{Ipv4Addr, Shutdown, SocketAddr};

use bypassd_core::ports::Transport;
use bypassd_forward::bind::{self, BACKLOG};
use bypassd_sys::sockaddr::{canonical, for_family};
use bypassd_sys::tcp::{self, local_address};
use socket2::Socket;

/// Makes a host listener ready for use. A lent one listens already, unless a daemon died while it was reopening it.
pub(crate) fn listen(listener: &Socket) -> io::Result<()> {
    if local_address(listener)?.is_ipv4() {
        // Its clients' sockets then tell on which interface they came in.
        tcp::set_int(listener, libc::IPPROTO_IP, libc::IP_PKTINFO, 1)?;
    }
    listener.listen(BACKLOG)
}

/// Where to listen in place of `old`: one address for IPv4 clients, on a socket of this family, and one for IPv6 if it
/// took both. `None` if it takes no IPv4 clients.
pub(crate) fn split(old: &Socket, ipv6: bool) -> Option<Vec<SocketAddr>> {
    match canonical(local_address(old).ok()?) {
        address @ SocketAddr::V4(_) => Some(vec![for_family(address, ipv6)]),
        address if address.ip().is_unspecified() && !old.only_v6().ok()? => {
            Some(vec![for_family((Ipv4Addr::UNSPECIFIED, address.port()).into(), ipv6), address])
        }
        _ => None,
    }
}

/// Shuts `old` down. Gives the new listeners, and a copy of each for the port helper.
pub(crate) fn reopen(old: &Socket, addresses: Vec<SocketAddr>) -> io::Result<(Vec<Socket>, Vec<Socket>)> {
    old.shutdown(Shutdown::Both)?;
    let open = |address| {
        let new = bind::socket_at(Transport::Tcp, address, canonical(address).is_ipv6())?;
        listen(&new)?;
        Ok((new.try_clone()?, new))
    };
    addresses.into_iter().map(open).collect()
}
