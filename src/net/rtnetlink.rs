//! Route netlink messages: the start of a request, and lazy reading of a reply.
//!
//! `netlink-packet-route` parses a message whole, and refuses it for one attribute that it finds odd, such as an
//! interface alias that is not UTF-8. That would stop all switching, or hide a rule that forbids it. So we parse only
//! the fixed header, whose layout cannot change, and the few attributes that we need.

use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{DecodeError, Emitable, NlaBuffer, NlasIterator};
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

/// The `parse` function of a header or of an attribute's value.
pub(crate) type Parser<T> = fn(&[u8]) -> Result<T, DecodeError>;

#[derive(Clone, Copy)]
pub(crate) struct Attributes<'a>(&'a [u8]);

pub(crate) fn split<H: Emitable>(body: &[u8], parse: Parser<H>) -> Option<(H, Attributes<'_>)> {
    let header = parse(body).ok()?;
    let attributes = Attributes(body.get(header.buffer_len()..)?);
    Some((header, attributes))
}

impl<'a> Attributes<'a> {
    fn find(self, kind: u16) -> Option<NlaBuffer<&'a [u8]>> {
        NlasIterator::new(self.0).flatten().find(|attribute| attribute.kind() == kind)
    }

    /// Whether there is an attribute of one of these kinds, whatever its value.
    pub(crate) fn has_any(self, kinds: &[u16]) -> bool {
        kinds.iter().any(|&kind| self.find(kind).is_some())
    }

    /// The value of an attribute, unless it is missing or malformed.
    pub(crate) fn get<T>(self, kind: u16, parse: Parser<T>) -> Option<T> {
        parse(self.find(kind)?.value()).ok()
    }

    pub(crate) fn get_nested<T>(self, outer: u16, kind: u16, parse: Parser<T>) -> Option<T> {
        Attributes(self.find(outer)?.value()).get(kind, parse)
    }
}
