//! Following an address through the routes of the container, of Podman's namespace and of the host.

use std::net::{IpAddr, SocketAddr};

use bypassd_core::policy::{Hop, HostHop, OwnHop, Path, PodmanHop};

use super::routes::{Exit, Question};
use super::{View, anywhere};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// A destination, and the address that the program has bound.
    Out(SocketAddr, Option<IpAddr>),
    /// A client, and the host's address that it dialled.
    In(IpAddr, Option<IpAddr>),
    /// Another container, and the address of its host if that matters.
    Peer(IpAddr, Option<IpAddr>),
}

impl View {
    pub(super) fn trace(&mut self, key: Key) -> Path {
        let (to, port, own_source, host_source) = match key {
            Key::Out(to, bound) => (to.ip(), to.port(), bound, None),
            Key::In(client, dialled) => (client, 0, None, dialled),
            Key::Peer(peer, node) => return self.trace_peer(peer, node),
        };
        let own = self.own_hop(to, Question { from: own_source, port, ..Question::default() });
        let network = self.attachment(own).map(|attachment| attachment.network.clone());
        let podman = match (own, &network) {
            (Hop::Out(hop), Some(network)) => self.podman_hop(to, port, hop.source, &network.bridge),
            _ => Hop::Nowhere,
        };
        let outbound = matches!(key, Key::Out(..));
        let named = network.as_ref().and_then(|network| network.options.outbound_interface.as_deref());
        let chosen = named.or(self.uplink.interface(to)).filter(|_| outbound);
        let from = self.uplink.source(to).filter(|_| outbound);
        let host = self.host.hop(to, Question { from: from.or(host_source), port, ..Question::default() }, chosen);
        Path { own, podman, host: host.and_then(|hop| Some(HostHop { from, ..hop })) }
    }

    fn trace_peer(&mut self, peer: IpAddr, node: Option<IpAddr>) -> Path {
        let own = match self.own_hop(peer, Question::default()) {
            Hop::Nowhere => self.stand_in(peer).map_or(Hop::Nowhere, |near| self.own_hop(near, Question::default())),
            hop => hop,
        };
        let host = node.map_or(Hop::Nowhere, |node| match self.host.hop(node, Question::default(), None) {
            // Another user of this host.
            Hop::Local => self
                .host
                .holder_of(node)
                .map_or(Hop::Local, |interface| Hop::Out(HostHop { interface, direct: true, ..HostHop::default() })),
            hop => hop,
        });
        Path { own, podman: Hop::Nowhere, host }
    }

    /// The plugin makes the rest of a cluster unreachable, for all but us. Where nothing else does, the way to the
    /// network's gateway counts.
    fn stand_in(&mut self, peer: IpAddr) -> Option<IpAddr> {
        let attachment = self.attachments.iter().find(|attachment| attachment.network.options.spans(peer))?;
        let range = attachment.network.options.cluster_subnet.iter().find(|range| range.contains(&peer))?;
        let gateway = attachment.gateways.iter().find(|&gateway| range.contains(gateway))?;
        self.own.routes.only_refusal_is(*range, peer).then_some(*gateway)
    }

    fn own_hop(&mut self, to: IpAddr, question: Question) -> Hop<OwnHop> {
        let routes = &mut self.own.routes;
        // The kernel looks twice too: rules may depend on the source that the first lookup chose.
        let hop = match routes.lookup(to, question) {
            Hop::Out(Exit { source, .. }) if source != question.from => {
                routes.lookup(to, Question { from: source, ..question })
            }
            hop => hop,
        };
        hop.and_then(|exit| {
            let (source, link) = (exit.source?, routes.link_at(exit.interface)?);
            let attachment = self.attachments.iter().position(|attachment| {
                (link.kind == "veth" && link.name == attachment.interface)
                    && attachment.addresses.iter().any(|own| own.addr() == source)
                    && (exit.direct || exit.gateway.is_some_and(|gateway| attachment.gateways.contains(&gateway)))
            });
            let mut ends_in_podman = || {
                link.peer
                    .and_then(|peer| self.podman.routes.link_at(peer))
                    .is_some_and(|end| end.peer == Some(link.index))
            };
            let other_network = attachment.is_none()
                && !exit.direct
                && link.kind == "veth"
                && !self.attachments.iter().any(|known| known.interface == link.name)
                && ends_in_podman();
            Some(OwnHop { source, direct: exit.direct, attachment, other_network })
        })
    }

    fn podman_hop(&mut self, to: IpAddr, port: u16, source: IpAddr, bridge: &str) -> Hop<PodmanHop> {
        let routes = &mut self.podman.routes;
        let Some(bridge) = routes.link_named(bridge) else { return Hop::Nowhere };
        let question = Question { from: Some(source), port, arriving: Some(bridge.index), leaving: None };
        routes.lookup(to, question).and_then(|exit| {
            // pasta and slirp4netns sit behind a tap device. A VPN's tun device has the same kind, but no Ethernet.
            let link = routes.link_at(exit.interface)?;
            let gateway = || match routes.lookup(anywhere(to), Question::default()) {
                Hop::Out(exit) => exit.gateway,
                _ => None,
            };
            let translated = self.uplink.translates(to, gateway);
            Some(PodmanHop { uplink: link.kind == "tun" && link.ethernet, direct: exit.direct, translated })
        })
    }
}
