//! The state of the clusters, their nodes and their endpoints, as D-Bus and varlink report it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;
use tokio::sync::watch;

use crate::shared::peers::Peer;
use crate::shared::peers::node::Health;

/// The latest report of each cluster, by network ID. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct ClusterStatus(watch::Sender<BTreeMap<String, Report>>);

pub(crate) struct Report {
    pub(crate) membership: MembershipInfo,
    /// This node is the first.
    pub(crate) nodes: Vec<Arc<Peer>>,
}

/// This node's state in the cluster of one network.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct MembershipInfo {
    pub(crate) network_id: String,
    pub(crate) network: String,
    /// The node holds its lease, and its node port is open. An outage of Consul does not change that.
    pub(crate) joined: bool,
    /// Consul's URL, without credentials.
    pub(crate) consul: String,
    pub(crate) consul_reachable: bool,
    /// What is wrong at the moment, and what to do. It never contains a token.
    pub(crate) error: Option<String>,
    /// The number of endpoints on all nodes that are not down.
    pub(crate) endpoints: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct NodeInfo {
    pub(crate) network_id: String,
    pub(crate) network: String,
    pub(crate) id: String,
    /// The host's name, which need not be unique.
    pub(crate) name: String,
    /// The address of its node port.
    pub(crate) address: SocketAddr,
    pub(crate) subnets: Vec<IpNet>,
    pub(crate) health: Health,
    pub(crate) is_self: bool,
    pub(crate) endpoints: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct EndpointInfo {
    pub(crate) network: String,
    pub(crate) node_name: String,
    /// The first 16 digits of Podman's ID.
    pub(crate) container_id: String,
    pub(crate) container: String,
    pub(crate) aliases: Vec<String>,
    pub(crate) address: SocketAddr,
}

/// Waits for changes in a [`ClusterStatus`].
pub(crate) struct Changes(watch::Receiver<BTreeMap<String, Report>>);

impl Changes {
    pub(crate) async fn changed(&mut self) {
        // The sender lasts as long as the daemon.
        let _ = self.0.changed().await;
    }
}

impl ClusterStatus {
    pub(crate) fn set(&self, network_id: &str, report: Option<Report>) {
        self.0.send_if_modified(|all| match report {
            Some(new) => {
                let same = all.get(network_id).is_some_and(|old| {
                    let [old_nodes, new_nodes] = [old, &new].map(|report| report.nodes.iter().map(Arc::as_ptr));
                    old.membership == new.membership && old_nodes.eq(new_nodes)
                });
                all.insert(network_id.to_owned(), new);
                !same
            }
            None => all.remove(network_id).is_some(),
        });
    }

    pub(crate) fn changes(&self) -> Changes {
        Changes(self.0.subscribe())
    }

    pub(crate) fn memberships(&self) -> Vec<MembershipInfo> {
        self.0.borrow().values().map(|report| report.membership.clone()).collect()
    }

    /// The nodes of all networks. The cost does not grow with their endpoints.
    pub(crate) fn nodes(&self) -> Vec<NodeInfo> {
        let describe = |membership: &MembershipInfo, index, peer: &Peer| NodeInfo {
            network_id: membership.network_id.clone(),
            network: membership.network.clone(),
            id: peer.id.to_string(),
            name: peer.node.name.clone(),
            address: peer.node.address,
            subnets: peer.node.subnets.clone(),
            health: peer.health,
            is_self: index == 0,
            endpoints: peer.endpoints,
        };
        let all = self.0.borrow();
        let of_network = all.values().map(|report| (&report.membership, report.nodes.iter().enumerate()));
        of_network.flat_map(|(own, nodes)| nodes.map(|(index, peer)| describe(own, index, peer))).collect()
    }

    /// The endpoints of one network or of all, on every node that is not down.
    pub(crate) fn endpoints(&self, network_id: Option<&str>) -> Vec<EndpointInfo> {
        let (all, mut found) = (self.0.borrow(), Vec::new());
        for (_, report) in all.iter().filter(|(id, _)| network_id.is_none_or(|wanted| wanted == *id)) {
            for peer in report.nodes.iter().filter(|peer| peer.is_live()) {
                for container in &peer.node.containers {
                    found.extend(container.endpoints().map(|address| EndpointInfo {
                        network: report.membership.network.clone(),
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
