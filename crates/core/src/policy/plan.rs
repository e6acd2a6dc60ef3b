//! The one function that chooses the path of a `connect`. A supervisor carries its plan out, and `bypassctl explain`
//! describes it.

use std::net::{IpAddr, SocketAddr};

use super::verdict::{host_port, neighbour, outbound, to_loopback};
use super::{Facts, Local, Mode, Reason, Route, by_address, remote};
use crate::record::{Attachment, Network};

/// A `connect` on an unconnected TCP socket of the container's. No address is mapped.
#[derive(Clone, Copy, Debug)]
pub struct Connect {
    pub to: SocketAddr,
    /// The address that the program has bound, if any.
    pub bound_address: Option<IpAddr>,
    /// The port that it has bound, or 0.
    pub bound_port: u16,
    /// The container's own limit on the mode of its networks.
    pub max_mode: Mode,
    /// The caller has Landlock rules that are not known to allow this connection.
    pub restricted: bool,
    /// `getpeername` is trapped, so the socket may go elsewhere than the program is told.
    pub hides_peer: bool,
}

/// What a plan rests on. Each lookup takes time, so [`plan_connect`] makes only those that it needs.
pub trait Lookups {
    /// The caller's handle on another host of a multinode network.
    type Node;
    /// Its handle on a container of this host.
    type Neighbour;

    fn attachments(&self) -> &[Attachment];
    /// The live node whose lease holds `to`, with its address.
    fn node(&self, network_id: &str, to: SocketAddr) -> Option<(IpAddr, Self::Node)>;
    /// The container that listens at `to` and can take a pair.
    fn neighbour(&self, network_id: &str, to: SocketAddr) -> Option<Self::Neighbour>;
    /// The routes and rules on the way to `to`, unless they cannot be read.
    fn facts(&mut self, to: SocketAddr, bound: Option<IpAddr>) -> Option<Facts<'_>>;
    /// The same for a container at `peer`, on the host at `node`.
    fn remote_facts(&mut self, peer: IpAddr, node: IpAddr) -> Option<Facts<'_>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan<Node, Neighbour> {
    /// A host socket connects to the destination.
    Host(Route),
    /// A host socket connects to the same port of the host's loopback.
    HostPort(Route),
    /// A host socket connects to another node's port.
    Remote(Route, Node),
    /// Both containers get an end of a pair.
    Pair { source: IpAddr, local: Local, neighbour: Neighbour },
    /// A host socket goes through the network's proxy.
    Proxy(Route),
    /// The kernel connects the container's own socket, and the filter diverts that to the interceptor. With a route,
    /// the container could have had a host socket.
    Divert(Reason, Option<Route>),
    /// The kernel connects the container's own socket.
    Bridge(Reason),
    /// The call fails with this `errno`.
    Refuse(i32, Reason),
}

impl<Node, Neighbour> Plan<Node, Neighbour> {
    /// The container's address, if it gets a socket from the daemon.
    pub fn source(&self) -> Option<IpAddr> {
        match *self {
            Self::Host(route) | Self::HostPort(route) | Self::Remote(route, _) | Self::Proxy(route) => {
                Some(route.source)
            }
            Self::Pair { source, .. } => Some(source),
            Self::Divert(..) | Self::Bridge(_) | Self::Refuse(..) => None,
        }
    }
}

/// The multinode network on which `address` would be another host's container.
pub fn remote_network(attachments: &[Attachment], address: IpAddr) -> Option<&Network> {
    let near = attachments.iter().any(|attachment| attachment.is_on_link(address));
    attachments.iter().map(|attachment| &attachment.network).find(|network| !near && network.options.spans(address))
}

/// The network that makes pairs, on which `address` would be a neighbour.
fn pairing_network(attachments: &[Attachment], address: IpAddr) -> Option<&Network> {
    let found = attachments.iter().find(|attachment| attachment.is_on_link(address));
    found.map(|attachment| &attachment.network).filter(|network| network.options.local != Local::Bridge)
}

/// Why a `connect` to this address is left to the kernel whatever its socket is, if the address alone tells.
///
/// Name lookups connect UDP sockets: to the gateway, and to each address that they have found, with a port that no
/// server has. Those must not be counted, so there the socket has to be looked at.
pub fn stays_inside(attachments: &[Attachment], to: SocketAddr) -> Option<Reason> {
    let (address, is_lookup) = (to.ip(), matches!(to.port(), 0 | 53 | u16::MAX));
    let is_neighbour = |found: &Attachment| found.is_on_link(address) && found.network.options.local == Local::Bridge;
    let is_own = |found: &Attachment| found.addresses.iter().any(|own| own.addr() == address);
    match address.is_loopback() || attachments.iter().any(is_own) {
        _ if is_lookup => None,
        true => Some(Reason::Loopback),
        false => attachments.iter().any(is_neighbour).then_some(Reason::PodmanNetwork),
    }
}

pub fn plan_connect<L: Lookups>(lookups: &mut L, connect: Connect) -> Plan<L::Node, L::Neighbour> {
    let Connect { to, bound_address, bound_port, max_mode, restricted, hides_peer } = connect;
    let mut plan = || {
        // pasta's address for the host is link-local.
        let has_port = |found: &Attachment| found.network.options.host_ports.contains(&to.port());
        let unusual = by_address(to.ip());
        let may_be_host_port = unusual == Some(Reason::LinkLocal) && lookups.attachments().iter().any(has_port);
        unusual.filter(|_| !may_be_host_port).or(restricted.then_some(Reason::Landlock)).map_or(Ok(()), Err)?;
        if let Some(network) = remote_network(lookups.attachments(), to.ip()) {
            let Some((address, node)) = lookups.node(&network.id, to) else {
                return Ok(Plan::Refuse(libc::EHOSTUNREACH, Reason::NoNode));
            };
            let facts = lookups.remote_facts(to.ip(), address).ok_or(Reason::Unreadable)?;
            let route = remote(&facts, max_mode, bound_port, to, None)?;
            let is_own_source = bound_address.is_none_or(|bound| bound == route.source);
            return is_own_source.then_some(Plan::Remote(route, node)).ok_or(Reason::OwnRoute);
        }
        let listener =
            pairing_network(lookups.attachments(), to.ip()).map(|network| lookups.neighbour(&network.id, to));
        let facts = lookups.facts(to, bound_address).ok_or(Reason::Unreadable)?;
        if let Some(verdict) = host_port(&facts, max_mode, to) {
            return verdict.and_then(|route| hides_peer.then_some(Plan::HostPort(route)).ok_or(Reason::HostPort));
        }
        let Some(listener) = listener else { return outbound(&facts, max_mode, to.ip()).map(Plan::Host) };
        let (source, local) = neighbour(&facts, max_mode, to.ip())?;
        let neighbour = listener.ok_or(Reason::Neighbour)?;
        (bound_port == 0).then_some(Plan::Pair { source, local, neighbour }).ok_or(Reason::BoundPort)
    };
    plan().unwrap_or_else(Plan::Bridge)
}

/// The plan for a connection that has to go through a proxy, which may be on the host's loopback.
pub fn plan_proxied<L: Lookups>(lookups: &mut L, connect: Connect) -> Plan<L::Node, L::Neighbour> {
    // A socket's label has no room for a whole IPv6 address, which `getpeername` would have to give.
    let is_plain =
        connect.hides_peer && connect.to.is_ipv4() && !connect.restricted && by_address(connect.to.ip()).is_none();
    let facts = lookups.facts(connect.to, connect.bound_address).filter(|_| is_plain);
    let route = facts.and_then(|facts| to_loopback(&facts, connect.max_mode, connect.to).ok());
    route.map_or(Plan::Divert(Reason::Proxy, None), Plan::Proxy)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Hop, HostHop, OwnHop, Path, PodmanHop, Rules};

    const SOURCE: &str = "10.200.1.2";

    /// A container on one multinode network that makes pairs. Only port 80 has a listener or a node behind it.
    struct MadeUp {
        attachments: [Attachment; 1],
        rules: Rules,
        readable: bool,
    }

    impl MadeUp {
        fn new() -> Self {
            let mut attachment = Attachment { addresses: vec!["10.200.1.2/24".parse().unwrap()], ..Default::default() };
            for (name, value) in
                [("mode", "multinode"), ("local", "pair"), ("cluster_subnet", "10.200.0.0/16"), ("host_ports", "5432")]
            {
                attachment.network.options.set(name, value).unwrap();
            }
            Self { attachments: [attachment], rules: Rules::default(), readable: true }
        }

        fn plan(&mut self, to: &str, change: impl FnOnce(&mut Connect)) -> Plan<(), ()> {
            let (to, max_mode) = (to.parse().unwrap(), Mode::HIGHEST);
            let mut connect =
                Connect { to, bound_address: None, bound_port: 0, max_mode, restricted: false, hides_peer: true };
            change(&mut connect);
            plan_connect(self, connect)
        }
    }

    impl Lookups for MadeUp {
        type Node = ();
        type Neighbour = ();

        fn attachments(&self) -> &[Attachment] {
            &self.attachments
        }

        fn node(&self, _: &str, to: SocketAddr) -> Option<(IpAddr, ())> {
            (to.port() == 80).then(|| ([192, 0, 2, 9].into(), ()))
        }

        fn neighbour(&self, _: &str, to: SocketAddr) -> Option<()> {
            (to.port() == 80).then_some(())
        }

        fn facts(&mut self, to: SocketAddr, _: Option<IpAddr>) -> Option<Facts<'_>> {
            let (source, direct) = (SOURCE.parse().unwrap(), self.attachments[0].is_on_link(to.ip()));
            let host_alias = to.ip() == IpAddr::from([169, 254, 1, 2]);
            let path = Path {
                own: Hop::Out(OwnHop { source, direct, attachment: Some(0), other_network: false }),
                podman: Hop::Out(PodmanHop { uplink: true, direct: false, translated: host_alias, host_alias }),
                host: Hop::Out(HostHop { interface: 2, ..HostHop::default() }),
            };
            let (rules, network) = (&self.rules, Some((&self.attachments[0].network.options, false)));
            self.readable.then_some(Facts { path, own_rules: rules, podman_rules: rules, network, sealed: true })
        }

        fn remote_facts(&mut self, peer: IpAddr, _: IpAddr) -> Option<Facts<'_>> {
            self.facts((peer, 0).into(), None)
        }
    }

    #[test]
    fn the_destination_chooses_the_path() {
        let source = SOURCE.parse().unwrap();
        let route = Route { source, interface: 2, pinned: false, from: None, mtu: None };
        for (to, expected) in [
            ("192.0.2.7:80", Plan::Host(route)),
            ("10.200.2.2:80", Plan::Remote(route, ())),
            ("10.200.2.2:81", Plan::Refuse(libc::EHOSTUNREACH, Reason::NoNode)),
            ("10.200.1.3:80", Plan::Pair { source, local: Local::Pair, neighbour: () }),
            ("10.200.1.3:81", Plan::Bridge(Reason::Neighbour)),
            ("127.0.0.1:80", Plan::Bridge(Reason::Loopback)),
            ("169.254.0.1:80", Plan::Bridge(Reason::LinkLocal)),
            ("169.254.1.2:5432", Plan::HostPort(Route { interface: 1, ..route })),
            ("169.254.1.2:5433", Plan::Bridge(Reason::LinkLocal)),
            ("169.254.1.3:5432", Plan::Bridge(Reason::LinkLocal)),
            ("192.0.2.7:5432", Plan::Host(route)),
        ] {
            assert_eq!(MadeUp::new().plan(to, |_| {}), expected, "{to}");
        }
    }

    #[test]
    fn the_address_alone_tells_of_localhost_and_of_neighbours_on_the_bridge() {
        let (pairs, mut bridge) = (MadeUp::new().attachments, MadeUp::new().attachments);
        bridge[0].network.options.local = Local::Bridge;
        for (attachments, to, expected) in [
            (&bridge, "10.200.1.3:80", Some(Reason::PodmanNetwork)),
            (&pairs, "10.200.1.3:80", None),
            (&pairs, "10.200.1.2:80", Some(Reason::Loopback)),
            (&bridge, "[::1]:80", Some(Reason::Loopback)),
            (&bridge, "10.200.1.1:53", None),
            (&bridge, "127.0.0.1:0", None),
            (&bridge, "192.0.2.7:80", None),
        ] {
            assert_eq!(stays_inside(attachments, to.parse().unwrap()), expected, "{to}");
        }
    }

    #[test]
    fn landlock_a_mode_limit_and_unreadable_routes_stop_every_path() {
        for to in ["192.0.2.7:80", "10.200.2.2:80", "10.200.1.3:80", "169.254.1.2:5432"] {
            assert_eq!(MadeUp::new().plan(to, |connect| connect.restricted = true), Plan::Bridge(Reason::Landlock));
            assert_eq!(MadeUp::new().plan(to, |connect| connect.max_mode = Mode::Off), Plan::Bridge(Reason::Mode));
            let mut unreadable = MadeUp { readable: false, ..MadeUp::new() };
            assert_eq!(unreadable.plan(to, |_| {}), Plan::Bridge(Reason::Unreadable));
        }
    }

    #[test]
    fn what_a_program_has_bound_must_be_kept() {
        let other = |connect: &mut Connect| connect.bound_address = Some([10, 200, 1, 9].into());
        assert_eq!(MadeUp::new().plan("10.200.2.2:80", other), Plan::Bridge(Reason::OwnRoute));
        let port = |connect: &mut Connect| connect.bound_port = 5000;
        assert_eq!(MadeUp::new().plan("10.200.1.3:80", port), Plan::Bridge(Reason::BoundPort));
        assert!(matches!(MadeUp::new().plan("192.0.2.7:80", port), Plan::Host(_)));
    }
}
