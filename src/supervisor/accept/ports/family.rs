//! Keeping a host port's address family that of the program's listener.
//!
//! An IPv4 client reaches an IPv6 listener as an `AF_INET6` socket, and an IPv4 one as `AF_INET`. Only a host listener
//! of the same family yields the right kind, and the two cannot listen side by side. So the host's is opened anew when
//! the program starts to listen, before which no client could have been served.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};

use bypassd_forward::bind::{self, BACKLOG, Transport};
use bypassd_ipc::protocol::ToHelper;
use bypassd_sys::sockaddr::{canonical, for_family};
use bypassd_sys::tcp::{self, local_address};
use socket2::Socket;

use super::Ports;
use super::door::HostPort;

/// Makes a host listener ready for use. It listens already, unless a daemon died while it was opening it anew.
pub(super) fn prepare(listener: &Socket) -> io::Result<()> {
    if local_address(listener)?.is_ipv4() {
        // Its sockets then tell on which interface they came in.
        tcp::set_int(listener, libc::IPPROTO_IP, libc::IP_PKTINFO, 1)?;
    }
    listener.listen(BACKLOG)
}

fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = bind::socket_at(Transport::Tcp, address, canonical(address).is_ipv6())?;
    prepare(&socket).map(|()| socket)
}

/// What is to take the place of `old`: one listener for IPv4 clients, and one for IPv6 if it had both.
fn successors(old: &Socket, ipv6: bool) -> Option<Vec<SocketAddr>> {
    let bound = local_address(old).ok().filter(|bound| bound.is_ipv6() != ipv6)?;
    match canonical(bound) {
        address @ SocketAddr::V4(_) => Some(vec![for_family(address, ipv6)]),
        address if address.ip().is_unspecified() && !old.only_v6().ok()? => {
            let wildcards: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
            Some(wildcards.map(|any| (any, address.port()).into()).into())
        }
        _ => None,
    }
}

/// The new listeners, and a copy of each for the helper.
fn reopen(old: &Socket, addresses: Vec<SocketAddr>) -> io::Result<(Vec<Socket>, Vec<Socket>)> {
    old.shutdown(Shutdown::Both)?;
    addresses.into_iter().map(|address| open(address).and_then(|new| Ok((new.try_clone()?, new)))).collect()
}

impl Ports {
    /// The program is about to listen for IPv4 clients on `port`, with an IPv6 socket or not. `watch` is as for
    /// [`Self::add`], and `unwatch` as for [`Self::close`].
    pub fn follow_family(
        &mut self,
        port: u16,
        ipv6: bool,
        watch: impl Fn(&Socket, usize) -> io::Result<()>,
        unwatch: impl Fn(&Socket),
    ) {
        let Some(door) = self.doors.get_mut(&port).filter(|_| self.hosts.ready) else { return };
        if door.has_backlog() {
            return;
        }
        let places: Vec<_> = self
            .hosts
            .places
            .iter()
            .enumerate()
            .filter(|(_, at)| at.0 == port)
            .map(|(place, at)| (place, at.1))
            .collect();
        for (place, index) in places {
            let old = &door.hosts[index].listener;
            let Some(addresses) = successors(old, ipv6) else { continue };
            let new_places = [place, self.hosts.places.len()];
            let watched = |new: &[Socket]| new.iter().zip(new_places).all(|(new, place)| watch(new, place).is_ok());
            let Some((new, copies)) = reopen(old, addresses).ok().filter(|(new, _)| watched(new)) else {
                let _ = old.listen(BACKLOG);
                continue;
            };
            unwatch(old);
            let mut new = new.into_iter().map(HostPort::new);
            door.hosts.splice(index..=index, new.next());
            for host in new {
                self.hosts.places.push((port, door.hosts.len()));
                door.hosts.push(host);
            }
            self.outbox.send(ToHelper::Reopened { place }, copies);
        }
        self.limit_segments();
    }
}
