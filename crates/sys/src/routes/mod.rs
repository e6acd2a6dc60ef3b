//! Queries over route netlink about one network namespace: its routes, routing rules, links, addresses and qdiscs.
//!
//! `netlink-packet-route` parses a message whole, and refuses it for one attribute that it finds odd, such as an
//! interface alias that is not UTF-8. That would stop all switching, or hide a rule that forbids it. So we parse only
//! the fixed header, whose layout cannot change, and the few attributes that we need.

mod change;
pub mod cluster;

use std::io;
use std::net::IpAddr;

use bypassd_core::netlink::Attributes;
use bypassd_core::policy::Hop;
use bypassd_core::ports::Transport;
use ipnet::IpNet;
use netlink_packet_core::{DecodeError, Emitable, parse_ip};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::AddressHeader;
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkHeader, LinkLayerType, LinkMessage};
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteProtocol, RouteType};
use netlink_packet_route::rule::RuleHeader;
use netlink_packet_route::tc::{TcHandle, TcHeader};

use crate::netlink::{Netlink, encode, unless_unsupported};

pub use change::{OWN_TABLE, RoutingRule};

/// `FRA_UID_RANGE`, `FRA_SPORT_RANGE`, `FRA_DSCP` and `FRA_FLOWLABEL`: a rule's selectors that a [`Query`] lacks.
const UNQUERIED_SELECTORS: [u16; 4] = [20, 23, 25, 26];
/// `FRA_FWMARK` and `FRA_FWMASK`.
const MARK_SELECTORS: [u16; 2] = [10, 16];
const FRA_TABLE: u16 = 15;
const IFLA_INET_CONF: u16 = 1;

/// The multicast groups that announce a change to what [`Routes`] reads.
const EVENT_GROUPS: [u32; 10] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_TC,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV6_NETCONF,
];

/// Opens a socket that turns readable when a query about the calling thread's namespace may get a new answer.
pub fn subscribe() -> io::Result<Netlink> {
    Netlink::subscribe(libc::NETLINK_ROUTE, &EVENT_GROUPS)
}

/// Opens a socket that turns readable when the calling thread's namespace gains or loses an address or a route.
pub fn subscribe_to_addresses_and_routes() -> io::Result<Netlink> {
    use libc::{RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV6_IFADDR, RTNLGRP_IPV6_ROUTE};
    let groups = [RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV6_IFADDR, RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV6_ROUTE];
    Netlink::subscribe(libc::NETLINK_ROUTE, &groups)
}

pub fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

/// A route message with only its destination filled in.
pub fn route_to(destination: IpAddr) -> RouteMessage {
    let mut route = RouteMessage::default();
    route.header.address_family = family(destination);
    route.header.destination_prefix_length = IpNet::from(destination).prefix_len();
    route.attributes.push(RouteAttribute::Destination(destination.into()));
    route
}

/// An address for lookups, of the same family as `like`, that only a default route leads to. Nothing is sent there.
pub fn via_default_route(like: IpAddr) -> IpAddr {
    match like {
        IpAddr::V4(_) => [192, 0, 2, 1].into(),
        IpAddr::V6(_) => [0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1].into(),
    }
}

fn is_own_rule(rule: Attributes<'_>) -> bool {
    rule.word(FRA_TABLE) == Some(OWN_TABLE.to_ne_bytes())
}

/// The `parse` function of a message's header.
type Parser<H> = fn(&[u8]) -> Result<H, DecodeError>;

fn split<H: Emitable>(body: &[u8], parse: Parser<H>) -> Option<(H, Attributes<'_>)> {
    let header = parse(body).ok()?;
    let attributes = Attributes::after(body, header.buffer_len());
    Some((header, attributes))
}

fn ip(attributes: Attributes<'_>, kind: u16) -> Option<IpAddr> {
    parse_ip(attributes.get(kind)?).ok()
}

/// The qdiscs that the kernel attaches by default have no handle.
fn is_user_qdisc(qdisc: TcHeader) -> bool {
    qdisc.handle != TcHandle::UNSPEC
}

/// Whether an event in Podman's namespace is more than the side effect of a container's start or stop.
pub fn is_user_change(kind: u16, body: &[u8]) -> bool {
    match kind {
        libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
            !RouteHeader::parse(body).is_ok_and(|route| route.protocol == RouteProtocol::Kernel)
        }
        libc::RTM_NEWRULE | libc::RTM_DELRULE => true,
        libc::RTM_NEWQDISC | libc::RTM_DELQDISC => TcHeader::parse(body).ok().is_none_or(is_user_qdisc),
        _ => false,
    }
}

/// What a route lookup knows of a packet, besides its destination address.
#[derive(Clone, Copy, Default)]
pub struct Query {
    pub source: Option<IpAddr>,
    /// The destination port, or 0.
    pub port: u16,
    /// The protocol and the source port. Without them, it is TCP from any port.
    pub from: Option<(Transport, u16)>,
    /// The interface from which the segment is being forwarded. Without one, it is sent locally.
    pub input: Option<u32>,
    /// The interface that the sending socket is bound to.
    pub output: Option<u32>,
}

/// The result of a route lookup that leads out of the namespace.
#[derive(Clone, Copy, Debug)]
pub struct NextHop {
    pub interface: u32,
    pub gateway: Option<IpAddr>,
    /// The destination is on the link, with no gateway of either family.
    pub direct: bool,
    pub source: Option<IpAddr>,
}

#[derive(Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// `None` for a physical device.
    pub kind: Option<InfoKind>,
    pub ethernet: bool,
    /// For a veth device, the index of its other end, in that end's namespace.
    pub peer: Option<u32>,
    /// IPv4 packets that come in on it may go on. netavark turns that off for an `--internal` network's bridge.
    pub forwards: bool,
}

fn link_kind(link: Attributes<'_>) -> Option<InfoKind> {
    Some(link.nested(libc::IFLA_LINKINFO).text(libc::IFLA_INFO_KIND)).filter(|kind| !kind.is_empty()).map(Into::into)
}

fn parse_link(body: &[u8]) -> Option<Link> {
    let (header, attributes) = split(body, LinkHeader::parse)?;
    let ipv4 = attributes.nested(libc::IFLA_AF_SPEC).nested(libc::AF_INET as u16);
    Some(Link {
        index: header.index,
        name: attributes.text(libc::IFLA_IFNAME).into(),
        kind: link_kind(attributes),
        ethernet: header.link_layer_type == LinkLayerType::Ether,
        peer: attributes.word(libc::IFLA_LINK).map(u32::from_ne_bytes),
        forwards: ipv4.word(IFLA_INET_CONF).is_some_and(|first| first != [0; 4]),
    })
}

/// Answers for the namespace in which it was opened.
#[derive(Debug)]
pub struct Routes(Netlink);

impl Routes {
    pub fn open() -> io::Result<Self> {
        Netlink::open(libc::NETLINK_ROUTE).map(Self)
    }

    /// A broken header is an error, because that object might be the one that forbids switching.
    fn dump<H: Emitable>(
        &mut self,
        kind: u16,
        request: H,
        parse: Parser<H>,
        mut each: impl FnMut(H, Attributes<'_>),
    ) -> io::Result<()> {
        let mut result = Ok(());
        self.0.dump(kind, &encode(&request), |body| match split(body, parse) {
            Some((header, attributes)) => each(header, attributes),
            None => result = Err(io::ErrorKind::InvalidData.into()),
        })?;
        result
    }

    fn get_route(&mut self, to: IpAddr, query: Query, flags: RouteFlags) -> io::Result<Vec<u8>> {
        let mut request = route_to(to);
        request.header.flags = flags;
        request.header.source_prefix_length = query.source.map_or(0, |_| request.header.destination_prefix_length);
        let (transport, from) = query.from.unwrap_or((Transport::Tcp, 0));
        request.attributes.push(RouteAttribute::IpProto(transport.number()));
        request.attributes.extend([RouteAttribute::Sport(from), RouteAttribute::Dport(query.port)]);
        request.attributes.extend(query.source.map(|source| RouteAttribute::Source(source.into())));
        request.attributes.extend(query.input.map(RouteAttribute::Iif));
        request.attributes.extend(query.output.map(RouteAttribute::Oif));
        self.0.get(libc::RTM_GETROUTE, &encode(&request))
    }

    /// Whether the route has several next hops, of which each connection's ports pick one.
    pub fn is_multipath(&mut self, to: IpAddr, query: Query) -> bool {
        self.get_route(to, query, RouteFlags::FibMatch).is_ok_and(|reply| {
            split(&reply, RouteHeader::parse).is_none_or(|(_, route)| route.has_any(&[libc::RTA_MULTIPATH]))
        })
    }

    /// Where a packet would go. A lookup that fails, for whatever reason, leads nowhere.
    pub fn lookup(&mut self, to: IpAddr, query: Query) -> Hop<NextHop> {
        self.try_lookup(to, query).unwrap_or(Hop::Nowhere)
    }

    /// Fails as sending would: with `ENETUNREACH` if there is no route, and otherwise by a route that rejects it.
    pub fn try_lookup(&mut self, to: IpAddr, query: Query) -> io::Result<Hop<NextHop>> {
        let reply = self.get_route(to, query, RouteFlags::empty())?;
        let (header, route) = split(&reply, RouteHeader::parse).ok_or(io::ErrorKind::InvalidData)?;
        Ok(match (header.kind, route.word(libc::RTA_OIF).map(u32::from_ne_bytes)) {
            (RouteType::Local | RouteType::Anycast, _) => Hop::Local,
            (RouteType::Unicast, Some(interface)) if !route.has_any(&[libc::RTA_ENCAP]) => Hop::Out(NextHop {
                interface,
                gateway: ip(route, libc::RTA_GATEWAY),
                direct: !route.has_any(&[libc::RTA_GATEWAY, libc::RTA_VIA]),
                source: query.source.or_else(|| ip(route, libc::RTA_PREFSRC)),
            }),
            _ => Hop::Nowhere,
        })
    }

    /// The source address that the kernel would choose for `to`, on a route of any type.
    pub fn preferred_source(&mut self, to: IpAddr) -> Option<IpAddr> {
        let reply = self.0.get(libc::RTM_GETROUTE, &encode(&route_to(to))).ok()?;
        ip(split(&reply, RouteHeader::parse)?.1, libc::RTA_PREFSRC)
    }

    /// Whether `to`, which is in `range`, is rejected by the range's `unreachable` route and by no other, in any table.
    pub fn is_rejected_only_by(&mut self, range: IpNet, to: IpAddr) -> bool {
        let (mut found, mut others) = (false, false);
        let request = RouteHeader { address_family: family(to), ..RouteHeader::default() };
        let dumped = self.dump(libc::RTM_GETROUTE, request, RouteHeader::parse, |header, route| {
            let rejects = matches!(header.kind, RouteType::Unreachable | RouteType::BlackHole | RouteType::Prohibit);
            let start = ip(route, libc::RTA_DST).unwrap_or(to);
            match IpNet::new(start, header.destination_prefix_length) {
                Ok(destination) if destination == range && header.kind == RouteType::Unreachable => found = true,
                Ok(destination) => others |= rejects && destination.contains(&to),
                Err(_) => others |= rejects,
            }
        });
        dumped.is_ok() && found && !others
    }

    /// The namespace's own addresses, each with its interface.
    pub fn addresses(&mut self) -> io::Result<Vec<(IpNet, u32)>> {
        let mut all = Vec::new();
        self.dump(libc::RTM_GETADDR, AddressHeader::default(), AddressHeader::parse, |header, entry| {
            let address = ip(entry, libc::IFA_LOCAL).or_else(|| ip(entry, libc::IFA_ADDRESS));
            all.extend(address.and_then(|address| Some((IpNet::new(address, header.prefix_len).ok()?, header.index))));
        })?;
        Ok(all)
    }

    pub fn link_at(&mut self, index: u32) -> Option<Link> {
        parse_link(&self.0.get(libc::RTM_GETLINK, &encode(&LinkHeader { index, ..LinkHeader::default() })).ok()?)
    }

    pub fn link_named(&mut self, name: &str) -> Option<Link> {
        let mut request = LinkMessage::default();
        request.attributes.push(LinkAttribute::IfName(name.into()));
        parse_link(&self.0.get(libc::RTM_GETLINK, &encode(&request)).ok()?)
    }

    pub fn has_vrf(&mut self) -> io::Result<bool> {
        let mut found = false;
        self.dump(libc::RTM_GETLINK, LinkHeader::default(), LinkHeader::parse, |_, link| {
            found |= link_kind(link) == Some(InfoKind::Vrf);
        })?;
        Ok(found)
    }

    fn any_rule(&mut self, test: fn(RuleHeader, Attributes<'_>) -> bool) -> io::Result<bool> {
        let (request, mut found) = (RuleHeader::default(), false);
        let dumped = self.dump(libc::RTM_GETRULE, request, RuleHeader::parse, |head, rule| found |= test(head, rule));
        unless_unsupported(dumped).map(|()| found)
    }

    /// Whether a routing rule tells connections apart by something that [`Self::lookup`] does not ask about.
    pub fn has_selective_rule(&mut self) -> io::Result<bool> {
        self.any_rule(|header, rule| !is_own_rule(rule) && (header.tos != 0 || rule.has_any(&UNQUERIED_SELECTORS)))
    }

    pub fn has_mark_rule(&mut self) -> io::Result<bool> {
        self.any_rule(|_, rule| rule.has_any(&MARK_SELECTORS))
    }

    /// Whether anyone has added a qdisc, to shape or filter traffic.
    pub fn has_user_qdisc(&mut self) -> io::Result<bool> {
        let (request, mut found) = (TcHeader::default(), false);
        let dumped = self.dump(libc::RTM_GETQDISC, request, TcHeader::parse, |qdisc, _| found |= is_user_qdisc(qdisc));
        unless_unsupported(dumped).map(|()| found)
    }
}

#[cfg(test)]
mod tests {
    use bypassd_core::netlink::push_attribute;
    use bypassd_core::policy::LOOPBACK_INTERFACE;
    use netlink_packet_core::Parseable;

    use super::*;

    #[test]
    fn a_link_is_read_despite_attributes_that_are_new_or_odd() {
        for (name, kind) in [("veth", InfoKind::Veth), ("future", InfoKind::Other("future".into()))] {
            let (mut body, mut info) = (encode(&LinkHeader { index: 7, ..LinkHeader::default() }), Vec::new());
            push_attribute(&mut info, libc::IFLA_INFO_DATA, b"?");
            push_attribute(&mut info, libc::IFLA_INFO_KIND, format!("{name}\0").as_bytes());
            push_attribute(&mut body, libc::IFLA_IFALIAS, b"not \xff UTF-8\0");
            push_attribute(&mut body, libc::IFLA_MTU, &[0; 8]);
            push_attribute(&mut body, 999, b"unknown");
            push_attribute(&mut body, libc::IFLA_LINKINFO | libc::NLA_F_NESTED as u16, &info);
            push_attribute(&mut body, libc::IFLA_IFNAME, b"eth0\0");
            assert!(LinkMessage::parse(&body).is_err(), "the crate would refuse it whole");
            let link = parse_link(&body).unwrap();
            assert_eq!((link.index, link.name.as_str(), link.kind), (7, "eth0", Some(kind)));
        }
    }

    #[test]
    fn an_event_that_cannot_be_read_counts_as_a_change() {
        let kernels = encode(&RouteHeader { protocol: RouteProtocol::Kernel, ..RouteHeader::default() });
        for (kind, body) in [(libc::RTM_NEWROUTE, kernels), (libc::RTM_NEWQDISC, encode(&TcHeader::default()))] {
            assert!(!is_user_change(kind, &body) && is_user_change(kind, &body[..8]));
        }
    }

    #[test]
    fn the_kernel_answers_each_query() {
        let (mut routes, loopback) = (Routes::open().unwrap(), IpAddr::from([127, 0, 0, 1]));
        assert!(matches!(routes.lookup(loopback, Query { port: 80, ..Query::default() }), Hop::Local));
        assert_eq!(routes.preferred_source(loopback), Some(loopback));
        assert_eq!(routes.link_named("lo").unwrap().index, LOOPBACK_INTERFACE);
        assert_eq!(routes.link_at(LOOPBACK_INTERFACE).unwrap().name, "lo");
        assert!(routes.addresses().unwrap().contains(&("127.0.0.1/8".parse().unwrap(), LOOPBACK_INTERFACE)));
        let dumps = [routes.has_vrf(), routes.has_selective_rule(), routes.has_mark_rule(), routes.has_user_qdisc()];
        assert!(dumps.iter().all(Result::is_ok), "{dumps:?}");
    }
}
