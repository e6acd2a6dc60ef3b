//! The tunnel's end in Podman's namespace: a TUN device, a route to it for each peer's lease, and a table.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;

use bypassd_core::lease::TUNNEL_MTU;
use bypassd_core::nftables::own;
use bypassd_sys::netlink::{Netlink, encode};
use bypassd_sys::netns::NetNs;
use bypassd_sys::routes::route_to;
use bypassd_sys::tun;
use ipnet::IpNet;
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::route::{RouteAttribute, RouteProtocol, RouteType};
use nix::net::if_::if_nametoindex;

use crate::protocol::Config;

const QUEUE_LENGTH: u32 = 4096;

/// Dropping it removes the table. The device and its routes go with its file.
pub(crate) struct Device {
    index: u32,
    routes: Netlink,
    nftables: Netlink,
    table: bypassd_core::nftables::NewTable,
    routed: BTreeSet<IpNet>,
}

impl Device {
    pub(crate) fn open(podman: &NetNs, Config { device, bridge, .. }: &Config) -> io::Result<(Self, File)> {
        podman.enter(|| {
            let (mut routes, mut nftables) =
                (Netlink::open(libc::NETLINK_ROUTE)?, Netlink::open(libc::NETLINK_NETFILTER)?);
            let (file, mut link, table) = (tun::open(device)?, LinkMessage::default(), own::tunnel(device, bridge));
            nftables.commit(&table.replacement())?;
            let index = if_nametoindex(device.as_str())?;
            (link.header.index, link.header.flags, link.header.change_mask) = (index, LinkFlags::Up, LinkFlags::Up);
            link.attributes = vec![LinkAttribute::Mtu(TUNNEL_MTU.into()), LinkAttribute::TxQueueLen(QUEUE_LENGTH)];
            routes.set(libc::RTM_SETLINK, &encode(&link))?;
            Ok((Self { index, routes, nftables, table, routed: BTreeSet::new() }, file))
        })
    }

    /// The rest of the cluster's subnet stays unreachable.
    pub(crate) fn route(&mut self, leases: BTreeSet<IpNet>) -> io::Result<()> {
        let mut result = Ok(());
        for lease in self.routed.symmetric_difference(&leases) {
            let mut route = route_to(lease.network());
            (route.header.destination_prefix_length, route.header.kind) = (lease.prefix_len(), RouteType::Unicast);
            // Supervisors take any other protocol for a user's change, and check all open connections.
            route.header.protocol = RouteProtocol::Kernel;
            route.attributes.push(RouteAttribute::Oif(self.index));
            let kind = if leases.contains(lease) { libc::RTM_NEWROUTE } else { libc::RTM_DELROUTE };
            result = result.and(self.routes.set(kind, &encode(&route)));
        }
        self.routed = leases;
        result
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let _ = self.nftables.commit(&self.table.removal());
    }
}
