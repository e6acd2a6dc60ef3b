//! What a container's network looks like right now: the facts that [`crate::policy`] decides on.

mod layer;
pub mod nftables;
mod routes;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use layer::Layer;
use routes::{Exit, Question, Routes};

use crate::policy::{self, Facts, Hop, HostHop, Mode, OwnHop, Path, PodmanHop, Reason, Verdict};
use crate::state::Attachment;
use crate::sys::netlink::Netlink;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Key {
    /// A destination, and the address that the program has bound.
    Out(SocketAddr, Option<IpAddr>),
    /// A client, and the host's address that it dialled.
    In(IpAddr, Option<IpAddr>),
}

#[derive(Debug)]
pub struct View {
    own: Layer,
    podman: Layer,
    host: Routes,
    host_events: Netlink,
    pub host_cookie: u64,
    pub podman_inode: u64,
    /// The record's list, for the labels of sockets.
    pub addresses: Vec<IpAddr>,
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
        let host_events = Netlink::subscribe(libc::NETLINK_ROUTE, &routes::GROUPS)?;
        Ok(Self {
            podman_inode: nix::sys::stat::fstat(&podman)?.st_ino,
            addresses: Vec::new(),
            own: Layer::open(NetNs::new(own)?, false)?,
            podman: Layer::open(NetNs::new(podman)?, true)?,
            host: Routes::open()?,
            host_cookie: tcp::namespace(&host_events)?,
            host_events,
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

    pub fn cookie(&self) -> u64 {
        self.own.cookie
    }

    /// These turn readable at a change, each with whether it is the container's own. Call [`Self::invalidate`] then.
    pub fn event_sockets(&self) -> impl Iterator<Item = (BorrowedFd<'_>, bool)> {
        let outer = self.podman.event_sockets().chain([self.host_events.as_fd()]);
        self.own.event_sockets().map(|fd| (fd, true)).chain(outer.map(|fd| (fd, false)))
    }

    pub fn invalidate(&mut self) {
        self.read_at = None;
    }

    pub fn configure(&mut self, attachments: &[Attachment], vigilant: bool) {
        (self.attachments, self.vigilant) = (attachments.to_vec(), vigilant);
        self.invalidate();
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
        self.host_events.drain(|_, _| false);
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
        Ok(Facts { path, own_rules: &self.own.rules, podman_rules: &self.podman.rules, network })
    }

    fn attachment(&self, hop: Hop<OwnHop>) -> Option<&Attachment> {
        match hop {
            Hop::Out(hop) => self.attachments.get(hop.attachment?),
            _ => None,
        }
    }

    fn trace(&mut self, key: Key) -> Path {
        let (to, port, own_source, host_source) = match key {
            Key::Out(to, bound) => (to.ip(), to.port(), bound, None),
            Key::In(client, dialled) => (client, 0, None, dialled),
        };
        let own = self.own_hop(to, Question { from: own_source, port, ..Question::default() });
        let network = self.attachment(own).map(|attachment| attachment.network.clone());
        let podman = match (own, &network) {
            (Hop::Out(hop), Some(network)) => self.podman_hop(to, port, hop.source, &network.bridge),
            _ => Hop::Nowhere,
        };
        let chosen =
            network.and_then(|network| network.options.outbound_interface).filter(|_| matches!(key, Key::Out(..)));
        Path {
            own,
            podman,
            host: self.host_hop(to, Question { from: host_source, port, ..Question::default() }, chosen),
        }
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
            Some(PodmanHop { uplink: link.kind == "tun" && link.ethernet, direct: exit.direct })
        })
    }

    fn host_hop(&mut self, to: IpAddr, question: Question, chosen: Option<String>) -> Hop<HostHop> {
        let hop = match (self.host.lookup(to, question), chosen) {
            (Hop::Local, _) => Hop::Local,
            (_, Some(name)) => match self.host.link_named(&name) {
                Some(link) => self.host.lookup(to, Question { leaving: Some(link.index), ..question }),
                None => Hop::Nowhere,
            },
            (hop, None) => hop,
        };
        hop.and_then(|exit| Some(HostHop { interface: exit.interface, direct: exit.direct }))
    }

    /// The verdict on a `connect`. No address may be mapped, here or below.
    pub fn outbound(&mut self, cap: Mode, to: SocketAddr, bound: Option<IpAddr>) -> Verdict {
        if let Some(reason) = policy::by_address(to.ip()) {
            return Verdict::Leave(reason);
        }
        let facts = self.facts(Key::Out(to, bound));
        facts.map_or(Verdict::Leave(Reason::Unreadable), |facts| policy::outbound(&facts, cap, to.ip()))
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

    /// Whether an open, switched connection has to end. `own` is the address that the program sees.
    pub fn is_cut_off(&mut self, own: SocketAddr, peer: SocketAddr) -> io::Result<bool> {
        if !self
            .attachments
            .iter()
            .flat_map(|attachment| &attachment.addresses)
            .any(|address| address.addr() == own.ip())
        {
            return Ok(true);
        }
        let local = self.is_local(peer.ip(), None)?;
        let key = if local { Key::In(anywhere(peer.ip()), None) } else { Key::Out(peer, None) };
        Ok(policy::is_cut_off(&self.facts(key)?, [own, peer], local))
    }
}
