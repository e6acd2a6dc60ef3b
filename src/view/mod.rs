//! What a container's network looks like right now: the facts that [`crate::policy`] decides on.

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

use host::Host;
pub use host::has_vrf;
use layer::Layer;
pub use routes::{address, octets};
use trace::Key;
use uplink::Uplink;

use crate::policy::{self, Facts, Hop, HostHop, Local, Mode, OwnHop, Path, Pin, Reason, Verdict};
use crate::state::{Attachment, Network, Record};
use crate::switched::{Connection, Labels, Way};
use crate::sys::netns::NetNs;
use crate::sys::tcp;

const MOST_PATHS: usize = 1024;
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
    pub host_cookie: u64,
    pub podman_inode: u64,
    pub labels: Labels,
    /// The seal holds in this namespace.
    sealed: bool,
    attachments: Vec<Attachment>,
    /// The container can use `iptables-legacy`, so each decision looks for it.
    vigilant: bool,
    paths: HashMap<Key, Path>,
    read_at: Option<Instant>,
    /// The event sockets have been drained since this was last cleared.
    pub drained: bool,
    /// Something has changed that may cut off open connections. Whoever checks them clears it.
    pub unsettled: bool,
}

impl View {
    pub fn open(own: OwnedFd, podman: OwnedFd) -> io::Result<Self> {
        let host = Host::open()?;
        Ok(Self {
            podman_inode: nix::sys::stat::fstat(&podman)?.st_ino,
            labels: Labels::default(),
            sealed: false,
            own: Layer::open(NetNs::new(own)?, false)?,
            podman: Layer::open(NetNs::new(podman)?, true)?,
            host_cookie: tcp::namespace(host.events())?,
            host,
            uplink: Uplink::default(),
            attachments: Vec::new(),
            vigilant: false,
            paths: HashMap::new(),
            read_at: None,
            drained: false,
            unsettled: false,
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

    /// The multinode network on which `address` would be another host's container.
    pub fn cluster_of(&self, address: IpAddr) -> Option<&Network> {
        let near = self.attachments.iter().any(|attachment| attachment.is_on_link(address));
        let mut networks = self.attachments.iter().map(|attachment| &attachment.network);
        networks.find(|network| !near && network.options.spans(address))
    }

    /// The network that makes pairs, on which `address` would be a neighbour.
    pub fn pairing_with(&self, address: IpAddr) -> Option<&Network> {
        let found = self.attachments.iter().find(|attachment| attachment.is_on_link(address));
        found.map(|attachment| &attachment.network).filter(|network| network.options.local != Local::Bridge)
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
        self.unsettled |= self.sealed && !sealed;
        (self.attachments, self.labels, self.sealed) = (record.attachments.clone(), Labels::of(record), sealed);
        self.vigilant = record.containers.iter().any(|container| container.net_admin);
        self.invalidate();
    }

    pub fn is_sealed(&self) -> bool {
        self.sealed
    }

    /// The smallest of its networks' `mtu` options.
    pub fn mtu(&self) -> Option<u16> {
        self.attachments.iter().filter_map(|attachment| attachment.network.options.mtu).min()
    }

    pub fn is_vigilant(&self) -> bool {
        self.vigilant
    }

    pub fn refresh(&mut self) -> io::Result<()> {
        if self.read_at.is_some_and(|at| at.elapsed() < FRESH_FOR) && !(self.vigilant && self.own.legacy_appeared()) {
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
        self.unsettled |= self.host.reload(pins)? && (pins || chooses);
        for layer in [&mut self.own, &mut self.podman] {
            layer.look_for_legacy_files();
            self.unsettled |= layer.reload()?;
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
            if self.paths.len() >= MOST_PATHS {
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

    /// The verdict on a `connect`. No address may be mapped, here or below.
    pub fn outbound(&mut self, cap: Mode, to: SocketAddr, bound: Option<IpAddr>) -> Verdict {
        let facts = self.facts(Key::Out(to, bound));
        facts.map_or(Verdict::Leave(Reason::Unreadable), |facts| policy::outbound(&facts, cap, to.ip()))
    }

    /// The verdict on a connection between the container's `port` and `peer`, a container of the host at `node`.
    /// `arrived` is the interface on which a client came in.
    pub fn remote(&mut self, cap: Mode, port: u16, peer: SocketAddr, node: IpAddr, arrived: Option<u32>) -> Verdict {
        let facts = self.facts(Key::Peer(peer.ip(), Some(node)));
        facts.map_or(Verdict::Leave(Reason::Unreadable), |facts| policy::remote(&facts, cap, port, peer, arrived))
    }

    /// The source address and the way, if a `connect` to a neighbour is to be a pair.
    pub fn neighbour(&mut self, cap: Mode, to: SocketAddr, bound: Option<IpAddr>) -> Result<(IpAddr, Local), Reason> {
        policy::neighbour(&self.facts(Key::Out(to, bound)).map_err(|_| Reason::Unreadable)?, cap, to.ip())
    }

    fn is_local(&mut self, peer: IpAddr, dialled: Option<IpAddr>) -> io::Result<bool> {
        Ok(peer.is_loopback() || Some(peer) == dialled || self.facts(Key::In(peer, dialled))?.path.host == Hop::Local)
    }

    /// The verdict on a client of a published port.
    pub fn inbound(&mut self, cap: Mode, client: IpAddr, dialled: IpAddr, arrived: Option<u32>) -> Verdict {
        let decided = self.is_local(client, Some(dialled)).and_then(|local| {
            Ok(match local {
                true => policy::inbound_local(&self.facts(Key::In(anywhere(client), None))?, cap, arrived),
                false => policy::inbound(&self.facts(Key::In(client, Some(dialled)))?, cap, client, arrived),
            })
        });
        decided.unwrap_or(Verdict::Leave(Reason::Unreadable))
    }

    /// Where the host would send an open connection's packets if its socket were not pinned, or only by the user.
    pub fn host_hop(&mut self, connection: &Connection) -> io::Result<Hop<HostHop>> {
        let [own, peer] = connection.real;
        let key = match connection.way {
            Way::Remote(remote) => Key::Peer(remote.ip(), Some(peer.ip())),
            _ if connection.inbound => Key::In(peer.ip(), Some(own.ip())),
            _ => Key::Out(peer, Some(connection.local.ip())),
        };
        Ok(self.facts(key)?.path.host)
    }

    /// Open connections are about to be checked. Gives whether the host has begun to route by marks since the last time.
    pub fn settle(&mut self) -> bool {
        self.unsettled = false;
        std::mem::take(&mut self.host.new_marks)
    }

    /// That check has failed.
    pub fn unsettle(&mut self, new_marks: bool) {
        self.unsettled = true;
        self.host.new_marks |= new_marks;
    }

    /// Whether an open, switched connection has to end. `own` is the address that the program sees, and
    /// `outside` says that the peer is no container.
    pub fn is_cut_off(&mut self, own: SocketAddr, peer: SocketAddr, outside: bool) -> io::Result<bool> {
        if !self
            .attachments
            .iter()
            .flat_map(|attachment| &attachment.addresses)
            .any(|address| address.addr() == own.ip())
        {
            return Ok(true);
        }
        if !outside {
            return Ok(policy::is_parted(&self.facts(Key::Peer(peer.ip(), None))?, [own, peer]));
        }
        let local = self.is_local(peer.ip(), None)?;
        let key = if local { Key::In(anywhere(peer.ip()), None) } else { Key::Out(peer, None) };
        Ok(policy::is_cut_off(&self.facts(key)?, [own, peer], local))
    }
}
