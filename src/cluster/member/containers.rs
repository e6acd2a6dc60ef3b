//! This node's containers on a multinode network, and the TCP ports that listen in them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bypassd_core::policy::Mode;
use bypassd_core::ports::Transport;
use bypassd_core::record::{Attachment, Record};
use bypassd_sys::listeners::ListenerTable;
use bypassd_sys::lock;
use bypassd_sys::netns::NetNs;
use ipnet::IpNet;
use nix::time::{ClockId, clock_gettime};
use tracing::warn;

use crate::net::view::Layer;
use crate::shared::peers::Id;
use crate::shared::peers::node::{Container, is_name};

/// The most names of one container: a node's record has to fit one value in Consul.
const MAX_NAMES: usize = 32;
const CACHE_FOR: Duration = Duration::from_millis(5);
/// A `listen` is reported before the kernel runs it, so its container is scanned again until this time has passed.
const RESCAN_FOR: Duration = Duration::from_millis(100);

/// What the registry has recorded of one container or pod on the network.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ContainerRecord {
    pub(crate) owner: String,
    /// aardvark-dns's directory.
    pub(crate) resolver: PathBuf,
    names: Vec<String>,
    addresses: Vec<IpAddr>,
    /// Whether other nodes may reach it.
    reachable: bool,
    /// Whether its supervisor can hand it their clients.
    takes_sockets: bool,
    net_admin: bool,
    interface: String,
    netns_inode: u64,
}

impl ContainerRecord {
    /// `host_seals` says that this host can seal sockets, as those for TLS have to be.
    pub(crate) fn new(record: &Record, attachment: &Attachment, host_seals: bool) -> Self {
        let mut names = Vec::new();
        for name in [&record.name].into_iter().chain(&attachment.aliases).filter(|name| is_name(name)) {
            if !names.contains(name) && names.len() < MAX_NAMES {
                names.push(name.clone());
            }
        }
        let accepts_clients = record.containers.iter().any(|container| {
            let allowed = container.mode.is_none_or(|limit| limit >= Mode::Multinode);
            container.unsupervised.is_none() && container.traps.accept && allowed
        });
        let can_encrypt = host_seals && record.unsealed(&record.owner).is_none() && !record.always_pins();
        Self {
            owner: record.owner.clone(),
            names,
            addresses: attachment.addresses.iter().map(IpNet::addr).collect(),
            resolver: attachment.resolver.clone(),
            reachable: !record.containers.is_empty() && attachment.network.options.mode == Mode::Multinode,
            takes_sockets: accepts_clients && (can_encrypt || !attachment.network.options.encrypt),
            net_admin: record.containers.iter().any(|container| container.net_admin),
            interface: attachment.interface.clone(),
            netns_inode: record.netns_inode,
        }
    }
}

/// A container that other nodes can reach. The main thread and the node port's thread share it.
pub(crate) struct LocalContainer {
    id: Id,
    record: ContainerRecord,
    interface: u32,
    /// The node port's thread has a socket of its own, so that it never waits while the main thread uses `list`.
    lookup: Mutex<ListenerTable>,
    list: Mutex<ListenerTable>,
    /// The last address that was found to listen, and when.
    found: Mutex<Option<(SocketAddr, Instant)>>,
    /// The rules of a container that may have its own.
    layer: Option<Mutex<Layer>>,
}

impl LocalContainer {
    fn new(record: ContainerRecord, netns: &OwnedFd) -> io::Result<Self> {
        let (interface, lookup, list) = NetNs::new(netns.try_clone()?)?.enter(|| {
            // The container may have renamed its interface. Then only listeners that are bound to no interface count.
            let interface = nix::net::if_::if_nametoindex(record.interface.as_str()).unwrap_or(0);
            Ok((interface, ListenerTable::open()?.into(), ListenerTable::open()?.into()))
        })?;
        let layer =
            record.net_admin.then(|| Layer::open(NetNs::new(netns.try_clone()?)?, None).map(Mutex::new)).transpose()?;
        Ok(Self {
            id: Id::of_container(&record.owner),
            record,
            interface,
            lookup,
            list,
            found: Mutex::default(),
            layer,
        })
    }

    /// Whether its clients have to take the tunnel, as they do where its own firewall expects to see them.
    pub(crate) fn is_unswitched(&self) -> bool {
        let has_rules = |layer: &mut Layer| layer.reload().is_err() || layer.rules().filters;
        !self.record.takes_sockets || self.layer.as_ref().is_some_and(|layer| has_rules(&mut lock(layer)))
    }

    pub(crate) fn id(&self) -> Id {
        self.id
    }

    pub(crate) fn owner(&self) -> &str {
        &self.record.owner
    }

    pub(crate) fn listens_at(&self, address: SocketAddr) -> bool {
        lock(&self.lookup).takes(Transport::Tcp, address, self.interface)
    }

    /// Like [`Self::listens_at`], but does not ask the kernel for each client of a burst. A client that comes just
    /// after the port has closed is reset either way.
    pub(crate) fn listens_at_cached(&self, address: SocketAddr) -> bool {
        let (mut found, now) = (lock(&self.found), Instant::now());
        if !found.is_some_and(|(last, at)| last == address && now < at + CACHE_FOR) {
            *found = self.listens_at(address).then_some((address, now));
        }
        found.is_some()
    }

    /// Reads the ports that listen now. If that fails, none is listed, and other nodes find them with a probe.
    fn scan(&self) -> Container {
        let listeners = lock(&self.list).all().unwrap_or_default();
        let ports_at = |address| -> BTreeSet<u16> {
            let serving = listeners.iter().filter(|listener| listener.serves(address, self.interface));
            serving.map(|listener| listener.address.port()).collect()
        };
        let ports: BTreeMap<_, _> = self.record.addresses.iter().map(|&ip| (ip, ports_at(ip))).collect();
        Container { id: self.id, names: self.record.names.clone(), ports, unswitched: self.is_unswitched() }
    }
}

#[derive(Default)]
pub(crate) struct LocalContainers {
    records: Vec<ContainerRecord>,
    /// The containers that other nodes can reach, by owner, each with the result of its last scan.
    reachable: BTreeMap<String, (Arc<LocalContainer>, Container)>,
    /// The owners with a recent `listen`, each with the time of the first scan after it.
    recent_listens: BTreeMap<String, Option<Instant>>,
}

impl LocalContainers {
    pub(crate) fn records(&self) -> &[ContainerRecord] {
        &self.records
    }

    /// The containers as this node's record lists them.
    pub(crate) fn listed(&self) -> Vec<Container> {
        self.reachable.values().map(|(_, listed)| listed.clone()).collect()
    }

    pub(crate) fn by_address(&self) -> HashMap<IpAddr, Arc<LocalContainer>> {
        let containers = self.reachable.values().map(|(container, _)| container);
        containers.flat_map(|found| found.record.addresses.iter().map(|&ip| (ip, Arc::clone(found)))).collect()
    }

    /// Gives whether anything has changed.
    pub(crate) fn replace(&mut self, found: Vec<(ContainerRecord, &OwnedFd)>) -> bool {
        if self.records.iter().eq(found.iter().map(|(record, _)| record)) {
            return false;
        }
        let mut earlier = std::mem::take(&mut self.reachable);
        for (record, netns) in found.iter().filter(|(record, _)| record.reachable) {
            let kept = earlier.remove(&record.owner).filter(|(container, _)| container.record == *record);
            let open = || LocalContainer::new(record.clone(), netns).map(Arc::new).map(|new| (new.clone(), new.scan()));
            match kept.map_or_else(open, Ok) {
                Ok(container) => drop(self.reachable.insert(record.owner.clone(), container)),
                Err(error) => warn!("other hosts cannot reach container {:.12}; restart it: {error}", record.owner),
            }
        }
        self.records = found.into_iter().map(|(record, _)| record).collect();
        true
    }

    /// Gives whether `owner` is one of the containers that are scanned.
    pub(crate) fn note_listen(&mut self, owner: &str) -> bool {
        self.reachable.contains_key(owner).then(|| self.recent_listens.insert(owner.to_owned(), None)).is_some()
    }

    /// Scans `all` containers, or those with a recent `listen`. Gives whether a port changed, and the CPU time used.
    pub(crate) fn scan(&mut self, all: bool, now: Instant) -> (bool, Duration) {
        let clock = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default();
        let (started, mut changed) = (clock(), false);
        for (owner, (container, listed)) in &mut self.reachable {
            if all || self.recent_listens.contains_key(owner) {
                changed |= std::mem::replace(listed, container.scan()) != *listed;
            }
        }
        self.recent_listens.retain(|_, first_scan| now - *first_scan.get_or_insert(now) < RESCAN_FOR);
        (changed, clock().saturating_sub(started))
    }

    /// The time until the next scan, or `None` if there is nothing to scan. After a `listen`, each pause is as long as
    /// the time since its first scan, so the pauses double.
    pub(crate) fn next_scan(&self, next_full_scan: Instant, now: Instant) -> Option<Duration> {
        let rescan = self.recent_listens.values().map(|first_scan| now - first_scan.unwrap_or(now)).min();
        (!self.reachable.is_empty()).then(|| rescan.unwrap_or(next_full_scan.saturating_duration_since(now)))
    }
}
