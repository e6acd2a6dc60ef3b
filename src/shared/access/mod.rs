//! The policies in force, with the containers that they are for. Supervisors, the filter and `explain` all decide by
//! the same [`Enforcement`], which the main thread replaces at each change.

mod interception;
mod lookups;
mod ruling;
mod subject;
mod tunnel;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use bypassd_core::access::{PeerName, Policy};
use bypassd_core::record::Attachment;
use parking_lot::{RwLock, RwLockReadGuard};

use super::meter::Account;
use super::peers::table::Tables;

pub(crate) use interception::{Announced, Interception};
pub(crate) use lookups::Lookups;
pub(crate) use ruling::Ruling;
pub(crate) use subject::{Subject, Target};
pub(crate) use tunnel::Tunnel;

/// A container's network namespace, on one network.
pub(crate) struct Member {
    pub(crate) owner: String,
    pub(crate) netns_inode: u64,
    pub(crate) account: Arc<Account>,
    /// Its name comes first.
    pub(crate) names: Vec<PeerName>,
    pub(crate) attachment: Attachment,
    /// From annotations.
    pub(crate) narrowing: Vec<Policy>,
}

impl Member {
    pub(crate) fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.attachment.addresses.iter().map(|address| address.addr())
    }
}

/// A network that has a policy, a proxy, inspection, or a container with rules of its own.
pub(crate) struct PolicyNetwork {
    pub(crate) policy: Arc<Policy>,
    pub(crate) lookups: Arc<Lookups>,
    pub(crate) interception: Option<Arc<Interception>>,
    /// The inode of Podman's namespace.
    pub(crate) podman: u64,
    pub(crate) host_alias: Option<IpAddr>,
    /// Never empty.
    pub(crate) members: Vec<Member>,
}

/// The positions of a network and of one of its members.
type Position = (usize, usize);

#[derive(Default)]
pub(crate) struct Enforcement {
    networks: Vec<PolicyNetwork>,
    by_owner: HashMap<String, Vec<Position>>,
    /// Each with the inode of Podman's namespace.
    by_address: HashMap<(u64, IpAddr), Position>,
    by_port: HashMap<(u64, u32), Position>,
    peers: Tables,
}

impl Enforcement {
    pub(crate) fn new(networks: Vec<PolicyNetwork>, peers: Tables) -> Self {
        let mut new = Self { peers, ..Self::default() };
        for (number, network) in networks.iter().enumerate() {
            for (at, member) in network.members.iter().enumerate().map(|(index, member)| ((number, index), member)) {
                new.by_owner.entry(member.owner.clone()).or_default().push(at);
                new.by_address.extend(member.addresses().map(|address| ((network.podman, address), at)));
                new.by_port.extend(member.attachment.bridge_port.map(|port| ((network.podman, port), at)));
            }
        }
        Self { networks, ..new }
    }

    fn at(&self, &(network, member): &Position) -> Subject<'_> {
        Subject { all: self, network: &self.networks[network], member: &self.networks[network].members[member] }
    }

    /// The members of each network.
    pub(crate) fn networks(&self) -> impl Iterator<Item = Vec<Subject<'_>>> {
        let members = |(number, network): (usize, &PolicyNetwork)| {
            (0..network.members.len()).map(|index| self.at(&(number, index))).collect()
        };
        self.networks.iter().enumerate().map(members)
    }

    /// A namespace, on each of its networks that is here.
    pub(crate) fn of(&self, owner: &str) -> impl Iterator<Item = Subject<'_>> + use<'_> {
        self.by_owner.get(owner).into_iter().flatten().map(|at| self.at(at))
    }

    /// The same on the network where it has this address.
    pub(crate) fn sending_from(&self, owner: &str, address: IpAddr) -> Option<Subject<'_>> {
        self.of(owner).find(|subject| subject.member.addresses().any(|own| own == address))
    }

    pub(crate) fn with_address(&self, podman: u64, address: IpAddr) -> Option<Subject<'_>> {
        self.by_address.get(&(podman, address)).map(|at| self.at(at))
    }

    pub(crate) fn at_port(&self, podman: u64, port: u32) -> Option<Subject<'_>> {
        self.by_port.get(&(podman, port)).map(|at| self.at(at))
    }

    /// Whether the namespace must not get a host socket that it could connect a second time.
    pub(crate) fn needs_seal(&self, owner: &str) -> bool {
        self.of(owner).any(|subject| subject.enforces(false))
    }

    /// Decides on a client of a published port, which has to pass the policies of all of the container's networks.
    pub(crate) fn client(&self, owner: &str, client: Target, explains: bool) -> Option<Ruling> {
        Ruling::strictest(self.of(owner).filter_map(|subject| subject.inbound(client, explains)))
    }
}

/// The current [`Enforcement`]. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct SharedEnforcement(Arc<RwLock<Arc<Enforcement>>>);

impl SharedEnforcement {
    pub(crate) fn current(&self) -> Arc<Enforcement> {
        Arc::clone(&self.0.read())
    }

    /// No change is made until this is dropped.
    pub(crate) fn hold(&self) -> RwLockReadGuard<'_, Arc<Enforcement>> {
        self.0.read()
    }

    pub(crate) fn replace(&self, new: Enforcement) {
        let _old = std::mem::replace(&mut *self.0.write(), Arc::new(new));
    }
}
