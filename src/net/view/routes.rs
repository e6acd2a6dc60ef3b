//! Questions to one namespace's routing tables.

use std::io;
use std::net::IpAddr;

use bypassd_core::bytes::{address, field, octets};
use bypassd_core::netlink::{Attributes, push_attribute};
use bypassd_core::policy::Hop;
use bypassd_sys::netlink::Netlink;
use ipnet::IpNet;

const RTA_IP_PROTO: u16 = 27;
const RTA_DPORT: u16 = 29;
/// The length of `struct rtmsg`, and of `struct fib_rule_hdr`.
const ROUTE_HEADER: usize = 12;
const LINK_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;
const QDISC_HEADER: usize = 20;
/// `FRA_UID_RANGE`, `FRA_SPORT_RANGE`, `FRA_DSCP` and `FRA_FLOWLABEL`: what our lookups leave out.
const SELECTORS: [u16; 4] = [20, 23, 25, 26];
/// `FRA_FWMARK` and `FRA_FWMASK`.
const MARKS: [u16; 2] = [10, 16];

/// The groups that announce a change to what this file reads.
pub const GROUPS: [u32; 10] = [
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

/// The kernel's own queueing disciplines have no handle.
fn is_added(qdisc: &[u8]) -> bool {
    field::<4>(qdisc, 8) != [0; 4]
}

/// Whether an event is more than what other containers cause by coming and going.
pub fn is_deliberate(kind: u16, body: &[u8]) -> bool {
    match kind {
        libc::RTM_NEWROUTE | libc::RTM_DELROUTE => field::<6>(body, 0)[5] != libc::RTPROT_KERNEL,
        libc::RTM_NEWRULE | libc::RTM_DELRULE => true,
        libc::RTM_NEWQDISC | libc::RTM_DELQDISC => is_added(body),
        _ => false,
    }
}

#[derive(Clone, Copy, Default)]
pub struct Question {
    pub from: Option<IpAddr>,
    pub port: u16,
    /// Asks about a packet that is being forwarded from this interface.
    pub arriving: Option<u32>,
    pub leaving: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Exit {
    pub interface: u32,
    pub gateway: Option<IpAddr>,
    pub direct: bool,
    pub source: Option<IpAddr>,
}

#[derive(Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub kind: String,
    pub ethernet: bool,
    /// For a veth device, the index of its other end, in that end's namespace.
    pub peer: Option<u32>,
}

#[derive(Debug)]
pub struct Routes(Netlink);

impl Routes {
    pub fn open() -> io::Result<Self> {
        Netlink::open(libc::NETLINK_ROUTE).map(Self)
    }

    fn ask(&mut self, to: IpAddr, question: Question, flags: u32) -> io::Result<Vec<u8>> {
        let (family, bits) = if to.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
        let mut body =
            [[family as u8, bits, question.from.map_or(0, |_| bits), 0], [0; 4], flags.to_ne_bytes()].concat();
        push_attribute(&mut body, libc::RTA_DST, &octets(to));
        push_attribute(&mut body, RTA_IP_PROTO, &[libc::IPPROTO_TCP as u8]);
        push_attribute(&mut body, RTA_DPORT, &question.port.to_be_bytes());
        if let Some(from) = question.from {
            push_attribute(&mut body, libc::RTA_SRC, &octets(from));
        }
        for (kind, index) in [(libc::RTA_IIF, question.arriving), (libc::RTA_OIF, question.leaving)] {
            index.inspect(|index| push_attribute(&mut body, kind, &index.to_ne_bytes()));
        }
        self.0.get(libc::RTM_GETROUTE, &body)
    }

    /// Whether the route has several next hops, of which each connection's ports pick one.
    pub fn is_multipath(&mut self, to: IpAddr, question: Question) -> bool {
        let route = self.ask(to, question, libc::RTM_F_FIB_MATCH);
        route.is_ok_and(|route| Attributes::after(&route, ROUTE_HEADER).get(libc::RTA_MULTIPATH).is_some())
    }

    /// Where a TCP segment would go. A lookup that fails, for whatever reason, leads nowhere.
    pub fn lookup(&mut self, to: IpAddr, question: Question) -> Hop<Exit> {
        let Ok(answer) = self.ask(to, question, 0) else { return Hop::Nowhere };
        let found = Attributes::after(&answer, ROUTE_HEADER);
        match (field::<8>(&answer, 0)[7], found.word(libc::RTA_OIF)) {
            (libc::RTN_LOCAL | libc::RTN_ANYCAST, _) => Hop::Local,
            (libc::RTN_UNICAST, Some(interface)) if found.get(libc::RTA_ENCAP).is_none() => Hop::Out(Exit {
                interface: u32::from_ne_bytes(interface),
                gateway: found.get(libc::RTA_GATEWAY).and_then(address),
                direct: found.get(libc::RTA_GATEWAY).or(found.get(libc::RTA_VIA)).is_none(),
                source: question.from.or_else(|| found.get(libc::RTA_PREFSRC).and_then(address)),
            }),
            _ => Hop::Nowhere,
        }
    }

    /// Whether `range` is the one route, of any table, that refuses packets for `to`.
    pub fn only_refusal_is(&mut self, range: IpNet, to: IpAddr) -> bool {
        let (mut found, mut others) = (false, false);
        let mut body = [0; ROUTE_HEADER];
        body[0] = if to.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8;
        let dumped = self.0.dump(libc::RTM_GETROUTE, &body, |route| {
            let [_, bits, .., kind] = field::<8>(route, 0);
            let start = Attributes::after(route, ROUTE_HEADER).get(libc::RTA_DST).and_then(address);
            let refuses = matches!(kind, libc::RTN_UNREACHABLE | libc::RTN_BLACKHOLE | libc::RTN_PROHIBIT);
            if let Some(net) = IpNet::new(start.unwrap_or(to), bits).ok().filter(|net| refuses && net.contains(&to)) {
                let ours = net == range && kind == libc::RTN_UNREACHABLE;

                (found, others) = (found || ours, others || !ours);
            }
        });
        dumped.is_ok() && found && !others
    }

    /// The namespace's own addresses, each with its interface.
    pub fn addresses(&mut self) -> io::Result<Vec<(IpNet, u32)>> {
        let mut all = Vec::new();
        let dumped = self.0.dump(libc::RTM_GETADDR, &[0; ADDRESS_HEADER], |entry| {
            let found = Attributes::after(entry, ADDRESS_HEADER);
            let own = found.get(libc::IFA_LOCAL).or(found.get(libc::IFA_ADDRESS)).and_then(address);
            let own = own.and_then(|own| IpNet::new(own, field::<2>(entry, 0)[1]).ok());
            all.extend(own.map(|own| (own, u32::from_ne_bytes(field(entry, 4)))));
        });
        dumped.map(|()| all)
    }

    fn link(&mut self, body: &[u8]) -> Option<Link> {
        let answer = self.0.get(libc::RTM_GETLINK, body).ok()?;
        let found = Attributes::after(&answer, LINK_HEADER);
        Some(Link {
            index: u32::from_ne_bytes(field(&answer, 4)),
            ethernet: u16::from_ne_bytes(field(&answer, 2)) == libc::ARPHRD_ETHER,
            peer: found.word(libc::IFLA_LINK).map(u32::from_ne_bytes),
            name: found.text(libc::IFLA_IFNAME).to_owned(),
            kind: found.nested(libc::IFLA_LINKINFO).text(libc::IFLA_INFO_KIND).to_owned(),
        })
    }

    pub fn link_at(&mut self, index: u32) -> Option<Link> {
        self.link(&[&[0; 4][..], &index.to_ne_bytes(), &[0; 8]].concat())
    }

    pub fn link_named(&mut self, name: &str) -> Option<Link> {
        let mut body = vec![0; LINK_HEADER];
        push_attribute(&mut body, libc::IFLA_IFNAME, &[name.as_bytes(), &[0]].concat());
        self.link(&body)
    }

    /// Whether a policy rule tells connections apart by something that [`Self::lookup`] does not ask about.
    pub fn is_selective(&mut self) -> io::Result<bool> {
        let mut selective = false;
        let dumped = self.0.dump(libc::RTM_GETRULE, &[0; ROUTE_HEADER], |rule| {
            let by_type_of_service = field::<4>(rule, 0)[3] != 0;
            selective |=
                by_type_of_service || Attributes::after(rule, ROUTE_HEADER).any(|(kind, _)| SELECTORS.contains(&kind));
        });
        super::unless_absent(dumped).map(|()| selective)
    }

    /// Whether a policy rule goes by firewall marks.
    pub fn goes_by_marks(&mut self) -> io::Result<bool> {
        let mut found = false;
        let dumped = self.0.dump(libc::RTM_GETRULE, &[0; ROUTE_HEADER], |rule| {
            found |= Attributes::after(rule, ROUTE_HEADER).any(|(kind, _)| MARKS.contains(&kind));
        });
        super::unless_absent(dumped).map(|()| found)
    }

    pub fn has_link_of_kind(&mut self, kind: &str) -> io::Result<bool> {
        let mut found = false;
        let dumped = self.0.dump(libc::RTM_GETLINK, &[0; LINK_HEADER], |link| {
            found |=
                Attributes::after(link, LINK_HEADER).nested(libc::IFLA_LINKINFO).text(libc::IFLA_INFO_KIND) == kind;
        });
        dumped.map(|()| found)
    }

    /// Whether anyone has added a queueing discipline.
    pub fn shapes_traffic(&mut self) -> io::Result<bool> {
        let mut added = false;
        let dumped = self.0.dump(libc::RTM_GETQDISC, &[0; QDISC_HEADER], |qdisc| added |= is_added(qdisc));
        super::unless_absent(dumped).map(|()| added)
    }
}
