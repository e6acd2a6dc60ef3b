//! The container's own namespace, as the place from which to reach its servers.
//!
//! Clients on this host come from here, with the container's own address. So do those whose replies would not reach
//! Podman's namespace, as on an `--internal` network. For these a routing rule makes the replies local. Nothing that it
//! matches leaves the container, so the container gains no way out.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use bypassd_core::policy::{Hop, by_address};
use bypassd_core::ports::Transport;
use bypassd_core::stand_in;
use bypassd_sys::listeners::ListenerTable;
use bypassd_sys::netlink::Netlink;
use bypassd_sys::netns::NetNs;
use bypassd_sys::routes::{self, OWN_TABLE, Query, Routes, RoutingRule, via_default_route};
use bypassd_sys::spares::Spares;
use ipnet::IpNet;
use netlink_packet_route::link::InfoKind;
use socket2::Socket;

const ADDRESS_WAIT_MS: u32 = 250;

/// The priorities of a rule for certain destinations, and of one for all that have no route.
const BEFORE_ALL: u32 = 1;
const AFTER_ALL: u32 = 40000;
/// Each makes route lookups slower. There is one for each port in use, or for each client from another host.
const MAX_RULES: usize = 1024;

/// What the container's routes do with a reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reply {
    Via(IpAddr),
    /// There is no route, or a local one.
    Stays,
    Rejected,
    /// It takes a link with no gateway, such as a VPN's.
    Elsewhere,
}

/// An address at which clients may reach a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Own {
    pub(super) address: IpAddr,
    interface: u32,
}

pub(super) struct Inside {
    namespace: NetNs,
    routes: Routes,
    listeners: ListenerTable,
    events: Netlink,
    spares: Spares,
    /// The best comes first.
    addresses: Vec<Own>,
    subnets: Vec<IpNet>,
    /// A connection holds a copy of its rule's value.
    rules: HashMap<RoutingRule, Arc<()>>,
}

impl Inside {
    pub(super) fn open(namespace: NetNs) -> io::Result<Self> {
        let open = || Ok((Routes::open()?, ListenerTable::open()?, routes::subscribe_to_addresses_and_routes()?));
        let ((routes, listeners, events), (spares, addresses, subnets, rules)) =
            (namespace.enter(open)?, Default::default());
        let mut inside = Self { namespace, routes, listeners, events, spares, addresses, subnets, rules };
        // A helper that was killed has left its rules.
        inside.clear();
        Ok(inside)
    }

    pub(super) fn events(&self) -> &Netlink {
        &self.events
    }

    /// Reads the addresses, and gives whether they have changed. Ports lead to the interface of the default route,
    /// as they do for a hand-over, and to that of Podman's `target`.
    pub(super) fn refresh(&mut self, target: Option<IpAddr>) -> bool {
        self.events.drain(|_, _| true);
        let mut all = self.routes.addresses().unwrap_or_default();
        all.retain(|(own, _)| by_address(own.addr()).is_none() && own.addr() != stand_in::CONTAINER);
        let defaults =
            [[0u8; 4].into(), [0u8; 16].into()].map(|like| self.routes.preferred_source(via_default_route(like)));
        let interface_of = |address| all.iter().find(|(own, _)| Some(own.addr()) == address).map(|found| found.1);
        let mut is_veth =
            |index: &u32| self.routes.link_at(*index).is_some_and(|link| link.kind == Some(InfoKind::Veth));
        let usual = defaults.into_iter().filter_map(interface_of).chain(all.iter().map(|own| own.1)).find(&mut is_veth);
        let mut addresses = Vec::new();
        for ipv6 in [false, true] {
            for interface in usual.into_iter().chain(interface_of(target)) {
                let first = all.iter().find(|own| own.1 == interface && own.0.addr().is_ipv6() == ipv6);
                let own = first.map(|own| Own { address: own.0.addr(), interface });
                addresses.extend(own.filter(|own| !addresses.contains(own)));
            }
        }
        self.subnets = all.into_iter().map(|own| own.0).collect();
        let changed = std::mem::replace(&mut self.addresses, addresses) != self.addresses;
        if changed {
            self.clear();
        }
        changed
    }

    /// The addresses of one family. Without any for IPv6 there is a stand-in, at which only a wildcard listens.
    pub(super) fn addresses(&self, ipv6: bool) -> Vec<Own> {
        let mut found: Vec<_> = self.addresses.iter().copied().filter(|own| own.address.is_ipv6() == ipv6).collect();
        if ipv6 && found.is_empty() && !self.addresses.is_empty() {
            found.push(Own { address: stand_in::CONTAINER.into(), interface: 0 });
        }
        found
    }

    pub(super) fn has_server(&mut self, transport: Transport, own: Own, port: u16) -> bool {
        self.listeners.takes(transport, (own.address, port).into(), own.interface)
    }

    /// Makes sure that the address is the container's.
    pub(super) fn provide(&mut self, address: IpAddr) -> io::Result<()> {
        if address == stand_in::CONTAINER {
            self.routes.add_to_loopback(address)?;
            // A kernel worker adds its route a little later, and a datagram that came sooner would be lost.
            let is_missing = |_: &u32| !matches!(self.routes.lookup(address, Query::default()), Hop::Local);
            (0..ADDRESS_WAIT_MS).take_while(is_missing).for_each(|_| sleep(Duration::from_millis(1)));
        }
        Ok(())
    }

    /// Whether a client with this address could be taken for the container itself, or for a neighbour.
    pub(super) fn is_on_link(&self, address: IpAddr) -> bool {
        self.subnets.iter().any(|subnet| subnet.contains(&address))
    }

    pub(super) fn reply(&mut self, transport: Transport, server: SocketAddr, client: SocketAddr) -> Reply {
        let query = Query {
            source: Some(server.ip()),
            port: client.port(),
            from: Some((transport, server.port())),
            ..Query::default()
        };
        match self.routes.try_lookup(client.ip(), query) {
            Ok(Hop::Out(next)) => next.gateway.map_or(Reply::Elsewhere, Reply::Via),
            Ok(Hop::Local) => Reply::Stays,
            Ok(Hop::Nowhere) => Reply::Elsewhere,
            Err(error) if error.kind() == io::ErrorKind::NetworkUnreachable => Reply::Stays,
            Err(_) => Reply::Rejected,
        }
    }

    /// Makes the server's replies local: those `to` this range, or else all that have no route.
    pub(super) fn keep_replies(
        &mut self,
        transport: Transport,
        server: SocketAddr,
        to: Option<IpNet>,
    ) -> io::Result<Arc<()>> {
        let (priority, to) = to.map_or((AFTER_ALL, IpNet::new_assert(server.ip(), 0).trunc()), |to| (BEFORE_ALL, to));
        let from = Some((transport, server.port()));
        let rule = RoutingRule { priority, to, only_own: true, mark: None, from, table: OWN_TABLE };
        if !self.rules.contains_key(&rule) && self.rules.len() >= MAX_RULES {
            self.remove_rules(|_| true);
            (self.rules.len() < MAX_RULES).then_some(()).ok_or(io::ErrorKind::QuotaExceeded)?;
        }
        if !self.rules.contains_key(&rule) {
            let first = self.addresses(server.is_ipv6()).first().map(|own| own.address);
            self.routes.fill_own_table(server.ip(), first)?;
        }
        // The container may have flushed its rules.
        self.routes.add_rule(rule)?;
        Ok(Arc::clone(self.rules.entry(rule).or_default()))
    }

    /// Removes the rules that no connection uses, if their port is `unwanted`. Gives whether any such are left.
    pub(super) fn remove_rules(&mut self, unwanted: impl Fn((Transport, u16)) -> bool) -> bool {
        let is_unwanted = |rule: &RoutingRule| rule.from.is_some_and(&unwanted);
        let unused = self.rules.extract_if(|rule, users| is_unwanted(rule) && Arc::strong_count(users) == 1);
        if unused.map(|(rule, _)| self.routes.remove_rule(rule)).count() > 0 && self.rules.is_empty() {
            self.clear();
        }
        self.rules.keys().any(is_unwanted)
    }

    /// Takes back all that has been added to the namespace.
    fn clear(&mut self) {
        self.rules.clear();
        let _ = self.routes.remove_own_table();
        let _ = self.routes.remove_from_loopback(stand_in::CONTAINER.into());
    }

    pub(super) fn socket(&mut self, transport: Transport, ipv6: bool) -> io::Result<Socket> {
        self.spares.take(&self.namespace, transport, ipv6)
    }
}
