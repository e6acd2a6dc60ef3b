//! The state of the clusters and their nodes, from which `control` builds what D-Bus and varlink report.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::sync::watch;

use crate::shared::peers::{Id, Peer};

/// This node's state in the cluster of one network.
#[derive(Clone, PartialEq)]
pub(crate) struct Report {
    pub(crate) network: String,
    /// The node holds its lease, and its node port is open. An outage of Consul does not change that.
    pub(crate) joined: bool,
    /// Consul's URL, without credentials.
    pub(crate) consul: String,
    pub(crate) consul_reachable: bool,
    /// What is wrong at the moment, and what to do. It never contains a token.
    pub(crate) error: Option<String>,
    pub(crate) tunnel_error: Option<String>,
    /// This node is the first.
    pub(crate) nodes: Vec<Arc<Peer>>,
    /// The live nodes whose port does not answer. This one is among them while other nodes say so.
    pub(crate) unreachable: BTreeSet<Id>,
}

impl Report {
    pub(crate) fn live_nodes(&self) -> impl Iterator<Item = &Arc<Peer>> {
        self.nodes.iter().filter(|peer| peer.is_live())
    }
}

/// By network ID.
pub(crate) type Reports = BTreeMap<String, Report>;

/// The latest report of each cluster. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct ClusterStatus(watch::Sender<Reports>);

impl ClusterStatus {
    pub(crate) fn set(&self, network_id: &str, report: Option<Report>) {
        self.0.send_if_modified(|all| match report {
            Some(new) => all.insert(network_id.to_owned(), new).as_ref() != all.get(network_id),
            None => all.remove(network_id).is_some(),
        });
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Reports> {
        self.0.subscribe()
    }

    /// The copy shares the nodes' records, so its cost does not grow with their endpoints.
    pub(crate) fn reports(&self) -> Reports {
        self.0.borrow().clone()
    }
}
