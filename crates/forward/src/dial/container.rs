//! Dials a container's servers, so that a client from another machine keeps its address, or gets a stand-in for it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use bypassd_core::policy::{Hop, by_address};
use bypassd_core::ports::{PublishedPort, Transport};
use bypassd_core::stand_in;
use bypassd_ipc::protocol::Site;
use bypassd_sys::netns::NetNs;
use bypassd_sys::routes::{Query, Routes};
use bypassd_sys::tcp;
use ipnet::IpNet;
use socket2::Socket;

use super::inside::{Inside, Reply};
use super::podman::Podman;
use super::{Client, Dial, Dialled, Origin};
use crate::bind::Port;

/// Where a transparent socket is made.
enum Place {
    Podman,
    /// In the container, with a rule for the replies to this range, or for all that have no route.
    Inside(Option<IpNet>),
}

pub struct Container {
    site: Site,
    host: Routes,
    inside: Inside,
    podman: Option<Podman>,
    /// The address that Podman has chosen for the ports.
    target: Option<IpAddr>,
}

impl Container {
    /// The calling thread must be in the host's namespace. Call [`Self::refresh`] next.
    pub fn open(site: Site, netns: OwnedFd, target: Option<IpAddr>) -> io::Result<Self> {
        Ok(Self { site, host: Routes::open()?, inside: Inside::open(NetNs::new(netns)?)?, podman: None, target })
    }

    /// Turns readable when it is time for [`Self::refresh`].
    pub fn events(&self) -> BorrowedFd<'_> {
        self.inside.events().as_fd()
    }

    pub fn retarget(&mut self, target: Option<IpAddr>) {
        self.target = target;
    }

    /// Follows a change to the container's networks. Gives whether earlier sockets may lead nowhere now.
    pub fn refresh(&mut self) -> bool {
        let moved = self.inside.refresh(self.target);
        let podman = Podman::open(&self.site.podman_netns).ok();
        let is_new = podman.as_ref().map(Podman::inode) != self.podman.as_ref().map(Podman::inode);
        if is_new {
            self.podman = podman;
        }
        moved || is_new
    }

    /// The sockets by which containers reach these ports at the host's own address.
    pub fn open_for_containers(&mut self, ports: &[PublishedPort]) -> Vec<Port> {
        self.podman.as_mut().map(|podman| podman.open_ports(ports, &mut self.host)).unwrap_or_default()
    }

    /// Removes the routing rules for ports that are not published, once unused. Gives whether any such are left.
    pub fn sweep(&mut self, published: &[PublishedPort]) -> bool {
        self.inside
            .remove_rules(|from| !published.iter().any(|port| (port.transport, port.mapping.container_port) == from))
    }

    fn is_from_this_host(&mut self, client: &Client) -> io::Result<bool> {
        Ok(match client.origin {
            Origin::HostPort => matches!(self.host.lookup(client.peer.ip(), Query::default()), Hop::Local),
            Origin::Bridge(interface) if self.podman.as_mut().is_some_and(|podman| podman.lets_out(interface)) => true,
            Origin::Bridge(_) => return Err(io::ErrorKind::ConnectionRefused.into()),
            Origin::Neighbour(_) => true,
            Origin::Node(_) => false,
        })
    }

    /// The address at which the client's server listens. The client's own family is preferred, so that its address can
    /// be shown. As on the host, an IPv4 client from outside does not reach a server that has declined IPv4.
    fn server(&mut self, client: &Client, is_local: bool) -> io::Result<SocketAddr> {
        if let Origin::Neighbour(address) | Origin::Node(address) = client.origin {
            return Ok((address, client.port).into());
        }
        let [ipv4, ipv6] = [false, true].map(|ipv6| self.inside.addresses(ipv6));
        // If no socket is found, the container may still redirect the port.
        let usual = *ipv4.iter().chain(&ipv6).next().ok_or(io::ErrorKind::NetworkUnreachable)?;
        let choices = match (is_local, client.peer.is_ipv6()) {
            (true, _) => [ipv4, ipv6].concat(),
            (false, true) => [ipv6, ipv4].concat(),
            (false, false) => ipv4,
        };
        let found = choices.into_iter().find(|&own| {
            self.inside.has_server(client.transport, own, client.port) && self.inside.provide(own.address).is_ok()
        });
        Ok((found.unwrap_or(usual).address, client.port).into())
    }

    /// The address to show for a client from another machine, and where a socket with that gets its replies.
    fn source(&mut self, client: &Client, server: SocketAddr) -> io::Result<(IpAddr, Place)> {
        let (real, stand_in) = (client.peer.ip(), stand_in::of(client.peer.ip(), &self.site.key, server.is_ipv6()));
        if let Origin::Node(_) = client.origin {
            return Ok((real, Place::Inside(Some(real.into()))));
        }
        let can_show =
            real.is_ipv6() == server.is_ipv6() && by_address(real).is_none() && !self.inside.is_on_link(real);
        let mut reply = |to| self.inside.reply(client.transport, server, (to, client.peer.port()).into());
        let mut comes_back = |gateway| self.podman.as_mut().is_some_and(|podman| podman.serves(server.ip(), gateway));
        let to_real = can_show.then(|| reply(real));
        match to_real {
            Some(Reply::Via(gateway)) if comes_back(gateway) => return Ok((real, Place::Podman)),
            Some(Reply::Stays) => return Ok((real, Place::Inside(None))),
            _ => {}
        }
        match reply(stand_in) {
            // A route that rejects this client but not all is a ban.
            other if to_real == Some(Reply::Rejected) && other != Reply::Rejected => {
                Err(io::ErrorKind::HostUnreachable.into())
            }
            Reply::Via(gateway) if comes_back(gateway) => Ok((stand_in, Place::Podman)),
            _ => Ok((stand_in, Place::Inside(Some(stand_in::range(server.is_ipv6()))))),
        }
    }

    fn socket(&mut self, place: &Place, transport: Transport, ipv6: bool) -> io::Result<Socket> {
        match (place, &mut self.podman) {
            (Place::Podman, Some(podman)) => podman.socket(transport, ipv6),
            _ => self.inside.socket(transport, ipv6),
        }
    }
}

impl Dial for Container {
    fn dial(&mut self, client: &Client) -> io::Result<Dialled> {
        let (transport, is_local) = (client.transport, self.is_from_this_host(client)?);
        let server = self.server(client, is_local)?;
        if is_local {
            return Dialled::start(self.inside.socket(transport, server.is_ipv6())?, transport, server);
        }
        let (source, place) = self.source(client, server)?;
        let rule: Option<Arc<()>> = match place {
            Place::Inside(to) => Some(self.inside.keep_replies(transport, server, to)?),
            Place::Podman => None,
        };
        let mut from_port = |port: u16| {
            let socket = self.socket(&place, transport, server.is_ipv6())?;
            tcp::make_transparent(&socket, server.is_ipv6()).and_then(|()| socket.set_reuse_address(port != 0))?;
            tcp::set_int(&socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)?;
            socket.bind(&SocketAddr::new(source, port).into())?;
            Dialled::start(socket, transport, server)
        };
        // One port of a client's can be in use for two of the host's that lead to the same server.
        let dialled = match from_port(if client.keeps_port { client.peer.port() } else { 0 }) {
            Err(error) if matches!(error.kind(), io::ErrorKind::AddrInUse | io::ErrorKind::AddrNotAvailable) => {
                from_port(0)
            }
            dialled => dialled,
        };
        Ok(Dialled { crosses_bridge: rule.is_none(), rule, ..dialled? })
    }
}
