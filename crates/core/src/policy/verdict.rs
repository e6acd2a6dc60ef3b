//! The conditions under which a connection is switched, for each kind of connection, and under which an open one is
//! reset. A host socket must reach only what the container could have reached over its bridge.

use std::net::{IpAddr, SocketAddr};

use super::{Accept, Local, Loopback, Mode, Options, Pin, Reason, Rules, Unsupervised};

/// The index of `lo` in every namespace.
pub const LOOPBACK_INTERFACE: u32 = 1;

/// What one namespace's routes do with an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop<T> {
    Nowhere,
    Local,
    Out(T),
}

impl<T> Hop<T> {
    /// Maps the details of [`Hop::Out`]. If `describe` returns `None`, the hop leads nowhere.
    pub fn and_then<U>(self, describe: impl FnOnce(T) -> Option<U>) -> Hop<U> {
        match self {
            Self::Nowhere => Hop::Nowhere,
            Self::Local => Hop::Local,
            Self::Out(hop) => describe(hop).map_or(Hop::Nowhere, Hop::Out),
        }
    }
}

/// The route out of the container. In each kind of hop, `direct` says that the route has no gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnHop {
    pub source: IpAddr,
    pub direct: bool,
    /// The index of the attachment whose interface, address and gateway the route uses, if it uses all three.
    pub attachment: Option<usize>,
    /// The route goes to the gateway of another of Podman's networks.
    pub other_network: bool,
}

/// The route out of Podman's rootless namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PodmanHop {
    /// Through pasta or slirp4netns, rather than a bridge.
    pub uplink: bool,
    pub direct: bool,
    /// pasta would drop the connection, or send it to another address.
    pub translated: bool,
    /// The address is that of `host.containers.internal`.
    pub host_alias: bool,
}

/// The route out of the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostHop {
    pub interface: u32,
    pub direct: bool,
    /// The user has named the interface, in `outbound_interface` or to pasta.
    pub chosen: bool,
    /// The source address that the user has named to pasta.
    pub from: Option<IpAddr>,
    /// Packets may leave by another interface: by firewall marks, a multipath route, or a second one on the subnet.
    pub ambiguous: bool,
}

/// The three routing decisions that an unswitched packet would meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub own: Hop<OwnHop>,
    pub podman: Hop<PodmanHop>,
    pub host: Hop<HostHop>,
}

/// How to set up the socket of a switched connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The container's address, as the program is to see it.
    pub source: IpAddr,
    /// The host's interface that leads to the peer now.
    pub interface: u32,
    /// The socket is bound to that interface.
    pub pinned: bool,
    /// The host's address that the socket is to send from, if the user has named one.
    pub from: Option<IpAddr>,
    pub mtu: Option<u16>,
}

impl Route {
    /// The route of a pair, over the loopback of its own namespace.
    pub fn of_pair(source: IpAddr) -> Self {
        Self { source, interface: LOOPBACK_INTERFACE, pinned: true, from: None, mtu: None }
    }
}

/// How to switch a connection, or why not to.
pub type Verdict = Result<Route, Reason>;

/// Everything that a verdict rests on. No address in it is IPv4-mapped.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub path: Path,
    pub own_rules: &'a Rules,
    pub podman_rules: &'a Rules,
    /// The options of the network in [`OwnHop::attachment`], and whether it is internal.
    pub network: Option<(&'a Options, bool)>,
    /// The container's host sockets are sealed.
    pub sealed: bool,
}

/// Why connections with this address are never switched, whatever the routes. `None` for an ordinary unicast address.
pub fn by_address(address: IpAddr) -> Option<Reason> {
    let (link_local, special) = match address {
        IpAddr::V4(v4) => (v4.is_link_local(), v4.is_broadcast() || v4.octets()[0] == 0),
        IpAddr::V6(v6) => (v6.is_unicast_link_local(), v6.segments()[..6] == [0; 6]),
    };
    if address.is_loopback() || address.is_unspecified() {
        Some(Reason::Loopback)
    } else if link_local {
        Some(Reason::LinkLocal)
    } else {
        (special || address.is_multicast()).then_some(Reason::NotUnicast)
    }
}

impl<'a> Facts<'a> {
    /// The source address and the network's options, if the container's routes lead to a bypass network's gateway.
    fn gateway(&self) -> Result<(IpAddr, &'a Options), Reason> {
        match (self.path.own, self.network) {
            (Hop::Local, _) => Err(Reason::Loopback),
            (Hop::Out(OwnHop { direct: true, .. }), Some(_)) => Err(Reason::PodmanNetwork),
            (Hop::Out(_), Some((_, true))) => Err(Reason::Internal),
            (Hop::Out(hop), Some((options, false))) => Ok((hop.source, options)),
            _ => Err(Reason::OwnRoute),
        }
    }

    /// The hop and the network's options, if the container's routes lead onto a bypass network of at least this mode.
    fn onto_network(&self, max_mode: Mode, needed: Mode) -> Result<(OwnHop, &'a Options), Reason> {
        match (self.path.own, self.network) {
            (Hop::Local, _) => Err(Reason::Loopback),
            (Hop::Out(_), Some((options, _))) if options.mode.min(max_mode) < needed => Err(Reason::Mode),
            (Hop::Out(hop), Some((options, _))) => Ok((hop, options)),
            _ => Err(Reason::OwnRoute),
        }
    }

    /// Names the first of the two namespaces that has a rule that may stop this connection.
    fn blocking_firewall(&self, ends: [SocketAddr; 2]) -> Option<Reason> {
        let found = [(self.own_rules, Reason::OwnFirewall), (self.podman_rules, Reason::PodmanFirewall)];
        found.into_iter().find(|(rules, _)| rules.may_stop(ends)).map(|(_, reason)| reason)
    }

    fn uplink(&self) -> Result<PodmanHop, Reason> {
        match self.path.podman {
            Hop::Out(hop) if hop.uplink => Ok(hop),
            // pasta gives Podman's namespace the host's address.
            Hop::Local if self.path.host == Hop::Local => Err(Reason::HostAddress),
            Hop::Out(_) | Hop::Local => Err(Reason::PodmanNetwork),
            Hop::Nowhere => Err(Reason::PodmanRoute),
        }
    }

    fn require_no_rules(&self) -> Result<(), Reason> {
        let found = [
            (self.own_rules.filters, Reason::OwnFirewall),
            (self.own_rules.selective_routing, Reason::OwnRoute),
            (self.podman_rules.filters, Reason::PodmanFirewall),
            (self.podman_rules.selective_routing, Reason::PodmanRoute),
        ];
        found.into_iter().find(|&(present, _)| present).map_or(Ok(()), |(_, reason)| Err(reason))
    }

    fn host(&self) -> Result<HostHop, Reason> {
        match self.path.host {
            Hop::Out(hop) if hop.interface != LOOPBACK_INTERFACE => Ok(hop),
            Hop::Local => Err(Reason::HostAddress),
            _ => Err(Reason::HostRoute),
        }
    }

    /// Whether a host socket needs the pin, as its only guard or beside the seal.
    fn needs_pin(&self, options: &Options) -> bool {
        !self.sealed || options.pin == Pin::Always
    }

    fn route(&self, source: IpAddr, options: &Options, host: HostHop) -> Route {
        let pinned = host.chosen || self.needs_pin(options);
        Route { source, interface: host.interface, pinned, from: host.from, mtu: options.mtu }
    }

    /// The route back to a client whose connection came in on `arrived`. A pinned socket would neither hear nor answer
    /// a client whose packets take another interface.
    fn route_back(&self, source: IpAddr, options: &Options, arrived: Option<u32>) -> Verdict {
        let route = self.route(source, options, self.host()?);
        let asymmetric = route.pinned && arrived.is_some_and(|arrived| arrived != route.interface);
        if asymmetric { Err(Reason::HostRoute) } else { Ok(route) }
    }

    /// Leaves a connection to the bridge if the pin could hold it on another interface than the host would choose.
    fn unless_pin_misroutes(&self, route: Route) -> Verdict {
        match self.path.host {
            Hop::Out(host) if route.pinned && host.ambiguous && !host.chosen => Err(Reason::Pin),
            _ => Ok(route),
        }
    }

    /// Like [`Self::gateway`], if also the mode is at least `needed` and no rule expects to see the packets.
    fn outside_source(&self, max_mode: Mode, needed: Mode) -> Result<(IpAddr, &'a Options), Reason> {
        let (source, options) = self.gateway()?;
        if options.mode.min(max_mode) < needed {
            return Err(Reason::Mode);
        }
        self.require_no_rules().map(|()| (source, options))
    }
}

/// Decides on a `connect` to the outside. `max_mode` is the container's own limit on the mode of its networks.
pub(super) fn outbound(facts: &Facts<'_>, max_mode: Mode, to: IpAddr) -> Verdict {
    by_address(to).map_or(Ok(()), Err)?;
    let (source, options) = facts.outside_source(max_mode, Mode::Egress)?;
    if options.exclude.iter().any(|range| range.contains(&to)) {
        return Err(Reason::Excluded);
    }
    let uplink = facts.uplink()?;
    if uplink.translated {
        return Err(Reason::Pasta);
    }
    let host = facts.host()?;
    // An address that is on the link in Podman's namespace, but not on the host, is one that slirp4netns emulates.
    if uplink.direct && !host.direct && !host.chosen {
        return Err(Reason::PodmanRoute);
    }
    facts.unless_pin_misroutes(facts.route(source, options, host))
}

/// Decides on a `connect` to one of the network's `host_ports`. `None` if it is no such.
pub(super) fn host_port(facts: &Facts<'_>, max_mode: Mode, to: SocketAddr) -> Option<Verdict> {
    let is_alias = matches!(facts.path.podman, Hop::Out(PodmanHop { host_alias: true, .. }));
    facts.network.filter(|(options, _)| is_alias && options.host_ports.contains(&to.port()))?;
    Some(to_loopback(facts, max_mode, to))
}

/// Decides on a `connect` whose host socket may go to the host's loopback.
pub(super) fn to_loopback(facts: &Facts<'_>, max_mode: Mode, to: SocketAddr) -> Verdict {
    let (source, options) = facts.outside_source(max_mode, Mode::Egress)?;
    if options.exclude.iter().any(|range| range.contains(&to.ip())) {
        return Err(Reason::Excluded);
    }
    // Pinned to `lo`, a used socket could reach every other port there.
    let route = Route { source, interface: LOOPBACK_INTERFACE, pinned: false, from: None, mtu: None };
    (!facts.needs_pin(options)).then_some(route).ok_or(Reason::HostPort)
}

/// Decides on a client from another machine, whose connection came in on the host's interface `arrived`.
///
/// A host socket is handed only to a container that could have connected to the client itself.
pub fn inbound(facts: &Facts<'_>, max_mode: Mode, client: IpAddr, arrived: Option<u32>) -> Verdict {
    by_address(client).map_or(Ok(()), Err)?;
    let (source, options) = facts.outside_source(max_mode, Mode::Full)?;
    facts.uplink()?;
    facts.unless_pin_misroutes(facts.route_back(source, options, arrived)?)
}

/// Decides on a client on the host itself. `facts` are those of any address beyond the gateway.
pub fn inbound_local(facts: &Facts<'_>, max_mode: Mode, arrived: Option<u32>) -> Verdict {
    let ((options, _), interface) = facts.network.zip(arrived).ok_or(Reason::LocalClient)?;
    // A socket pinned to `lo` could still reach the host's local services, so that takes `loopback=switch`.
    match options.loopback {
        Loopback::Auto if !facts.needs_pin(options) => {}
        Loopback::Switch => {}
        _ => return Err(Reason::LocalClient),
    }
    let (source, _) = facts.outside_source(max_mode, Mode::Full)?;
    Ok(facts.route(source, options, HostHop { interface, ..HostHop::default() }))
}

/// Decides whether clients may go straight to a host listener in the container, where no client is looked at. `facts`
/// are those of any address beyond the gateway.
pub fn direct(facts: &Facts<'_>, max_mode: Mode) -> Verdict {
    let (source, options) = facts.outside_source(max_mode, Mode::Full)?;
    let is_allowed = options.accept == Accept::Direct && !facts.needs_pin(options);
    is_allowed.then(|| facts.route(source, options, HostHop::default())).ok_or(Reason::Direct)
}

/// Decides on a connection with a container on another host, in either direction. [`Path::host`] leads to that host.
///
/// No bridge leads there, so only a rule that may concern this very connection is an obstacle. `port` is the
/// container's, and `arrived` the interface on which a client came in.
pub fn remote(facts: &Facts<'_>, max_mode: Mode, port: u16, peer: SocketAddr, arrived: Option<u32>) -> Verdict {
    let (OwnHop { source, .. }, options) = facts.onto_network(max_mode, Mode::Multinode)?;
    let obstacles = [
        (facts.network.is_some_and(|(_, internal)| internal), Reason::Internal),
        (options.exclude.iter().any(|range| range.contains(&peer.ip())), Reason::Excluded),
        (facts.own_rules.diverts, Reason::OwnFirewall),
        (facts.podman_rules.diverts, Reason::PodmanFirewall),
    ];
    let obstacle = obstacles.into_iter().find(|&(present, _)| present).map(|(_, reason)| reason);
    obstacle.or_else(|| facts.blocking_firewall([(source, port).into(), peer])).map_or(Ok(()), Err)?;
    facts.route_back(source, options, arrived)
}

/// Decides on a `connect` to a container of the same network. For a pair, returns its source address and its kind.
///
/// Rules of the container's or of the user's expect to see packets, so they keep every connection on the bridge.
pub(super) fn neighbour(facts: &Facts<'_>, max_mode: Mode, to: IpAddr) -> Result<(IpAddr, Local), Reason> {
    match (facts.path.own, facts.network) {
        (Hop::Out(OwnHop { direct: true, .. }), Some((options, _))) if options.local != Local::Bridge => {
            let (hop, _) = facts.onto_network(max_mode, Mode::Egress)?;
            if options.exclude.iter().any(|range| range.contains(&to)) {
                return Err(Reason::Excluded);
            }
            facts.require_no_rules().map(|()| (hop.source, options.local))
        }
        (Hop::Local, _) => Err(Reason::Loopback),
        _ => Err(Reason::PodmanNetwork),
    }
}

/// Whether a pair, or a connection with another host's container, has to end.
pub fn must_reset_between_containers(facts: &Facts<'_>, ends: [SocketAddr; 2]) -> bool {
    facts.onto_network(Mode::Off, Mode::Off).is_err() || facts.blocking_firewall(ends).is_some()
}

/// Whether a connection that was switched earlier has to end, because it would not get through unswitched.
pub fn must_reset(facts: &Facts<'_>, ends: [SocketAddr; 2], local_client: bool) -> bool {
    // `podman network connect` can move the default route, and on a stock bridge that ends no connection.
    let moved = matches!(facts.path.own, Hop::Out(OwnHop { other_network: true, .. }));
    (!moved && (facts.gateway().is_err() || (!local_client && facts.uplink().is_err())))
        || facts.blocking_firewall(ends).is_some()
}

/// A new container's highest usable mode, or why it needs no supervisor. Each network is `(mode, is_internal)`.
pub fn supervision(networks: impl Iterator<Item = (Mode, bool)>, max_mode: Option<Mode>) -> Result<Mode, Unsupervised> {
    let highest =
        networks.filter(|(_, internal)| !internal).map(|(mode, _)| mode).max().ok_or(Unsupervised::Internal)?;
    Some(highest.min(max_mode.unwrap_or(Mode::HIGHEST))).filter(|&mode| mode > Mode::Off).ok_or(Unsupervised::ModeOff)
}

#[cfg(test)]
mod tests;
