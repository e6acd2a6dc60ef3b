//! The routing table of a multinode network: which node has the container address that a `connect` names. Each change
//! makes a new table, which shares its nodes with the old one.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock};

use ipnet::IpNet;

use super::ticket::{self, Purpose, Signer, Ticket};
use super::{Id, Peer, RecentAddresses};

pub(crate) struct Table {
    signer: Arc<Signer>,
    /// The live nodes, by the first address of each lease.
    leases: BTreeMap<IpAddr, (IpNet, Arc<Peer>)>,
    recent: RecentAddresses,
}

impl Table {
    pub(crate) fn new<'a>(
        signer: Arc<Signer>,
        peers: impl Iterator<Item = &'a Arc<Peer>>,
        recent: RecentAddresses,
    ) -> Self {
        let live = peers.filter(|peer| peer.is_live());
        let leases =
            live.flat_map(|peer| peer.node.subnets.iter().map(|&net| (net.network(), (net, Arc::clone(peer)))));
        Self { signer, leases: leases.collect(), recent }
    }

    fn route_to(&self, to: SocketAddr) -> Option<NodeRoute> {
        let to = SocketAddr::new(to.ip().to_canonical(), to.port());
        let (_, (lease, peer)) = self.leases.range(..=to.ip()).next_back()?;
        let found = self.recent.owner(to.ip(), peer).map(|id| (id, false)).or_else(|| peer.find(to));
        lease.contains(&to.ip()).then(|| NodeRoute {
            listed: found.is_some_and(|(_, listed)| listed),
            ..NodeRoute::new(&self.signer, peer, to, found.map(|(container, _)| container))
        })
    }
}

/// The table of each multinode network, by network ID. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Tables(Arc<RwLock<BTreeMap<String, Arc<Table>>>>);

impl Tables {
    /// Replaces a network's table, or removes it.
    pub(crate) fn install(&self, network_id: &str, table: Option<Table>) {
        let mut tables = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let old = match table {
            Some(table) => tables.insert(network_id.to_owned(), Arc::new(table)),
            None => tables.remove(network_id),
        };
        // Freeing the old table takes a while, and supervisors wait for the lock.
        drop(tables);
        drop(old);
    }

    fn get(&self, network_id: &str) -> Option<Arc<Table>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).get(network_id).cloned()
    }

    /// The names of the container of another node that has this address.
    pub(crate) fn names_at(&self, network_id: &str, address: IpAddr) -> Vec<String> {
        let names = |table: Arc<Table>| {
            Some(table.leases.range(..=address).next_back()?.1.1.container_at(address)?.names.clone())
        };
        self.get(network_id).and_then(names).unwrap_or_default()
    }

    /// The addresses of other nodes' containers that have this name.
    pub(crate) fn addresses_of(&self, network_id: &str, name: &str) -> Vec<IpAddr> {
        let (table, mut found) = (self.get(network_id), Vec::new());
        for (lease, peer) in table.iter().flat_map(|table| table.leases.values()) {
            let named =
                peer.node.containers.iter().filter(|one| one.names.iter().any(|own| own.eq_ignore_ascii_case(name)));
            found.extend(named.flat_map(|one| one.ports.keys()).filter(|address| lease.contains(*address)));
        }
        found
    }

    /// How to reach a container of another node. It does no I/O.
    pub(crate) fn route_to(&self, network_id: &str, to: SocketAddr) -> Option<NodeRoute> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).get(network_id)?.route_to(to)
    }
}

/// How to reach one endpoint on another node: where to connect, and what the ticket must say.
#[derive(Clone, Debug)]
pub(crate) struct NodeRoute {
    /// The address of the other node's node port.
    pub(crate) node: SocketAddr,
    /// Whether the endpoint is known to listen.
    pub(crate) listed: bool,
    signer: Arc<Signer>,
    peer: Arc<Peer>,
    server: SocketAddr,
    container: Option<Id>,
}

impl NodeRoute {
    pub(crate) fn new(signer: &Arc<Signer>, peer: &Arc<Peer>, server: SocketAddr, container: Option<Id>) -> Self {
        let (signer, peer) = (Arc::clone(signer), Arc::clone(peer));
        Self { node: peer.node.address, listed: false, signer, peer, server, container }
    }

    pub(crate) fn id(&self) -> Id {
        self.peer.id
    }

    pub(crate) fn has_tunnel(&self) -> bool {
        self.signer.has_tunnel_to(&self.peer.node)
    }

    /// The container is known to want its clients through the tunnel.
    pub(crate) fn is_unswitched(&self) -> bool {
        self.peer.container_at(self.server.ip()).is_some_and(|container| container.unswitched)
    }

    /// If the connection needs TLS, the socket of the process that gives it that.
    pub(crate) fn tls(&self) -> Option<&Path> {
        self.signer.tls.as_deref()
    }

    /// Signs a ticket for one connection. Port 0 in `client` stands for that connection's own source port.
    pub(crate) fn ticket(&self, purpose: Purpose, client: SocketAddr) -> [u8; ticket::LENGTH] {
        let (server, container, receiver, boot) = (self.server, self.container, self.peer.id, self.peer.node.boot);
        let ticket = |sender, serial| Ticket { purpose, sender, receiver, boot, serial, client, server, container };
        self.signer.sign(&self.peer.node, ticket)
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::shared::peers::node::Health;
    use crate::shared::peers::node::Node;
    use crate::shared::peers::node::tests::node;
    use crate::shared::peers::ticket::{Key, NO_ADDRESS};

    fn table(peers: &[Arc<Peer>]) -> Table {
        let signer = Signer::new(Id(9), 1, vec![Key::new("new"), Key::new("old")]);
        Table::new(Arc::new(signer), peers.iter(), RecentAddresses::default())
    }

    fn route(table: &Table, to: &str) -> Option<(bool, Option<Id>)> {
        table.route_to(to.parse().unwrap()).map(|route| (route.listed, route.container))
    }

    #[test]
    fn an_address_leads_to_the_live_node_that_has_leased_it() {
        let peer = |(n, health): (u8, _)| Arc::new(Peer::new(Id(n.into()), node(n), health));
        let table = table(&[(1, Health::Suspect), (3, Health::Down)].map(peer));
        assert_eq!(route(&table, "[::ffff:10.90.1.2]:6379"), Some((true, Some(Id(0xdb)))));
        assert_eq!(route(&table, "[fd90:0:0:1::2]:6379"), Some((false, Some(Id(0xdb)))));
        assert_eq!(route(&table, "10.90.1.255:80"), Some((false, None)));
        for unleased in ["10.90.0.2:80", "10.90.2.0:80", "10.90.3.2:6379", "[fd90::2]:80"] {
            assert_eq!(route(&table, unleased), None, "{unleased}");
        }
    }

    #[test]
    fn a_stale_endpoint_is_probed_and_still_only_for_its_container() {
        let (peer, db) = (Arc::new(Peer::new(Id(1), node(1), Health::Up)), "10.90.1.2:6379");
        let table = table(&[Arc::clone(&peer)]);
        peer.mark_stale(db.parse().unwrap(), Some(Id(7)));
        assert_eq!(route(&table, db), Some((true, Some(Id(0xdb)))));
        peer.mark_stale(db.parse().unwrap(), Some(Id(0xdb)));
        assert_eq!(route(&table, db), Some((false, Some(Id(0xdb)))));
    }

    #[test]
    fn an_address_leads_to_its_next_owner_only_after_a_while_or_under_the_same_name() {
        let after = |name: &str, noted| {
            let mut next = node(1);
            (next.containers[0].id, next.containers[0].names) = (Id(7), vec![name.into()]);
            let next = Arc::new(Peer::new(Id(1), next, Health::Up));
            let mut table = table(&[Arc::clone(&next)]);
            table.recent.reserve(&Peer::new(Id(1), node(1), Health::Up), Some(&next), noted);
            route(&table, "10.90.1.2:6379").unwrap()
        };
        let (recent, past) =
            (Instant::now() + Duration::from_secs(3600), Instant::now() - RecentAddresses::RESERVED_FOR);
        assert_eq!(after("other", recent), (false, Some(Id(0xdb))));
        assert_eq!([after("db", recent), after("other", past)], [(true, Some(Id(7))); 2]);
    }

    #[test]
    fn each_ticket_is_new_and_signed_with_the_secret_that_its_receiver_uses() {
        let old = [Key::new("old")];
        let table = table(&[Arc::new(Peer::new(Id(1), Node { key: old[0].id(), ..node(1) }, Health::Up))]);
        let route = table.route_to("10.90.1.2:6379".parse().unwrap()).unwrap();
        let [first, second] =
            [(); 2].map(|()| Ticket::verify(&route.ticket(Purpose::Connect, NO_ADDRESS), &old).unwrap());
        assert_ne!(first.serial, second.serial);
    }

    #[test]
    fn serial_numbers_keep_rising_when_the_keys_change() {
        let (keys, peer) = ([Key::new("old"), Key::new("new")], Arc::new(Peer::new(Id(1), node(1), Health::Up)));
        let old = Arc::new(Signer::new(Id(9), 1, keys[..1].to_vec()));
        let new = Arc::new(old.with_keys(keys[1..].to_vec(), None, None));
        // A supervisor may still hold a route with the old signer.
        let counts = [&old, &new, &old, &new].map(|signer| {
            let bytes = NodeRoute::new(signer, &peer, NO_ADDRESS, None).ticket(Purpose::Ping, NO_ADDRESS);
            Ticket::verify(&bytes, &keys).unwrap().serial.count
        });
        assert_eq!(counts, [0, 1, 2, 3]);
    }
}
