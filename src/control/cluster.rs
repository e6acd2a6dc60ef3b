//! The calls on the nodes and endpoints of multinode networks.

use std::collections::BTreeSet;

use bypassd_core::policy::Mode;
use bypassd_dbus::{Cluster, Endpoint, Endpoints, Error, ListedEndpoints, Node, Nodes, SharedName, Status};
use tokio::task::JoinSet;

use super::model::{Model, find};
use super::run_blocking;
use crate::cluster::{Report, Reports, admin, shared_names};

const NO_MEMBERSHIP: &str = "the daemon has no lease for it; if that lasts, remove the network and create it again";

/// Adds the nodes to `status`, and each multinode network's state in its cluster.
pub(crate) fn describe(status: &mut Status, reports: &Reports, revision: u64) {
    for network in status.networks.iter_mut().filter(|network| network.configured_mode == Mode::Multinode.name()) {
        network.cluster = Some(match reports.get(&network.id) {
            None => Cluster { problem: Some(NO_MEMBERSHIP.into()), ..Cluster::default() },
            Some(report) => {
                // Consul's address is not among the options if it came from CONSUL_HTTP_ADDR.
                network.options.insert("consul".into(), report.consul.clone());
                network.notice = report.tunnel_error.as_ref().map(|why| format!("its tunnel does not work: {why}"));
                Cluster {
                    joined: report.joined,
                    consul_reachable: report.consul_reachable,
                    problem: report.error.clone(),
                    tunnel_problem: report.tunnel_error.clone(),
                    endpoints: report.live_nodes().map(|peer| peer.endpoints as u32).sum(),
                    revision,
                }
            }
        });
    }
    let listed = reports.iter().filter(|(id, _)| status.networks.iter().any(|network| network.id == **id));
    let mut nodes: Vec<_> = listed.flat_map(|(id, report)| nodes(id, report)).collect();
    nodes.sort_by(|one, other| (&one.network, &one.name, &one.id).cmp(&(&other.network, &other.name, &other.id)));
    status.nodes = nodes;
}

fn nodes(network_id: &str, report: &Report) -> impl Iterator<Item = Node> {
    report.nodes.iter().enumerate().map(move |(index, peer)| Node {
        id: peer.id.to_string(),
        name: peer.node.name.clone(),
        network: report.network.clone(),
        network_id: network_id.to_owned(),
        address: peer.node.address.to_string(),
        subnets: peer.node.subnets.iter().map(ToString::to_string).collect(),
        this_host: index == 0,
        alive: peer.is_live(),
        unreachable: peer.is_live() && report.unreachable.contains(&peer.id),
        endpoints: peer.endpoints as u32,
    })
}

/// The live nodes' endpoints with `filter` in some field, in any case, sorted by network, container and address.
fn select(reports: &Reports, filter: &str) -> Endpoints {
    let filter = filter.trim().to_lowercase();
    let fits = |found: &Endpoint| {
        let fields = [&found.network, &found.node, &found.container, &found.address].into_iter().chain(&found.aliases);
        filter.is_empty() || fields.into_iter().any(|field| field.to_lowercase().contains(&filter))
    };
    let mut all = Vec::new();
    for report in reports.values() {
        for peer in report.live_nodes() {
            for container in &peer.node.containers {
                all.extend(container.endpoints().map(|address| (&report.network, &peer.node, container, address)));
            }
        }
    }
    all.sort_by_key(|&(network, _, container, address)| (network, container.name(), address));
    let public = all.into_iter().map(|(network, node, container, address)| Endpoint {
        network: network.clone(),
        node: node.name.clone(),
        container: container.name().to_owned(),
        aliases: container.aliases().cloned().collect(),
        address: address.to_string(),
    });
    let endpoints: Vec<_> = public.filter(fits).collect();
    Endpoints { total: endpoints.len() as u32, endpoints }
}

fn shared(reports: &Reports) -> Vec<SharedName> {
    let of = |report: &Report| {
        let found = shared_names::find(report.live_nodes().map(|peer| &**peer)).into_iter();
        let describe = |(name, nodes): (_, BTreeSet<(&str, _)>)| SharedName {
            network: report.network.clone(),
            name,
            nodes: nodes.into_iter().map(|node| node.0.into()).collect(),
        };
        found.map(describe).collect::<Vec<_>>()
    };
    reports.values().flat_map(of).collect()
}

pub(crate) fn replace_key(model: &Model, network: &str) -> Result<(), Error> {
    let member =
        model.clusters().member(&cluster_id(model, network)?).ok_or_else(|| Error::Failed(NO_MEMBERSHIP.into()))?;
    admin::replace_keys(&member).map_err(|error| Error::Failed(error.to_string()))
}

/// The ID of a multinode network.
fn cluster_id(model: &Model, name: &str) -> Result<String, Error> {
    let network = model.network(name)?;
    network.cluster.map(|_| network.id).ok_or_else(|| {
        Error::InvalidArgument(format!("{} was not created with mode=multinode, so it has no nodes", network.name))
    })
}

/// Pings them first, since the daemon follows only a few by itself.
pub(crate) async fn list_nodes(model: &Model, network: Option<&str>) -> Result<Nodes, Error> {
    let only = network.map(|name| cluster_id(model, name)).transpose()?;
    let is_wanted = |id: &String| only.as_ref().is_none_or(|only| only == id);
    let members = model.clusters().members().into_iter().filter(|member| is_wanted(&member.network_id));
    let pings: JoinSet<_> = members.map(|member| async move { admin::ping(&member, None).await }).collect();
    pings.join_all().await;
    Ok(Nodes { nodes: model.status().nodes.into_iter().filter(|node| is_wanted(&node.network_id)).collect() })
}

pub(crate) async fn is_secret_readable(model: &Model, network: &str) -> Result<bool, Error> {
    let Some(member) = model.clusters().member(&cluster_id(model, network)?) else { return Ok(false) };
    Ok(admin::is_secret_readable(&member).await)
}

/// Gives the node that `name` stood for.
pub(crate) async fn remove_node(model: &Model, network: Option<&str>, name: &str) -> Result<Node, Error> {
    let (only, mut nodes) = (network.map(|name| cluster_id(model, name)).transpose()?, model.status().nodes);
    nodes.retain(|node| only.as_ref().is_none_or(|only| *only == node.network_id));
    // A host that was set up anew is listed twice under one name.
    if nodes.iter().any(|node| node.name == name && !node.alive) {
        nodes.retain(|node| !node.alive);
    }
    let refuse = |why: String| Error::InvalidArgument(why);
    let node = find(nodes, "node", name, |node| [&node.name, &node.id])?
        .ok_or_else(|| refuse(format!("there is no node {name:?}; `bypassctl nodes` lists them")))?;
    if node.alive {
        let Node { name, network, .. } = node;
        return Err(refuse(format!("node {name} is alive; run `podman network rm {network}` there to make it leave")));
    }
    if let Some((member, id)) = model.clusters().member(&node.network_id).zip(node.id.parse().ok()) {
        admin::remove_node(&member, id).await.map_err(|error| Error::Failed(error.to_string()))?;
    }
    model.publish();
    Ok(node)
}

pub(crate) async fn list_endpoints(
    model: &Model,
    network: Option<&str>,
    filter: &str,
) -> Result<ListedEndpoints, Error> {
    let (only, filter) = (network.map(|name| cluster_id(model, name)).transpose()?, filter.to_owned());
    let mut reports = model.clusters().status().reports();
    reports.retain(|id, _| only.as_ref().is_none_or(|only| only == id));
    run_blocking("list endpoints", move || {
        Ok(ListedEndpoints { found: select(&reports, &filter), shared_names: shared(&reports) })
    })
    .await
}
