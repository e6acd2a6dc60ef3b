//! The start of a route netlink request.

use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::{RouteAttribute, RouteMessage};

pub(crate) fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

/// A route message with only its destination filled in.
pub(crate) fn route_to(destination: IpAddr) -> RouteMessage {
    let mut route = RouteMessage::default();
    route.header.address_family = family(destination);
    route.header.destination_prefix_length = IpNet::from(destination).prefix_len();
    route.attributes.push(RouteAttribute::Destination(destination.into()));
    route
}
