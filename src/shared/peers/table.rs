//! What supervisors look up at a `connect`. Each change makes a new table, which shares its nodes with the old one.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use ipnet::IpNet;

use super::Id;
use super::node::{Container, Health, Node};
use super::ticket::{self, Key, Purpose, Serial, Ticket};

static TICKETS: AtomicU64 = AtomicU64::new(0);

/// Stands in a ticket for an address that does not matter.
pub const NOWHERE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

/// Another node.
#[derive(Clone, Debug)]
pub struct Peer {
    pub id: Id,
    pub node: Node,
    pub health: Health,
    pub endpoints: usize,
    /// Each address's place in `node.containers`.
    places: HashMap<IpAddr, usize>,
    /// Listed, but the node has said since that they are gone.
    stale: Arc<RwLock<BTreeSet<SocketAddr>>>,
}

impl Peer {
    pub fn new(id: Id, node: Node, health: Health) -> Self {
        let containers = node.containers.iter().enumerate();
        let places = containers.flat_map(|(place, found)| found.ports.keys().map(move |&ip| (ip, place))).collect();
        Self { id, endpoints: node.endpoints(), node, health, places, stale: Arc::default() }
    }

    fn holder(&self, address: IpAddr) -> Option<&Container> {
        self.places.get(&address).map(|&place| &self.node.containers[place])
    }

    /// The container with this address, and whether it is known to listen there.
    fn find(&self, to: SocketAddr) -> Option<(Id, bool)> {
        let container = self.holder(to.ip())?;
        let fresh = || self.stale.read().is_ok_and(|stale| !stale.contains(&to));
        Some((container.id, container.ports[&to.ip()].contains(&to.port()) && fresh()))
    }

    /// The container stays known: forgetting it would let its name lead to the next one with its address.
    pub fn mark_stale(&self, endpoint: SocketAddr, container: Option<Id>) {
        if container.is_some_and(|id| self.find(endpoint) == Some((id, true))) {
            self.stale.write().unwrap_or_else(PoisonError::into_inner).insert(endpoint);
        }
    }
}

/// Addresses that a container has just given up, with its ID and name, and until when they stay its own. The resolver
/// may still give them out, and a program may be between its lookup and its `connect`.
#[derive(Clone, Debug, Default)]
pub struct RecentAddresses(HashMap<IpAddr, (Id, String, Instant)>);

impl RecentAddresses {
    const HELD: Duration = Duration::from_secs(1);

    pub fn note(&mut self, old: &Peer, new: Option<&Peer>, now: Instant) {
        self.0.retain(|_, (.., until)| now < *until);
        for container in &old.node.containers {
            let kept =
                |address| new.and_then(|new| new.holder(address)).is_some_and(|holder| holder.id == container.id);
            for &address in container.ports.keys().filter(|address| !kept(**address)) {
                self.0.insert(address, (container.id, container.name().to_owned(), now + Self::HELD));
            }
        }
    }

    /// A successor of the same name has the address at once.
    fn holder(&self, address: IpAddr, peer: &Peer) -> Option<Id> {
        let (id, name, until) = self.0.get(&address)?;
        let succeeded = peer.holder(address).is_some_and(|new| new.name() == name);
        (!succeeded && Instant::now() < *until).then_some(*id)
    }
}

/// This node, as it signs tickets.
#[derive(Clone, Debug)]
pub struct Signer {
    pub id: Id,
    pub run: u64,
    /// Never empty. The first is the cluster's secret; some nodes still go by the others.
    pub keys: Vec<Key>,
}

pub struct Table {
    signer: Arc<Signer>,
    /// The live nodes, by the first address of each lease.
    leases: BTreeMap<IpAddr, (IpNet, Arc<Peer>)>,
    vacated: RecentAddresses,
}

impl Table {
    pub fn new<'a>(signer: Arc<Signer>, peers: impl Iterator<Item = &'a Arc<Peer>>, vacated: RecentAddresses) -> Self {
        let live = peers.filter(|peer| peer.health != Health::Down);
        let leases =
            live.flat_map(|peer| peer.node.subnets.iter().map(|&net| (net.network(), (net, Arc::clone(peer)))));
        Self { signer, leases: leases.collect(), vacated }
    }

    pub fn route_to(&self, to: SocketAddr) -> Option<NodeRoute> {
        let to = SocketAddr::new(to.ip().to_canonical(), to.port());
        let (_, (lease, peer)) = self.leases.range(..=to.ip()).next_back()?;
        let found = self.vacated.holder(to.ip(), peer).map(|id| (id, false)).or_else(|| peer.find(to));
        lease.contains(&to.ip()).then(|| NodeRoute {
            listed: found.is_some_and(|(_, listed)| listed),
            ..NodeRoute::new(&self.signer, peer, to, found.map(|(container, _)| container))
        })
    }
}

/// The table of each multinode network, by network ID. Clones share them.
#[derive(Clone, Default)]
pub struct Tables(Arc<RwLock<BTreeMap<String, Arc<Table>>>>);

impl Tables {
    /// Puts a network's table in place, or takes it away.
    pub fn install(&self, network_id: &str, table: Option<Table>) {
        let mut tables = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let old = match table {
            Some(table) => tables.insert(network_id.to_owned(), Arc::new(table)),
            None => tables.remove(network_id),
        };
        // Freeing it takes a while, and supervisors wait for the lock.
        drop(tables);
        drop(old);
    }

    /// How to reach a container of another node. It does no I/O.
    pub fn route_to(&self, network_id: &str, to: SocketAddr) -> Option<NodeRoute> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).get(network_id)?.route_to(to)
    }
}

#[derive(Clone, Debug)]
pub struct NodeRoute {
    /// The other node's port.
    pub node: SocketAddr,
    /// Whether the endpoint is known to listen.
    pub listed: bool,
    signer: Arc<Signer>,
    key: Id,
    receiver: Id,
    boot: u64,
    server: SocketAddr,
    container: Option<Id>,
}

impl NodeRoute {
    pub fn new(signer: &Arc<Signer>, peer: &Peer, server: SocketAddr, container: Option<Id>) -> Self {
        let Node { address: node, key, boot, .. } = peer.node;
        Self { node, listed: false, signer: Arc::clone(signer), key, receiver: peer.id, boot, server, container }
    }

    /// Good for one connection. Port 0 in `client` stands for that connection's own source port.
    pub fn ticket(&self, purpose: Purpose, client: SocketAddr) -> [u8; ticket::LENGTH] {
        let (Self { receiver, boot, server, container, .. }, Signer { id, run, keys }) = (self, &*self.signer);
        let serial = Serial { run: *run, count: TICKETS.fetch_add(1, Relaxed) };
        let (receiver, boot, server, container) = (*receiver, *boot, *server, *container);
        let key = keys.iter().find(|key| key.id == self.key).unwrap_or(&keys[0]);
        Ticket { purpose, sender: *id, receiver, boot, serial, client, server, container }.seal(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::peers::node::tests::node;

    fn table(peers: &[Arc<Peer>]) -> Table {
        let signer = Signer { id: Id(9), run: 1, keys: vec![Key::new("new"), Key::new("old")] };
        Table::new(Arc::new(signer), peers.iter(), RecentAddresses::default())
    }

    fn way(table: &Table, to: &str) -> Option<(bool, Option<Id>)> {
        table.route_to(to.parse().unwrap()).map(|way| (way.listed, way.container))
    }

    #[test]
    fn an_address_leads_to_the_live_node_that_has_leased_it() {
        let peer = |(n, health): (u8, _)| Arc::new(Peer::new(Id(n.into()), node(n), health));
        let table = table(&[(1, Health::Suspect), (3, Health::Down)].map(peer));
        assert_eq!(way(&table, "[::ffff:10.90.1.2]:6379"), Some((true, Some(Id(0xdb)))));
        assert_eq!(way(&table, "[fd90:0:0:1::2]:6379"), Some((false, Some(Id(0xdb)))));
        assert_eq!(way(&table, "10.90.1.255:80"), Some((false, None)));
        for nowhere in ["10.90.0.2:80", "10.90.2.0:80", "10.90.3.2:6379", "[fd90::2]:80"] {
            assert_eq!(way(&table, nowhere), None, "{nowhere}");
        }
    }

    #[test]
    fn a_stale_endpoint_is_probed_and_still_only_for_its_container() {
        let (peer, db) = (Arc::new(Peer::new(Id(1), node(1), Health::Up)), "10.90.1.2:6379");
        let table = table(&[Arc::clone(&peer)]);
        peer.mark_stale(db.parse().unwrap(), Some(Id(7)));
        assert_eq!(way(&table, db), Some((true, Some(Id(0xdb)))));
        peer.mark_stale(db.parse().unwrap(), Some(Id(0xdb)));
        assert_eq!(way(&table, db), Some((false, Some(Id(0xdb)))));
    }

    #[test]
    fn an_address_leads_to_its_next_holder_only_after_a_while_or_under_the_same_name() {
        let after = |name: &str, noted| {
            let mut next = node(1);
            (next.containers[0].id, next.containers[0].names) = (Id(7), vec![name.into()]);
            let next = Arc::new(Peer::new(Id(1), next, Health::Up));
            let mut table = table(&[Arc::clone(&next)]);
            table.vacated.note(&Peer::new(Id(1), node(1), Health::Up), Some(&next), noted);
            way(&table, "10.90.1.2:6379").unwrap()
        };
        let (recent, past) = (Instant::now() + Duration::from_secs(3600), Instant::now() - RecentAddresses::HELD);
        assert_eq!(after("other", recent), (false, Some(Id(0xdb))));
        assert_eq!([after("db", recent), after("other", past)], [(true, Some(Id(7))); 2]);
    }

    #[test]
    fn each_ticket_is_new_and_sealed_with_the_secret_that_its_receiver_goes_by() {
        let old = [Key::new("old")];
        let table = table(&[Arc::new(Peer::new(Id(1), Node { key: old[0].id, ..node(1) }, Health::Up))]);
        let way = table.route_to("10.90.1.2:6379".parse().unwrap()).unwrap();
        let [first, second] = [(); 2].map(|()| Ticket::open(&way.ticket(Purpose::Connect, NOWHERE), &old).unwrap());
        assert_ne!(first.serial, second.serial);
    }
}
