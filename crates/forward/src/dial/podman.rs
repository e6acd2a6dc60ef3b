//! Podman's rootless namespace, as the place from which clients reach a container over its bridge.

use std::fs::File;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bypassd_core::policy::{Hop, by_address};
use bypassd_core::ports::{PublishedPort, Transport};
use bypassd_sys::netns::NetNs;
use bypassd_sys::routes::{Query, Routes};
use bypassd_sys::spares::Spares;
use netlink_packet_route::link::InfoKind;
use socket2::Socket;

use crate::bind::{self, Port};
use crate::transparent::{self, Delivery};

pub(super) struct Podman {
    inode: u64,
    namespace: NetNs,
    routes: Routes,
    delivery: Delivery,
    spares: Spares,
}

impl Podman {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let (inode, namespace) = (file.metadata()?.ino(), NetNs::new(file.into())?);
        let (routes, delivery) = namespace.enter(|| Ok((Routes::open()?, Delivery::open()?)))?;
        Ok(Self { inode, namespace, routes, delivery, spares: Spares::default() })
    }

    pub(super) fn inode(&self) -> u64 {
        self.inode
    }

    /// Whether a transparent socket here reaches `server`, and gets the replies that it sends to `gateway`.
    pub(super) fn serves(&mut self, server: IpAddr, gateway: IpAddr) -> bool {
        matches!(self.routes.lookup(gateway, Query::default()), Hop::Local)
            && matches!(self.routes.lookup(server, Query::default()), Hop::Out(next) if next.direct)
            && self.delivery.ensure().is_ok()
    }

    pub(super) fn socket(&mut self, transport: Transport, ipv6: bool) -> io::Result<Socket> {
        self.spares.take(&self.namespace, transport, ipv6)
    }

    /// Whether containers behind this interface may leave their network.
    pub(super) fn lets_out(&mut self, interface: u32) -> bool {
        self.routes.link_at(interface).is_some_and(|link| link.forwards)
    }

    /// pasta gives this namespace the host's addresses, so what a container sends to one never gets to the host. This
    /// opens the ports here too, as far as it can.
    pub(super) fn open_ports(&mut self, ports: &[PublishedPort], host: &mut Routes) -> Vec<Port> {
        let mut addresses = self.routes.addresses().unwrap_or_default();
        addresses.retain(|&(own, interface)| {
            by_address(own.addr()).is_none()
                && self.routes.link_at(interface).is_some_and(|link| link.kind == Some(InfoKind::Tun))
                && matches!(host.lookup(own.addr(), Query::default()), Hop::Local)
        });
        if ports.is_empty() || self.delivery.ensure().is_err() {
            return Vec::new();
        }
        let is_dual_stack = bind::is_dual_stack(ports);
        let open = |(&published, address): (&PublishedPort, IpAddr)| {
            let given = published.mapping.host;
            let is_any =
                given.ip().is_unspecified() && (given.is_ipv4() == address.is_ipv4() || is_dual_stack(&published));
            let at = (is_any || given.ip() == address).then(|| SocketAddr::new(address, given.port()))?;
            let socket = transparent::listener(published.transport, at, None).ok()?;
            Some(Port { published, socket: socket.into(), for_containers: true })
        };
        let each = ports.iter().flat_map(|port| addresses.iter().map(move |own| (port, own.0.addr())));
        self.namespace.enter(|| Ok(each.filter_map(open).collect())).unwrap_or_default()
    }
}
