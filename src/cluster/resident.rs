//! A container of this node, as its cluster sees it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bypassd_core::policy::Mode;
use bypassd_core::record::{Attachment, Record};
use bypassd_sys::listeners::ListenerTable;
use bypassd_sys::lock;
use bypassd_sys::netns::NetNs;
use ipnet::IpNet;

use crate::shared::peers::Id;
use crate::shared::peers::node::{Container, is_name};

/// A node's record has to fit one of Consul's values.
const MAX_NAMES: usize = 32;
const FRESH_FOR: Duration = Duration::from_millis(5);

/// What the registry says of one namespace on the network.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContainerRecord {
    pub owner: String,
    pub names: Vec<String>,
    pub addresses: Vec<IpAddr>,
    /// aardvark-dns's directory.
    pub resolver: PathBuf,
    /// Whether it can be handed clients from other nodes.
    pub reachable: bool,
    interface: String,
    netns_inode: u64,
}

impl ContainerRecord {
    pub fn new(record: &Record, attachment: &Attachment) -> Self {
        let mut names = Vec::new();
        for name in [&record.name].into_iter().chain(&attachment.aliases).filter(|name| is_name(name)) {
            if !names.contains(name) && names.len() < MAX_NAMES {
                names.push(name.clone());
            }
        }
        let takes_guests = record.containers.iter().any(|container| {
            let allowed = container.mode.is_none_or(|limit| limit >= Mode::Multinode);
            container.unsupervised.is_none() && container.traps.accept && allowed
        });
        Self {
            owner: record.owner.clone(),
            names,
            addresses: attachment.addresses.iter().map(IpNet::addr).collect(),
            resolver: attachment.resolver.clone(),
            reachable: takes_guests && attachment.network.options.mode == Mode::Multinode,
            interface: attachment.interface.clone(),
            netns_inode: record.netns_inode,
        }
    }
}

pub struct LocalContainer {
    pub id: Id,
    pub tenancy: ContainerRecord,
    interface: u32,
    /// The node port has a socket of its own, so that it never waits for a long list.
    lookup: Mutex<ListenerTable>,
    list: Mutex<ListenerTable>,
    /// The last address that was found to listen, and when.
    found: Mutex<Option<(SocketAddr, Instant)>>,
}

impl LocalContainer {
    pub fn new(tenancy: ContainerRecord, netns: &OwnedFd) -> io::Result<Self> {
        let (interface, lookup, list) = NetNs::new(netns.try_clone()?)?.enter(|| {
            // The container may have renamed it. Then only listeners that are bound to no interface count.
            let interface = nix::net::if_::if_nametoindex(tenancy.interface.as_str()).unwrap_or(0);
            Ok((interface, ListenerTable::open()?.into(), ListenerTable::open()?.into()))
        })?;
        Ok(Self { id: Id::of_container(&tenancy.owner), tenancy, interface, lookup, list, found: Mutex::default() })
    }

    pub fn listens_at(&self, address: SocketAddr) -> bool {
        lock(&self.lookup).takes(address, self.interface)
    }

    /// As [`Self::listens_at`], but without asking again for each client of a rush. One that comes just after the port
    /// has closed is reset either way.
    pub fn takes_client(&self, address: SocketAddr) -> bool {
        let (mut found, now) = (lock(&self.found), Instant::now());
        if !found.is_some_and(|(last, at)| last == address && now < at + FRESH_FOR) {
            *found = self.listens_at(address).then_some((address, now));
        }
        found.is_some()
    }

    /// With the ports that listen at this moment. One that cannot be read is left out, and found by a probe.
    pub fn describe(&self) -> Container {
        let listeners = lock(&self.list).all().unwrap_or_default();
        let ports_at = |address| -> BTreeSet<u16> {
            let serving = listeners.iter().filter(|listener| listener.serves(address, self.interface));
            serving.map(|listener| listener.address.port()).collect()
        };
        let ports: BTreeMap<_, _> = self.tenancy.addresses.iter().map(|&ip| (ip, ports_at(ip))).collect();
        Container { id: self.id, names: self.tenancy.names.clone(), ports }
    }
}
