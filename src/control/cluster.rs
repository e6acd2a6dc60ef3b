//! Listing the nodes and endpoints of multinode networks, as the API's types.

use std::io;

use bypassd_core::policy::Mode;
use bypassd_dbus::{Cluster, Endpoint, Endpoints, Error, Node, Nodes, Status};

use super::model::Model;
use super::run_blocking;
use crate::cluster::{ClusterStatus, EndpointInfo, NodeInfo};
use crate::shared::peers::node::Health;

const NO_MEMBERSHIP: &str = "the daemon has no lease for it; if that lasts, remove the network and create it again";

/// Adds the nodes to `status`, and each multinode network's state in its cluster.
pub(crate) fn describe(status: &mut Status, clusters: &ClusterStatus, revision: u64) {
    let memberships = clusters.memberships();
    for network in status.networks.iter_mut().filter(|network| network.configured_mode == Mode::Multinode.name()) {
        network.cluster = Some(match memberships.iter().find(|membership| membership.network_id == network.id) {
            None => Cluster { problem: Some(NO_MEMBERSHIP.into()), ..Cluster::default() },
            Some(found) => {
                // Consul's address is not among the options if it came from CONSUL_HTTP_ADDR.
                network.options.insert("consul".into(), found.consul.clone());
                Cluster {
                    joined: found.joined,
                    consul_reachable: found.consul_reachable,
                    problem: found.error.clone(),
                    endpoints: found.endpoints as u32,
                    revision,
                }
            }
        });
    }
    let mut nodes: Vec<_> = clusters.nodes().into_iter().map(node).collect();
    nodes.retain(|node| status.networks.iter().any(|network| network.id == node.network_id));
    nodes.sort_by(|one, other| (&one.network, &one.name, &one.id).cmp(&(&other.network, &other.name, &other.id)));
    status.nodes = nodes;
}

fn node(found: NodeInfo) -> Node {
    Node {
        id: found.id,
        name: found.name,
        network: found.network,
        network_id: found.network_id,
        address: found.address.to_string(),
        subnets: found.subnets.iter().map(ToString::to_string).collect(),
        this_host: found.is_self,
        alive: found.health != Health::Down,
        endpoints: found.endpoints as u32,
    }
}

/// The endpoints with `filter` in some field, in any case, sorted by network, container and address.
fn select(mut all: Vec<EndpointInfo>, filter: &str) -> Endpoints {
    let filter = filter.trim().to_lowercase();
    let fits = |found: &Endpoint| {
        let fields = [&found.network, &found.node, &found.container, &found.address].into_iter().chain(&found.aliases);
        filter.is_empty() || fields.into_iter().any(|field| field.to_lowercase().contains(&filter))
    };
    all.sort_by(|one, other| {
        (&one.network, &one.container, one.address).cmp(&(&other.network, &other.container, other.address))
    });
    let public = all.into_iter().map(|found| Endpoint {
        network: found.network,
        node: found.node_name,
        container: found.container,
        // Podman makes the start of each container's ID an alias.
        aliases: found.aliases.into_iter().filter(|alias| found.container_id.get(..12) != Some(alias)).collect(),
        address: found.address.to_string(),
    });
    let endpoints: Vec<_> = public.filter(fits).collect();
    Endpoints { total: endpoints.len() as u32, endpoints }
}

/// The ID of a multinode network.
fn cluster_id(model: &Model, name: &str) -> Result<String, Error> {
    let network = model.network(name)?;
    network.cluster.map(|_| network.id).ok_or_else(|| {
        Error::InvalidArgument(format!("{} was not created with mode=multinode, so it has no nodes", network.name))
    })
}

pub(crate) fn list_nodes(model: &Model, network: Option<&str>) -> Result<Nodes, Error> {
    let (only, mut nodes) = (network.map(|name| cluster_id(model, name)).transpose()?, model.status().nodes);
    nodes.retain(|node| only.as_ref().is_none_or(|only| *only == node.network_id));
    Ok(Nodes { nodes })
}

pub(crate) async fn list_endpoints(model: &Model, network: Option<&str>, filter: &str) -> Result<Endpoints, Error> {
    let (only, filter) = (network.map(|name| cluster_id(model, name)).transpose()?, filter.to_owned());
    let clusters = model.clusters().clone();
    run_blocking("list endpoints", move || io::Result::Ok(select(clusters.endpoints(only.as_deref()), &filter))).await
}
