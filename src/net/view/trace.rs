//! Follows an address through the three routing decisions that an unswitched packet meets: in the container, in
//! Podman's rootless namespace and on the host. It only makes route lookups, and sends nothing.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use bypassd_core::policy::{Hop, HostHop, OwnHop, Path, PodmanHop};
use bypassd_core::record::Attachment;
use bypassd_sys::routes::{NextHop, Query, Routes, via_default_route};
use netlink_packet_route::link::InfoKind;

use super::host::Host;
use super::uplink::Uplink;

/// The other end of a connection, with all else that its path depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    /// A destination, and the address that the program has bound.
    Outbound(SocketAddr, Option<IpAddr>),
    /// A client, and the host's address that it connected to.
    Inbound(IpAddr, Option<IpAddr>),
    /// The same for an IPv6 client of a container that has only IPv4. Up to the host, it is judged as an IPv4 client
    /// beyond the gateway would be.
    InboundIpv6(IpAddr, Option<IpAddr>),
    /// Another container, and the address of its host if that matters.
    Container(IpAddr, Option<IpAddr>),
}

impl Target {
    /// A client on the host itself is judged as one beyond the gateway would be.
    pub(crate) fn local_client(client: IpAddr) -> Self {
        Self::Inbound(via_default_route(client), None)
    }
}

/// The container's interface on a bypass network that `hop` uses.
pub(crate) fn attachment_of(attachments: &[Attachment], hop: Hop<OwnHop>) -> Option<&Attachment> {
    match hop {
        Hop::Out(hop) => attachments.get(hop.attachment?),
        _ => None,
    }
}

pub(crate) struct Tracer<'a> {
    pub(crate) own: &'a mut Routes,
    pub(crate) podman: &'a mut Routes,
    pub(crate) host: &'a mut Host,
    pub(crate) uplink: &'a Uplink,
    pub(crate) attachments: &'a [Attachment],
}

impl Tracer<'_> {
    pub(crate) fn trace(mut self, target: Target) -> Path {
        let (to, port, own_source, host_source) = match target {
            Target::Outbound(to, bound) => (to.ip(), to.port(), bound, None),
            Target::Inbound(client, host_address) => (client, 0, None, host_address),
            Target::InboundIpv6(client, source) => {
                let host = self.host.hop(client, Query { source, ..Query::default() }, None);
                return Path { host, ..self.trace(Target::local_client(Ipv4Addr::LOCALHOST.into())) };
            }
            Target::Container(peer, node) => return self.trace_container(peer, node),
        };
        let own = self.own_hop(to, Query { source: own_source, port, ..Query::default() });
        let network = attachment_of(self.attachments, own).map(|attachment| &attachment.network);
        let podman = match (own, network) {
            (Hop::Out(hop), Some(network)) => self.podman_hop(to, port, hop.source, &network.bridge),
            _ => Hop::Nowhere,
        };
        let outbound = matches!(target, Target::Outbound(..));
        let named = network.and_then(|network| network.options.outbound_interface.as_deref());
        let chosen = named.or(self.uplink.interface(to)).filter(|_| outbound);
        let from = self.uplink.source(to).filter(|_| outbound);
        let host = self.host.hop(to, Query { source: from.or(host_source), port, ..Query::default() }, chosen);
        Path { own, podman, host: host.and_then(|hop| Some(HostHop { from, ..hop })) }
    }

    fn trace_container(&mut self, peer: IpAddr, node: Option<IpAddr>) -> Path {
        let own = match self.own_hop(peer, Query::default()) {
            Hop::Nowhere => self.cluster_gateway(peer).map_or(Hop::Nowhere, |to| self.own_hop(to, Query::default())),
            hop => hop,
        };
        let host = node.map_or(Hop::Nowhere, |node| match self.host.hop(node, Query::default(), None) {
            // The node is the daemon of another user of this host.
            Hop::Local => self
                .host
                .interface_with(node)
                .map_or(Hop::Local, |interface| Hop::Out(HostHop { interface, direct: true, ..HostHop::default() })),
            hop => hop,
        });
        Path { own, podman: Hop::Nowhere, host }
    }

    /// A container of the first release has only an `unreachable` route for a cluster's subnet. If only that route
    /// rejects `peer`, this returns the network's gateway, whose route is then used in place of the peer's.
    fn cluster_gateway(&mut self, peer: IpAddr) -> Option<IpAddr> {
        let attachment = self.attachments.iter().find(|attachment| attachment.network.options.spans(peer))?;
        let range = attachment.network.options.cluster_subnet.iter().find(|range| range.contains(&peer))?;
        let gateway = attachment.gateways.iter().find(|&gateway| range.contains(gateway))?;
        self.own.is_rejected_only_by(*range, peer).then_some(*gateway)
    }

    fn own_hop(&mut self, to: IpAddr, query: Query) -> Hop<OwnHop> {
        // `connect` looks the route up twice too, since rules may depend on the source that the first lookup chose.
        let hop = match self.own.lookup(to, query) {
            Hop::Out(NextHop { source, .. }) if source != query.source => {
                self.own.lookup(to, Query { source, ..query })
            }
            hop => hop,
        };
        hop.and_then(|next| {
            let (source, link) = (next.source?, self.own.link_at(next.interface)?);
            let is_veth = link.kind == Some(InfoKind::Veth);
            let attachment = self.attachments.iter().position(|attachment| {
                (is_veth && link.name == attachment.interface)
                    && attachment.addresses.iter().any(|own| own.addr() == source)
                    && (next.direct || next.gateway.is_some_and(|gateway| attachment.gateways.contains(&gateway)))
            });
            let mut ends_in_podman =
                || link.peer.and_then(|peer| self.podman.link_at(peer)).is_some_and(|end| end.peer == Some(link.index));
            let other_network = attachment.is_none()
                && !next.direct
                && is_veth
                && !self.attachments.iter().any(|known| known.interface == link.name)
                && ends_in_podman();
            Some(OwnHop { source, direct: next.direct, attachment, other_network })
        })
    }

    fn podman_hop(&mut self, to: IpAddr, port: u16, source: IpAddr, bridge: &str) -> Hop<PodmanHop> {
        let Some(bridge) = self.podman.link_named(bridge) else { return Hop::Nowhere };
        let query = Query { source: Some(source), port, input: Some(bridge.index), ..Query::default() };
        self.podman.lookup(to, query).and_then(|next| {
            let link = self.podman.link_at(next.interface)?;
            // pasta and slirp4netns sit behind a tap device. A VPN's tun device has the same kind, but no Ethernet.
            let uplink = link.kind == Some(InfoKind::Tun) && link.ethernet;
            let gateway = || match self.podman.lookup(via_default_route(to), Query::default()) {
                Hop::Out(default) => default.gateway,
                _ => None,
            };
            let (translated, host_alias) = (self.uplink.translates(to, gateway), self.uplink.host_alias() == Some(to));
            Some(PodmanHop { uplink, direct: next.direct, translated, host_alias })
        })
    }
}
