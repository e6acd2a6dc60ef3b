//! A [`View`] reads the routes and firewall rules of a container, of Podman's rootless namespace and of the host into
//! the facts that [`bypassd_core::policy`] decides on. It caches them until the kernel announces a change.

mod host;
mod host_alias;
mod layer;
pub mod nftables;
mod trace;
mod uplink;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use bypassd_core::policy::{self, Facts, Hop, HostHop, Mode, OwnHop, Path, Pin, Reason, Verdict};
use bypassd_core::record::{Attachment, Record};
use bypassd_core::stand_in;
use bypassd_sys::netns::NetNs;
use bypassd_sys::tcp;

use super::switched::{Connection, Labels, PathKind};
use host::Host;
use trace::{Target, Tracer, attachment_of};
use uplink::Uplink;

pub(crate) use host::{default_source, has_vrf};
pub(crate) use host_alias::HostAlias;
pub(crate) use layer::{Layer, RulesetCache};

const MAX_CACHED_PATHS: usize = 1024;
/// How long a change can go unseen if the kernel does not announce it.
const MAX_AGE: Duration = Duration::from_secs(1);

/// The IPv4 address of `host.containers.internal`, for a container with this attachment.
pub(crate) fn host_alias(attachment: &Attachment) -> Option<IpAddr> {
    Uplink::read(attachment.resolver.parent()?).host_alias()
}

/// One of the three network namespaces that a view is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Own,
    Podman,
    Host,
}

#[derive(Debug)]
pub(crate) struct View {
    own: Layer,
    podman: Layer,
    host: Host,
    uplink: Uplink,
    host_cookie: u64,
    podman_inode: u64,
    owner: String,
    labels: Labels,
    /// The container's host sockets are sealed, so they need no pin.
    sealed: bool,
    attachments: Vec<Attachment>,
    /// The container can use `iptables-legacy`, so each decision looks for it.
    has_net_admin: bool,
    paths: HashMap<Target, Path>,
    read_at: Option<Instant>,
    /// The event sockets have been drained since the last [`Self::take_drained`].
    drained: bool,
    needs_recheck: bool,
}

impl View {
    pub(crate) fn open(own_netns: OwnedFd, podman_netns: OwnedFd, cache: RulesetCache) -> io::Result<Self> {
        let host = Host::open()?;
        Ok(Self {
            podman_inode: nix::sys::stat::fstat(&podman_netns)?.st_ino,
            labels: Labels::default(),
            owner: String::new(),
            sealed: false,
            own: Layer::open(NetNs::new(own_netns)?, None)?,
            podman: Layer::open(NetNs::new(podman_netns)?, Some(cache))?,
            host_cookie: tcp::namespace(host.events())?,
            host,
            uplink: Uplink::default(),
            attachments: Vec::new(),
            has_net_admin: false,
            paths: HashMap::new(),
            read_at: None,
            drained: false,
            needs_recheck: false,
        })
    }

    pub(crate) fn namespace(&self) -> &NetNs {
        self.own.namespace()
    }

    pub(crate) fn podman_namespace(&self) -> &NetNs {
        self.podman.namespace()
    }

    pub(crate) fn is_multinode(&self) -> bool {
        self.attachments.iter().any(|attachment| !attachment.network.options.cluster_subnet.is_empty())
    }

    pub(crate) fn attachments(&self) -> &[Attachment] {
        &self.attachments
    }

    pub(crate) fn labels(&self) -> &Labels {
        &self.labels
    }

    pub(crate) fn host_cookie(&self) -> u64 {
        self.host_cookie
    }

    pub(crate) fn podman_inode(&self) -> u64 {
        self.podman_inode
    }

    /// Whether the event sockets have been drained since the last time that this was asked.
    pub(crate) fn take_drained(&mut self) -> bool {
        std::mem::take(&mut self.drained)
    }

    /// Whether something has changed, since [`Self::begin_recheck`], that may forbid open connections.
    pub(crate) fn needs_recheck(&self) -> bool {
        self.needs_recheck
    }

    /// Asks for a check of open connections, after a change that the kernel has not announced to this view.
    pub(crate) fn request_recheck(&mut self) {
        self.needs_recheck = true;
    }

    /// The cookie of the container's network namespace.
    pub(crate) fn cookie(&self) -> u64 {
        self.own.cookie()
    }

    /// Call [`Self::invalidate`] when one of these turns readable.
    pub(crate) fn event_sockets(&self) -> impl Iterator<Item = (BorrowedFd<'_>, Scope)> {
        let own = self.own.event_sockets().map(|fd| (fd, Scope::Own));
        own.chain(self.podman.event_sockets().map(|fd| (fd, Scope::Podman))).chain([(self.host.events(), Scope::Host)])
    }

    pub(crate) fn invalidate(&mut self) {
        self.read_at = None;
    }

    /// Takes the container's networks from its record. `host_seals` says that this host can seal sockets.
    pub(crate) fn configure(&mut self, record: &Record, host_seals: bool) {
        let sealed = host_seals && record.unsealed(&record.owner).is_none();
        self.needs_recheck |= self.sealed && !sealed;
        (self.attachments, self.labels, self.sealed) = (record.attachments.clone(), Labels::of(record), sealed);
        self.owner.clone_from(&record.owner);
        self.has_net_admin = record.containers.iter().any(|container| container.net_admin);
        self.invalidate();
    }

    /// The ID of the container for which Podman made the namespace.
    pub(crate) fn owner(&self) -> &str {
        &self.owner
    }

    /// The address from which the container's routes send to `to`, unless they keep it inside.
    pub(crate) fn source_towards(&mut self, to: SocketAddr, bound: Option<IpAddr>) -> Option<IpAddr> {
        if let Hop::Out(hop) = self.outbound_facts(to, bound).ok()?.path.own { Some(hop.source) } else { None }
    }

    pub(crate) fn is_sealed(&self) -> bool {
        self.sealed
    }

    /// The smallest `mtu` option among the container's networks.
    pub(crate) fn mtu(&self) -> Option<u16> {
        self.attachments.iter().filter_map(|attachment| attachment.network.options.mtu).min()
    }

    pub(crate) fn has_net_admin(&self) -> bool {
        self.has_net_admin
    }

    /// Reads the routes and rules again, if they were invalidated or are too old.
    pub(crate) fn refresh(&mut self) -> io::Result<()> {
        let is_fresh = self.read_at.is_some_and(|at| at.elapsed() < MAX_AGE);
        if is_fresh && !(self.has_net_admin && self.own.legacy_appeared()) {
            return Ok(());
        }
        (self.read_at, self.drained) = (None, true);
        self.paths.clear();
        // Podman's directory for networks, which has the uplink's PID file, is the parent of the resolver's.
        let directory = self.attachments.first().and_then(|attachment| attachment.resolver.parent());
        self.uplink = directory.map(Uplink::read).unwrap_or_default();
        let options = || self.attachments.iter().map(|attachment| &attachment.network.options);
        let pins = !self.sealed || options().any(|options| options.pin == Pin::Always);
        let names_interface =
            self.uplink.names_an_interface() || options().any(|options| options.outbound_interface.is_some());
        self.needs_recheck |= self.host.reload(pins)? && (pins || names_interface);
        for layer in [&mut self.own, &mut self.podman] {
            self.needs_recheck |= layer.reload()?;
        }
        self.read_at = Some(Instant::now());
        Ok(())
    }

    /// Whether rules in either namespace keep every connection on the bridge.
    pub(crate) fn has_filters(&mut self) -> bool {
        self.filtered_by().is_some()
    }

    pub(crate) fn filtered_by(&mut self) -> Option<Reason> {
        let unreadable = self.refresh().err().map(|_| Reason::Unreadable);
        let own = self.own.rules().filters.then_some(Reason::OwnFirewall);
        unreadable.or(own).or(self.podman.rules().filters.then_some(Reason::PodmanFirewall))
    }

    fn facts(&mut self, target: Target) -> io::Result<Facts<'_>> {
        self.refresh()?;
        let path = self.paths.get(&target).copied().unwrap_or_else(|| {
            if self.paths.len() >= MAX_CACHED_PATHS {
                self.paths.clear();
            }
            let (own, podman, host) = (self.own.routes(), self.podman.routes(), &mut self.host);
            let path = Tracer { own, podman, host, uplink: &self.uplink, attachments: &self.attachments }.trace(target);
            self.paths.insert(target, path);
            path
        });
        let network = attachment_of(&self.attachments, path.own).map(|found| &found.network);
        let network = network.map(|network| (&network.options, network.internal));
        Ok(Facts { path, own_rules: self.own.rules(), podman_rules: self.podman.rules(), network, sealed: self.sealed })
    }

    /// The facts for a `connect` from the address `bound`. No method of this type takes an IPv4-mapped address.
    pub(crate) fn outbound_facts(&mut self, to: SocketAddr, bound: Option<IpAddr>) -> io::Result<Facts<'_>> {
        self.facts(Target::Outbound(to, bound))
    }

    /// The facts for a connection with `peer`, a container of the host at `node`.
    pub(crate) fn peer_facts(&mut self, peer: IpAddr, node: IpAddr) -> io::Result<Facts<'_>> {
        self.facts(Target::Container(peer, Some(node)))
    }

    /// The verdict on a connection between the container's `port` and `peer`, a container of the host at `node`.
    /// `arrived` is the interface on which a client came in.
    pub(crate) fn remote(
        &mut self,
        max_mode: Mode,
        port: u16,
        peer: SocketAddr,
        node: IpAddr,
        arrived: Option<u32>,
    ) -> Verdict {
        let facts = self.peer_facts(peer.ip(), node).or(Err(Reason::Unreadable))?;
        policy::remote(&facts, max_mode, port, peer, arrived)
    }

    pub(crate) fn is_host_address(&mut self, peer: IpAddr, host_address: Option<IpAddr>) -> io::Result<bool> {
        let is_evident = peer.is_loopback() || Some(peer) == host_address;
        Ok(is_evident || self.facts(Target::Inbound(peer, host_address))?.path.host == Hop::Local)
    }

    fn inbound_target(&self, client: IpAddr, host_address: IpAddr) -> Target {
        let mut own = self.attachments.iter().flat_map(|attachment| &attachment.addresses);
        match client.is_ipv6() && own.all(|own| own.addr().is_ipv4()) {
            true => Target::InboundIpv6(client, Some(host_address)),
            false => Target::Inbound(client, Some(host_address)),
        }
    }

    /// Whether this is the container's own address, or one on a link of its.
    pub(crate) fn is_near(&mut self, peer: IpAddr) -> bool {
        let own = self.facts(Target::Container(peer, None)).map(|facts| facts.path.own);
        matches!(own, Ok(Hop::Local | Hop::Out(OwnHop { direct: true, .. })))
    }

    /// The verdict on a client of a published port, which connected to `host_address` on the interface `arrived`.
    pub(crate) fn inbound(
        &mut self,
        max_mode: Mode,
        client: IpAddr,
        host_address: IpAddr,
        arrived: Option<u32>,
    ) -> Verdict {
        let local = self.is_host_address(client, Some(host_address)).or(Err(Reason::Unreadable))?;
        let target = if local { Target::local_client(client) } else { self.inbound_target(client, host_address) };
        let facts = self.facts(target).or(Err(Reason::Unreadable))?;
        match local {
            true => policy::inbound_local(&facts, max_mode, arrived),
            false => policy::inbound(&facts, max_mode, client, arrived),
        }
    }

    /// The verdict on all clients of a host listener in the container.
    pub(crate) fn direct(&mut self, max_mode: Mode) -> Verdict {
        let facts = self.facts(Target::local_client(Ipv4Addr::LOCALHOST.into())).or(Err(Reason::Unreadable))?;
        policy::direct(&facts, max_mode)
    }

    /// An IPv4 address of the host's that is no loopback address.
    pub(crate) fn host_ipv4(&mut self) -> Option<IpAddr> {
        self.host.own_ipv4()
    }

    /// Where the host would now send an open connection's packets, if pinned only to an interface that the user named.
    pub(crate) fn host_hop(&mut self, connection: &Connection) -> io::Result<Hop<HostHop>> {
        let [own, peer] = connection.real;
        let target = match connection.path {
            PathKind::Remote(remote) => Target::Container(remote.ip(), Some(peer.ip())),
            _ if connection.inbound => Target::Inbound(peer.ip(), Some(own.ip())),
            _ => Target::Outbound(peer, Some(connection.local.ip())),
        };
        Ok(self.facts(target)?.path.host)
    }

    /// Starts a check of open connections. Returns whether the host has got a rule for firewall marks since the last.
    pub(crate) fn begin_recheck(&mut self) -> bool {
        self.needs_recheck = false;
        self.host.take_new_mark_rule()
    }

    /// Keeps the check due after it has failed. Pass what [`Self::begin_recheck`] returned.
    pub(crate) fn fail_recheck(&mut self, new_mark_rule: bool) {
        self.needs_recheck = true;
        self.host.restore_new_mark_rule(new_mark_rule);
    }

    /// Whether an open, switched connection has to end. `own` is the address that the program sees, and
    /// `outside` says that the peer is no container.
    pub(crate) fn must_reset(&mut self, own: SocketAddr, peer: SocketAddr, outside: bool) -> io::Result<bool> {
        let mut addresses = self.attachments.iter().flat_map(|attachment| &attachment.addresses);
        if !addresses.any(|address| address.addr() == own.ip()) {
            return Ok(true);
        }
        if !outside {
            let facts = self.facts(Target::Container(peer.ip(), None))?;
            return Ok(policy::must_reset_between_containers(&facts, [own, peer]));
        }
        let local = self.is_host_address(peer.ip(), None)?;
        let (target, own) = match own.is_ipv4() && peer.is_ipv6() {
            true => (Target::InboundIpv6(peer.ip(), None), (stand_in::CONTAINER, own.port()).into()),
            false if local => (Target::local_client(peer.ip()), own),
            false => (Target::Outbound(peer, None), own),
        };
        Ok(policy::must_reset(&self.facts(target)?, [own, peer], local))
    }
}
