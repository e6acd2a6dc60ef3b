//! What the daemon shows of its clusters.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;
use tokio::sync::watch;

use crate::shared::peers::node::Health;
use crate::shared::peers::table::Peer;

/// What each cluster last showed, by network ID. Clones share it.
#[derive(Clone, Default)]
pub struct ClusterStatus(watch::Sender<BTreeMap<String, Shown>>);

pub struct Shown {
    pub membership: MembershipInfo,
    /// This node first.
    pub nodes: Vec<Arc<Peer>>,
}

/// This node's place in the cluster of one network.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MembershipInfo {
    pub network_id: String,
    pub network: String,
    pub node_id: String,
    pub node_name: String,
    pub address: SocketAddr,
    pub subnets: Vec<IpNet>,
    /// It holds its lease, and its node port is open. An outage of Consul does not change that.
    pub joined: bool,
    /// Without credentials.
    pub consul: String,
    pub consul_reachable: bool,
    /// What is wrong at the moment, with the cure. It never holds a token.
    pub error: Option<String>,
    /// On all nodes that are not down.
    pub endpoints: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeInfo {
    pub network_id: String,
    pub network: String,
    pub id: String,
    /// The host's name, which need not be unique.
    pub name: String,
    /// Its node port.
    pub address: SocketAddr,
    pub subnets: Vec<IpNet>,
    pub health: Health,
    pub is_self: bool,
    pub containers: usize,
    pub endpoints: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndpointInfo {
    pub network_id: String,
    pub network: String,
    pub node_id: String,
    pub node_name: String,
    /// The first 16 digits.
    pub container_id: String,
    pub container: String,
    pub aliases: Vec<String>,
    pub address: SocketAddr,
}

/// Tells of each change in a [`ClusterStatus`].
pub struct Changes(watch::Receiver<BTreeMap<String, Shown>>);

impl Changes {
    pub async fn changed(&mut self) {
        // The sender lasts as long as the daemon.
        let _ = self.0.changed().await;
    }
}

impl ClusterStatus {
    pub fn show(&self, network_id: &str, shown: Option<Shown>) {
        self.0.send_if_modified(|all| match shown {
            Some(new) => {
                let same = all.get(network_id).is_some_and(|old| {
                    let [old_nodes, new_nodes] = [old, &new].map(|shown| shown.nodes.iter().map(Arc::as_ptr));
                    old.membership == new.membership && old_nodes.eq(new_nodes)
                });
                all.insert(network_id.to_owned(), new);
                !same
            }
            None => all.remove(network_id).is_some(),
        });
    }

    pub fn changes(&self) -> Changes {
        Changes(self.0.subscribe())
    }

    pub fn memberships(&self) -> Vec<MembershipInfo> {
        self.0.borrow().values().map(|shown| shown.membership.clone()).collect()
    }

    /// Of all networks. It takes no longer for many endpoints.
    pub fn nodes(&self) -> Vec<NodeInfo> {
        let describe = |membership: &MembershipInfo, place, peer: &Peer| NodeInfo {
            network_id: membership.network_id.clone(),
            network: membership.network.clone(),
            id: peer.id.to_string(),
            name: peer.node.name.clone(),
            address: peer.node.address,
            subnets: peer.node.subnets.clone(),
            health: peer.health,
            is_self: place == 0,
            containers: peer.node.containers.len(),
            endpoints: peer.endpoints,
        };
        let all = self.0.borrow();
        let of_network = all.values().map(|shown| (&shown.membership, shown.nodes.iter().enumerate()));
        of_network.flat_map(|(own, nodes)| nodes.map(|(place, peer)| describe(own, place, peer))).collect()
    }

    /// Those of one network or of all, on every node that is not down.
    pub fn endpoints(&self, network_id: Option<&str>) -> Vec<EndpointInfo> {
        let (all, mut found) = (self.0.borrow(), Vec::new());
        for (id, shown) in all.iter().filter(|(id, _)| network_id.is_none_or(|wanted| wanted == *id)) {
            for peer in shown.nodes.iter().filter(|peer| peer.health != Health::Down) {
                for container in &peer.node.containers {
                    found.extend(container.endpoints().map(|address| EndpointInfo {
                        network_id: id.clone(),
                        network: shown.membership.network.clone(),
                        node_id: peer.id.to_string(),
                        node_name: peer.node.name.clone(),
                        container_id: container.id.to_string(),
                        container: container.name().to_owned(),
                        aliases: container.names.iter().skip(1).cloned().collect(),
                        address,
                    }));
                }
            }
        }
        found
    }
}
