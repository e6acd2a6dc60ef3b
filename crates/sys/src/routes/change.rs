//! The routes, routing rules and addresses that bypassd adds, so that replies come back to its transparent sockets.

use std::io;
use std::net::IpAddr;

use bypassd_core::policy::LOOPBACK_INTERFACE;
use bypassd_core::ports::Transport;
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::address::{AddressAttribute, AddressHeader, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteProtocol, RouteScope, RouteType};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleHeader, RuleMessage, RulePortRange};

use super::{Routes, family, is_own_rule, split};
use crate::netlink::encode;

/// The routing table in which every address is local.
pub const OWN_TABLE: u32 = 25209;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RoutingRule {
    pub priority: u32,
    /// The destinations, which also give the family.
    pub to: IpNet,
    /// Only for packets that the namespace itself sends.
    pub only_own: bool,
    pub mark: Option<u32>,
    /// The protocol and the source port.
    pub from: Option<(Transport, u16)>,
    pub table: u32,
}

impl RoutingRule {
    fn encode(self) -> Vec<u8> {
        let (mut rule, to) = (RuleMessage::default(), self.to);
        let (family, action) = (family(to.addr()), RuleAction::ToTable);
        rule.header = RuleHeader { family, dst_len: to.prefix_len(), action, ..RuleHeader::default() };
        rule.attributes.extend([RuleAttribute::Priority(self.priority), RuleAttribute::Table(self.table)]);
        rule.attributes.extend((to.prefix_len() > 0).then(|| RuleAttribute::Destination(to.addr())));
        rule.attributes.extend(self.only_own.then(|| RuleAttribute::Iifname("lo".into())));
        rule.attributes.extend(self.mark.map(RuleAttribute::FwMark));
        if let Some((transport, port)) = self.from {
            rule.attributes.push(RuleAttribute::IpProtocol(transport.number().into()));
            rule.attributes.push(RuleAttribute::SourcePortRange(RulePortRange { start: port, end: port }));
        }
        encode(&rule)
    }
}

/// What is there already, or gone already, is no error.
fn unless_done(changed: io::Result<()>) -> io::Result<()> {
    match changed.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::EEXIST | libc::ENOENT | libc::ESRCH)) => Ok(()),
        _ => changed,
    }
}

fn local_route(like: IpAddr, source: Option<IpAddr>) -> Vec<u8> {
    let mut route = RouteMessage::default();
    (route.header.address_family, route.header.kind) = (family(like), RouteType::Local);
    (route.header.protocol, route.header.scope) = (RouteProtocol::Static, RouteScope::Host);
    route.attributes.extend([RouteAttribute::Table(OWN_TABLE), RouteAttribute::Oif(LOOPBACK_INTERFACE)]);
    route.attributes.extend(source.map(|source| RouteAttribute::PrefSource(source.into())));
    encode(&route)
}

fn on_loopback(own: IpAddr) -> Vec<u8> {
    let mut address = AddressMessage::default();
    let (prefix_len, flags, index) = (IpNet::from(own).prefix_len(), AddressHeaderFlags::Nodad, LOOPBACK_INTERFACE);
    address.header = AddressHeader { family: family(own), prefix_len, flags, index, ..AddressHeader::default() };
    address.attributes.push(AddressAttribute::Local(own));
    encode(&address)
}

impl Routes {
    pub fn add_rule(&mut self, rule: RoutingRule) -> io::Result<()> {
        unless_done(self.0.set_with(libc::RTM_NEWRULE, NLM_F_EXCL, &rule.encode()))
    }

    pub fn remove_rule(&mut self, rule: RoutingRule) -> io::Result<()> {
        unless_done(self.0.set(libc::RTM_DELRULE, &rule.encode()))
    }

    /// Gives [`OWN_TABLE`] its one route of this family. `source` is for senders that have bound no address.
    pub fn fill_own_table(&mut self, like: IpAddr, source: Option<IpAddr>) -> io::Result<()> {
        self.0.set_with(libc::RTM_NEWROUTE, NLM_F_REPLACE, &local_route(like, source))
    }

    /// Removes [`OWN_TABLE`], and every rule that leads to it.
    pub fn remove_own_table(&mut self) -> io::Result<()> {
        let mut rules = Vec::new();
        self.0.dump(libc::RTM_GETRULE, &encode(&RuleHeader::default()), |body| {
            rules.extend(
                split(body, RuleHeader::parse).is_some_and(|found| is_own_rule(found.1)).then(|| body.to_vec()),
            );
        })?;
        rules.iter().try_for_each(|rule| unless_done(self.0.set(libc::RTM_DELRULE, rule)))?;
        for like in [IpAddr::from([0u8; 4]), [0u8; 16].into()] {
            // A kernel without IPv6 refuses the second.
            let _ = self.0.set(libc::RTM_DELROUTE, &local_route(like, None));
        }
        Ok(())
    }

    pub fn add_to_loopback(&mut self, address: IpAddr) -> io::Result<()> {
        unless_done(self.0.set(libc::RTM_NEWADDR, &on_loopback(address)))
    }

    pub fn remove_from_loopback(&mut self, address: IpAddr) -> io::Result<()> {
        self.0.set(libc::RTM_DELADDR, &on_loopback(address))
    }
}
