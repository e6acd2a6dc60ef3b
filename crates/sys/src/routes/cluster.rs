//! The routes for a cluster's subnet. A container's lead to its gateway. Behind those, and behind the tunnel's,
//! `unreachable` ones keep packets from leaving the host any other way.

use std::io;

use bypassd_core::lease::TUNNEL_MTU;
use bypassd_core::record::Attachment;
use ipnet::IpNet;
use netlink_packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteMetric, RouteProtocol, RouteType};

use super::route_to;
use crate::netlink::{Netlink, encode};

/// High, so that the bridge's own route wins on a node that has leased the whole range.
const METRIC: u32 = 4096;

fn route(range: IpNet, kind: RouteType, metric: u32) -> RouteMessage {
    let mut route = route_to(range.network());
    (route.header.destination_prefix_length, route.header.table) = (range.prefix_len(), RouteHeader::RT_TABLE_MAIN);
    (route.header.protocol, route.header.kind) = (RouteProtocol::Static, kind);
    route.attributes.push(RouteAttribute::Priority(metric));
    route
}

/// A route that is there already, or gone already, is no error.
fn change(routes: &mut Netlink, kind: u16, route: &RouteMessage) -> io::Result<()> {
    match routes.set(kind, &encode(route)) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EEXIST | libc::ESRCH)) => Ok(()),
        done => done,
    }
}

/// These go with the container's interface. With the tunnel's MTU, no first datagram is lost to finding that out.
pub fn lead_to_gateway(routes: &mut Netlink, Attachment { network, gateways, .. }: &Attachment) -> io::Result<()> {
    let mtu = network.options.mtu.unwrap_or(u16::MAX).min(TUNNEL_MTU).into();
    network.options.cluster_subnet.iter().try_for_each(|&range| {
        let gateway = gateways.iter().find(|&one| range.contains(one)).ok_or(io::ErrorKind::NetworkUnreachable)?;
        let mut route = route(range, RouteType::Unicast, METRIC - 1);
        route.attributes.push(RouteAttribute::Gateway((*gateway).into()));
        route.attributes.push(RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)]));
        change(routes, libc::RTM_NEWROUTE, &route)
    })
}

/// `kind` is `RTM_NEWROUTE` or `RTM_DELROUTE`.
pub fn change_unreachable(routes: &mut Netlink, kind: u16, range: IpNet) -> io::Result<()> {
    change(routes, kind, &route(range, RouteType::Unreachable, METRIC))
}
