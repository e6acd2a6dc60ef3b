//! What a container's network looks like right now: the facts that [`bypassd_core::policy`] decides on.

mod host;
mod layer;
pub mod nftables;
mod routes;
mod trace;
mod uplink;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use bypassd_core::policy::{self, Facts, Hop, HostHop, Mode, OwnHop, Path, Pin, Reason, Verdict};
use bypassd_core::record::{Attachment, Record};
use bypassd_sys::netns::NetNs;
use bypassd_sys::tcp;

use super::switched::{Connection, Labels, PathKind};
use host::Host;
use layer::Layer;
use trace::Key;
use uplink::Uplink;

pub use host::{default_source, has_vrf};
pub use layer::RulesetCache;

const MAX_PATHS: usize = 1024;
/// How long a change can go unseen if the kernel does not announce it.
const FRESH_FOR: Duration = Duration::from_secs(1);

/// A dump of something that this kernel does not have is an empty one.
fn unless_absent(dumped: io::Result<()>) -> io::Result<()> {
    match dumped.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::EINVAL | libc::EOPNOTSUPP | libc::EAFNOSUPPORT)) => Ok(()),
        _ => dumped,
    }
}

/// An address of the same family that only a default route leads to. No packet is sent there.
fn anywhere(like: IpAddr) -> IpAddr {
    match like {
        IpAddr::V4(_) => Ipv4Addr::new(192, 0, 2, 1).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1).into(),
    }
}

#[derive(Debug)]
pub struct View {
    own: Layer,
    podman: Layer,
    host: Host,
    uplink: Uplink,
    host_cookie: u64,
    podman_inode: u64,
    labels: Labels,
    /// The seal holds in this namespace.
    sealed: bool,
    attachments: Vec<Attachment>,
    /// The container can use `iptables-legacy`, so each decision looks for it.
    has_net_admin: bool,
    paths: HashMap<Key, Path>,
    read_at: Option<Instant>,
    /// The event sockets have been drained since this was last cleared.
    drained: bool,
    /// Something has changed that may cut off open connections. Whoever checks them clears it.
    needs_recheck: bool,
}

impl View {
    pub fn open(own: OwnedFd, podman: OwnedFd, cache: RulesetCache) -> io::Result<Self> {
        let host = Host::open()?;
        Ok(Self {
            podman_inode: nix::sys::stat::fstat(&podman)?.st_ino,
            labels: Labels::default(),
            sealed: false,
            own: Layer::open(NetNs::new(own)?, None)?,
            podman: Layer::open(NetNs::new(podman)?, Some(cache))?,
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

    pub fn namespace(&self) -> &NetNs {
        &self.own.namespace
    }

    pub fn podman_namespace(&self) -> &NetNs {
        &self.podman.namespace
    }

    pub fn is_multinode(&self) -> bool {
        self.attachments.iter().any(|attachment| !attachment.network.options.cluster_subnet.is_empty())
    }

    pub fn attachments(&self) -> &[Attachment] {
        &self.attachments
    }

    pub fn labels(&self) -> &Labels {
        &self.labels
    }

    pub fn host_cookie(&self) -> u64 {
        self.host_cookie
    }

    pub fn podman_inode(&self) -> u64 {
        self.podman_inode
    }

    /// Whether the event sockets have been drained since the last time that this was asked.
    pub fn take_drained(&mut self) -> bool {
        std::mem::take(&mut self.drained)
    }

    /// Whether something has changed that may forbid open connections.
    pub fn needs_recheck(&self) -> bool {
        self.needs_recheck
    }

    /// For a change that the kernel has not announced to this view.
    pub fn request_recheck(&mut self) {
        self.needs_recheck = true;
    }

    pub fn cookie(&self) -> u64 {
        self.own.cookie
    }

    /// These turn readable at a change, each with whether it is the container's own. Call [`Self::invalidate`] then.
    pub fn event_sockets(&self) -> impl Iterator<Item = (BorrowedFd<'_>, bool)> {
        let outer = self.podman.event_sockets().chain([self.host.events()]);
        self.own.event_sockets().map(|fd| (fd, true)).chain(outer.map(|fd| (fd, false)))
    }

    pub fn invalidate(&mut self) {
        self.read_at = None;
    }

    /// `host_seals` says that the seal holds on this host.
    pub fn configure(&mut self, record: &Record, host_seals: bool) {
        let sealed = host_seals && record.unsealed(&record.owner).is_none();
        self.needs_recheck |= self.sealed && !sealed;
        (self.attachments, self.labels, self.sealed) = (record.attachments.clone(), Labels::of(record), sealed);
        self.has_net_admin = record.containers.iter().any(|container| container.net_admin);
        self.invalidate();
    }

    pub fn is_sealed(&self) -> bool {
        self.sealed
    }

    /// The smallest of its networks' `mtu` options.
    pub fn mtu(&self) -> Option<u16> {
        self.attachments.iter().filter_map(|attachment| attachment.network.options.mtu).min()
    }

    pub fn has_net_admin(&self) -> bool {
        self.has_net_admin
    }

    pub fn refresh(&mut self) -> io::Result<()> {
        if self.read_at.is_some_and(|at| at.elapsed() < FRESH_FOR)
            && !(self.has_net_admin && self.own.legacy_appeared())
        {
            return Ok(());
        }
        (self.read_at, self.drained) = (None, true);
        self.paths.clear();
        // Podman keeps the resolver's files in its directory for networks.
        let directory = self.attachments.first().and_then(|attachment| attachment.resolver.parent());
        self.uplink = directory.map(Uplink::read).unwrap_or_default();
        let options = || self.attachments.iter().map(|attachment| &attachment.network.options);
        let pins = !self.sealed || options().any(|options| options.pin == Pin::Always);
        let chooses = self.uplink.names_an_interface() || options().any(|options| options.outbound_interface.is_some());
        self.needs_recheck |= self.host.reload(pins)? && (pins || chooses);
        for layer in [&mut self.own, &mut self.podman] {
            layer.look_for_legacy_files();
            self.needs_recheck |= layer.reload()?;
        }
        self.read_at = Some(Instant::now());
        Ok(())
    }

    /// Whether rules in either namespace keep every connection on the bridge.
    pub fn has_filters(&mut self) -> bool {
        self.refresh().is_err() || self.own.rules.filters || self.podman.rules.filters
    }

    fn facts(&mut self, key: Key) -> io::Result<Facts<'_>> {
        self.refresh()?;
        let path = self.paths.get(&key).copied().unwrap_or_else(|| {
            if self.paths.len() >= MAX_PATHS {
                self.paths.clear();
            }
            let path = self.trace(key);
            self.paths.insert(key, path);
            path
        });
        let network = self.attachment(path.own).map(|found| (&found.network.options, found.network.internal));
        Ok(Facts { path, own_rules: &self.own.rules, podman_rules: &self.podman.rules, network, sealed: self.sealed })
    }

    fn attachment(&self, hop: Hop<OwnHop>) -> Option<&Attachment> {
        match hop {
            Hop::Out(hop) => self.attachments.get(hop.attachment?),
            _ => None,
        }
    }

    /// What a `connect` from the address `bound` would meet. No address may be mapped, here or below.
    pub fn outbound_facts(&mut self, to: SocketAddr, bound: Option<IpAddr>) -> io::Result<Facts<'_>> {
        self.facts(Key::Out(to, bound))
    }

    /// What a connection with `peer`, a container of the host at `node`, would meet.
    pub fn peer_facts(&mut self, peer: IpAddr, node: IpAddr) -> io::Result<Facts<'_>> {
        self.facts(Key::Peer(peer, Some(node)))
    }

    /// The verdict on a connection between the container's `port` and `peer`, a container of the host at `node`.
    /// `arrived` is the interface on which a client came in.
    pub fn remote(
        &mut self,
        max_mode: Mode,
        port: u16,
        peer: SocketAddr,
        node: IpAddr,
        arrived: Option<u32>,
    ) -> Verdict {
        let facts = self.peer_facts(peer.ip(), node);
        facts.map_or(Verdict::Leave(Reason::Unreadable), |facts| policy::remote(&facts, max_mode, port, peer, arrived))
    }

    fn is_local(&mut self, peer: IpAddr, dialled: Option<IpAddr>) -> io::Result<bool> {
        Ok(peer.is_loopback() || Some(peer) == dialled || self.facts(Key::In(peer, dialled))?.path.host == Hop::Local)
    }

    /// The verdict on a client of a published port.
    pub fn inbound(&mut self, max_mode: Mode, client: IpAddr, dialled: IpAddr, arrived: Option<u32>) -> Verdict {
        let decided = self.is_local(client, Some(dialled)).and_then(|local| {
            Ok(match local {
                true => policy::inbound_local(&self.facts(Key::In(anywhere(client), None))?, max_mode, arrived),
                false => policy::inbound(&self.facts(Key::In(client, Some(dialled)))?, max_mode, client, arrived),
            })
        });
        decided.unwrap_or(Verdict::Leave(Reason::Unreadable))
    }

    /// Where the host would send an open connection's packets if its socket were not pinned, or only by the user.
    pub fn host_hop(&mut self, connection: &Connection) -> io::Result<Hop<HostHop>> {
        let [own, peer] = connection.real;
        let key = match connection.way {
            PathKind::Remote(remote) => Key::Peer(remote.ip(), Some(peer.ip())),
            _ if connection.inbound => Key::In(peer.ip(), Some(own.ip())),
            _ => Key::Out(peer, Some(connection.local.ip())),
        };
        Ok(self.facts(key)?.path.host)
    }

    /// Open connections are about to be checked. Gives whether the host has begun to route by marks since the last time.
    pub fn begin_recheck(&mut self) -> bool {
        self.needs_recheck = false;
        std::mem::take(&mut self.host.new_marks)
    }

    /// That check has failed.
    pub fn fail_recheck(&mut self, new_marks: bool) {
        self.needs_recheck = true;
        self.host.new_marks |= new_marks;
    }

    /// Whether an open, switched connection has to end. `own` is the address that the program sees, and
    /// `outside` says that the peer is no container.
    pub fn must_reset(&mut self, own: SocketAddr, peer: SocketAddr, outside: bool) -> io::Result<bool> {
        if !self
            .attachments
            .iter()
            .flat_map(|attachment| &attachment.addresses)
            .any(|address| address.addr() == own.ip())
        {
            return Ok(true);
        }
        if !outside {
            return Ok(policy::must_reset_between_containers(&self.facts(Key::Peer(peer.ip(), None))?, [own, peer]));
        }
        let local = self.is_local(peer.ip(), None)?;
        let key = if local { Key::In(anywhere(peer.ip()), None) } else { Key::Out(peer, None) };
        Ok(policy::must_reset(&self.facts(key)?, [own, peer], local))
    }
}
