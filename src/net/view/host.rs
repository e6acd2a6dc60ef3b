//! The host's routing: which interface a host socket would use, and whether pinning the socket to it could be wrong.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};

use bypassd_core::policy::{Hop, HostHop};
use bypassd_sys::netlink::Netlink;
use bypassd_sys::routes::{self, Query, Routes, via_default_route};
use ipnet::IpNet;

/// Whether the host has a VRF device. If the links cannot be read, it counts as having one.
pub(crate) fn has_vrf() -> bool {
    Routes::open().and_then(|mut routes| routes.has_vrf()).unwrap_or(true)
}

/// The host's source address on its default route. The kernel is only asked; no packet is sent.
pub(crate) fn default_source() -> Option<IpAddr> {
    let mut routes = Routes::open().ok()?;
    let families = [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()];
    families.into_iter().find_map(|family| routes.preferred_source(via_default_route(family)))
}

/// What can make packets take another interface than a route lookup says. It matters only to a pinned socket.
#[derive(Debug)]
struct PinFacts {
    /// A routing rule matches on firewall marks, which a route lookup knows nothing of.
    has_mark_rule: bool,
    /// The host's addresses, each with its interface.
    addresses: Vec<(IpNet, u32)>,
}

#[derive(Debug)]
pub(crate) struct Host {
    routes: Routes,
    events: Netlink,
    /// `None` while no socket is to be pinned.
    pin_facts: Option<PinFacts>,
    /// A rule for firewall marks has appeared since open connections were last checked, as when a VPN comes up.
    new_mark_rule: bool,
}

impl Host {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self { events: routes::subscribe()?, routes: Routes::open()?, pin_facts: None, new_mark_rule: false })
    }

    pub(crate) fn events(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Reads the queued events, and returns whether there were any. `pins` says that new sockets may be pinned.
    pub(crate) fn reload(&mut self, pins: bool) -> io::Result<bool> {
        let changed = self.events.drain(|_, _| true);
        let had_mark_rule = self.pin_facts.as_ref().map(|facts| facts.has_mark_rule);
        self.pin_facts.take_if(|_| changed || !pins);
        if pins && self.pin_facts.is_none() {
            let has_mark_rule = self.routes.has_mark_rule()?;
            self.new_mark_rule |= has_mark_rule && had_mark_rule == Some(false);
            self.pin_facts = Some(PinFacts { has_mark_rule, addresses: self.routes.addresses()? });
        }
        Ok(changed)
    }

    pub(crate) fn take_new_mark_rule(&mut self) -> bool {
        std::mem::take(&mut self.new_mark_rule)
    }

    /// Undoes [`Self::take_new_mark_rule`], for a caller that could not act on what it took.
    pub(crate) fn restore_new_mark_rule(&mut self, taken: bool) {
        self.new_mark_rule |= taken;
    }

    /// Where the host would send a segment. `chosen` is the outbound interface, if the user has named one.
    pub(crate) fn hop(&mut self, to: IpAddr, query: Query, chosen: Option<&str>) -> Hop<HostHop> {
        let hop = match (self.routes.lookup(to, query), chosen) {
            (Hop::Local, _) => Hop::Local,
            (_, Some(name)) => match self.routes.link_named(name) {
                Some(link) => self.routes.lookup(to, Query { output: Some(link.index), ..query }),
                None => Hop::Nowhere,
            },
            (hop, None) => hop,
        };
        hop.and_then(|next| {
            let shares_subnet = |&(address, interface): &(IpNet, u32)| {
                interface != next.interface
                    && next.source.is_some_and(|source| address.addr() != source && address.contains(&source))
            };
            let ambiguous = self.pin_facts.as_ref().is_some_and(|facts| {
                facts.has_mark_rule || facts.addresses.iter().any(shares_subnet) || self.routes.is_multipath(to, query)
            });
            let (interface, direct) = (next.interface, next.direct);
            Some(HostHop { interface, direct, chosen: chosen.is_some(), from: None, ambiguous })
        })
    }

    /// An IPv4 address of the host's that is no loopback address: that of its default route, if it has one.
    pub(crate) fn own_ipv4(&mut self) -> Option<IpAddr> {
        let is_plain = |address: &IpAddr| address.is_ipv4() && !address.is_loopback();
        let default = self.routes.preferred_source(via_default_route(Ipv4Addr::UNSPECIFIED.into()));
        default
            .filter(is_plain)
            .or_else(|| self.routes.addresses().ok()?.into_iter().map(|own| own.0.addr()).find(is_plain))
    }

    /// The interface that has this address of the host's.
    pub(crate) fn interface_with(&mut self, own: IpAddr) -> Option<u32> {
        self.routes.addresses().ok()?.into_iter().rfind(|(address, _)| address.addr() == own).map(|found| found.1)
    }
}
