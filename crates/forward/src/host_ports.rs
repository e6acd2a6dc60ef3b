//! The relay for a network's `host_ports`. It takes, in Podman's namespace, what the network's containers send to those
//! ports of `host.containers.internal`, and passes it on to the host's loopback. It is a process of its own, to outlive
//! a restart of the daemon, and it ends with the network's bridge.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use bypassd_core::policy::LOOPBACK_INTERFACE;
use bypassd_core::ports::{Mapping, PublishedPort, Transport};
use bypassd_ipc::files::listen_at;
use bypassd_ipc::protocol::{Channel, HelperAnswer, HostPorts};
use bypassd_sys::listeners::ListenerTable;
use bypassd_sys::netlink::Netlink;
use bypassd_sys::netns::NetNs;
use bypassd_sys::routes::Routes;
use bypassd_sys::spares::new_socket;
use socket2::{Socket, Type};

use crate::bind::Port;
use crate::dial::{Client, Dial, Dialled};
use crate::transparent::{self, Delivery};
use crate::{FIRST_FREE_TOKEN, Service, Tally};

const LINKS: u64 = FIRST_FREE_TOKEN;
const DAEMON: u64 = LINKS + 1;

/// Finds servers on the loopback of the namespace in which it was opened.
pub struct Loopback(ListenerTable);

impl Loopback {
    pub fn open() -> io::Result<Self> {
        ListenerTable::open().map(Self)
    }

    /// `127.0.0.1`, unless only `::1` has a server, as with some that are told to listen on `localhost`.
    pub fn server(&mut self, transport: Transport, port: u16) -> SocketAddr {
        let both = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].map(|ip| SocketAddr::new(ip, port));
        both.into_iter().find(|&address| self.0.takes(transport, address, LOOPBACK_INTERFACE)).unwrap_or(both[0])
    }
}

impl Dial for Loopback {
    fn dial(&mut self, client: &Client) -> io::Result<Dialled> {
        let server = self.server(client.transport, client.port);
        Dialled::start(new_socket(client.transport, server.is_ipv6())?, client.transport, server)
    }
}

struct Relay {
    service: Service,
    control: Socket,
    routes: Routes,
    links: Netlink,
    bridge: u32,
}

impl Relay {
    fn open(given: &HostPorts, podman: OwnedFd) -> io::Result<Self> {
        let mut service = Service::new(Arc::new(Mutex::new(Loopback::open()?)), Tally::new()?)?;
        let (routes, links, bridge, ports) = NetNs::new(podman)?.enter(|| {
            let (links, mut routes) =
                (Netlink::subscribe(libc::NETLINK_ROUTE, &[libc::RTNLGRP_LINK])?, Routes::open()?);
            let bridge = routes.link_named(&given.bridge).ok_or(io::ErrorKind::NotFound)?.index;
            Delivery::open()?.ensure()?;
            let open = |(transport, port)| {
                let mapping = Mapping { host: (given.address, port).into(), container_port: port };
                let socket = transparent::listener(transport, mapping.host, Some(bridge))?.into();
                Ok(Port { published: PublishedPort { transport, mapping }, socket, for_containers: true })
            };
            let each = given.ports.iter().flat_map(|&port| [(Transport::Tcp, port), (Transport::Udp, port)]);
            Ok((routes, links, bridge, each.map(open).collect::<io::Result<Vec<_>>>()?))
        })?;
        ports.into_iter().try_for_each(|port| service.open(port))?;
        let control = listen_at(&given.socket, Type::SEQPACKET.nonblocking())?;
        service.watch(&links, LINKS).and_then(|()| service.watch(&control, DAEMON))?;
        Ok(Self { service, control, routes, links, bridge })
    }

    fn run(mut self, given: &HostPorts) -> io::Result<()> {
        // The daemon sends nothing. It starts another relay when this connection closes.
        let mut _daemon = None;
        loop {
            for token in self.service.turn(None)? {
                if token == DAEMON {
                    _daemon = std::iter::from_fn(|| self.service.accept(&self.control)).last().or(_daemon);
                } else if self.links.drain(|kind, _| kind == libc::RTM_DELLINK)
                    && self.routes.link_at(self.bridge).is_none()
                {
                    return std::fs::remove_file(&given.socket);
                }
            }
        }
    }
}

/// The process's main loop. Its standard input is a channel from the daemon.
pub fn serve() -> io::Result<()> {
    nix::sys::prctl::set_name(c"bypassd-relay")?;
    let channel = Channel::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (given, mut fds): (HostPorts, _) = channel.receive()?;
    let relay = Relay::open(&given, fds.pop().ok_or(io::ErrorKind::InvalidInput)?);
    channel.send_large(
        &relay.as_ref().map_or_else(|error| HelperAnswer::Error(error.to_string()), |_| HelperAnswer::Ready),
    )?;
    relay?.run(&given)
}
