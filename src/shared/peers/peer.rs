//! Another node of a cluster, indexed by its containers' addresses.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::{PoisonError, RwLock};
use std::time::{Duration, Instant};

use super::Id;
use super::node::{Container, Health, Node};

/// Threads share it in an `Arc`, so its visible fields never change. A new record makes a new `Peer`.
#[derive(Debug)]
pub struct Peer {
    pub(crate) id: Id,
    pub node: Node,
    pub health: Health,
    pub endpoints: usize,
    /// Indexes into `node.containers`.
    by_address: HashMap<IpAddr, usize>,
    /// Endpoints that `node` lists, but that the node has since reported closed.
    stale: RwLock<BTreeSet<SocketAddr>>,
}

/// Compares identity, which is enough to notice a new record, and costs nothing however large that is.
impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Peer {
    pub(crate) fn new(id: Id, node: Node, health: Health) -> Self {
        let containers = node.containers.iter().enumerate();
        let by_address = containers.flat_map(|(at, found)| found.ports.keys().map(move |&ip| (ip, at))).collect();
        Self { id, endpoints: node.endpoints(), node, health, by_address, stale: RwLock::default() }
    }

    pub(crate) fn is_live(&self) -> bool {
        self.health != Health::Down
    }

    pub(crate) fn container_at(&self, address: IpAddr) -> Option<&Container> {
        self.by_address.get(&address).map(|&index| &self.node.containers[index])
    }

    /// The container with this address, and whether it is known to listen on this port.
    pub(crate) fn find(&self, to: SocketAddr) -> Option<(Id, bool)> {
        let container = self.container_at(to.ip())?;
        let fresh = || self.stale.read().is_ok_and(|stale| !stale.contains(&to));
        Some((container.id, container.ports[&to.ip()].contains(&to.port()) && fresh()))
    }

    /// Notes that a port has closed. The container stays listed, or its name could lead to the address's next owner.
    pub(crate) fn mark_stale(&self, endpoint: SocketAddr, container: Option<Id>) {
        if container.is_some_and(|id| self.find(endpoint) == Some((id, true))) {
            self.stale.write().unwrap_or_else(PoisonError::into_inner).insert(endpoint);
        }
    }
}

/// Addresses that containers have just freed, each with the container's ID and name, and until when it stays reserved.
/// The resolver may still give them out, and a program may be between its lookup and its `connect`.
#[derive(Clone, Debug, Default)]
pub(crate) struct RecentAddresses(HashMap<IpAddr, (Id, String, Instant)>);

impl RecentAddresses {
    pub(crate) const RESERVED_FOR: Duration = Duration::from_secs(1);

    /// Reserves the addresses that a node's containers lose when its record changes from `old` to `new`.
    pub(crate) fn reserve(&mut self, old: &Peer, new: Option<&Peer>, now: Instant) {
        self.0.retain(|_, (.., until)| now < *until);
        for container in &old.node.containers {
            let kept = |ip| new.and_then(|new| new.container_at(ip)).is_some_and(|owner| owner.id == container.id);
            for &address in container.ports.keys().filter(|address| !kept(**address)) {
                self.0.insert(address, (container.id, container.name().to_owned(), now + Self::RESERVED_FOR));
            }
        }
    }

    /// The container for which `address` is reserved. A new container of the same name ends the reservation.
    pub(crate) fn owner(&self, address: IpAddr, peer: &Peer) -> Option<Id> {
        let (id, name, until) = self.0.get(&address)?;
        let replaced = peer.container_at(address).is_some_and(|new| new.name() == name);
        (!replaced && Instant::now() < *until).then_some(*id)
    }
}
