//! `bypassctl nodes` and `bypassctl endpoints`: the hosts and the listening ports of multinode networks.

use anyhow::Result;
use bypassd_dbus::{Endpoints, ListedEndpoints, Network, Node, Nodes, SharedName};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::text::{sanitize, table};
use crate::{Output, client};

pub(crate) fn list_nodes(output: Output, network: Option<&str>) -> Result<()> {
    let found: Nodes = client::call("ListNodes", json!({"network": network}))?;
    let mut networks = client::status()?.networks;
    networks.retain(|each| {
        each.cluster.is_some() && network.is_none_or(|name| each.name == name || each.id.starts_with(name))
    });
    output.print(&found, |Nodes { nodes }| {
        if networks.is_empty() {
            return "There is no multinode network. Make one with `podman network create -d bypass -o mode=multinode \
                    -o consul=URL -o cluster_subnet=CIDR NAME`."
                .into();
        }
        let problems = networks.iter().filter_map(|each| Some(sanitize(&format!("{}: {}", each.name, problem(each)?))));
        let list = table(["NETWORK", "NODE", "STATE", "ADDRESS", "SUBNETS", "ENDPOINTS", "ID"], nodes.iter().map(node));
        let blocked = nodes.iter().filter_map(blocked).map(|(cause, cure)| sanitize(&format!("{cause}; {cure}")));
        format!("{list}\n\n{}", problems.chain(blocked).collect::<Vec<_>>().join("\n"))
    })
}

/// The cause and the cure, for a node that is alive but cannot be reached.
pub(crate) fn blocked(Node { network, name, address, this_host, unreachable, .. }: &Node) -> Option<(String, String)> {
    let (port, host) = (address.rsplit(':').next()?, if *this_host { "this host" } else { name });
    let cause = match this_host {
        true => format!("{network}: other nodes get no answer from this host's node port {address}"),
        false => format!("{network}: node {name} is alive but does not answer at {address}"),
    };
    let cure = format!(
        "let TCP port {port} and UDP port {port} through the firewall of {host}, or create its network with -o advertise"
    );
    unreachable.then_some((cause, cure))
}

pub(crate) fn remove_node(output: Output, network: Option<&str>, node: &str) -> Result<()> {
    #[derive(Serialize, Deserialize)]
    struct Removed {
        node: Node,
    }
    output.print(&client::call("RemoveNode", json!({"network": network, "node": node}))?, |Removed { node }| {
        sanitize(&format!(
            "Node {} is removed from {}, which frees {}.",
            node.name,
            node.network,
            node.subnets.join(", ")
        ))
    })
}

fn node(node: &Node) -> [String; 7] {
    let state = match (node.this_host, node.alive) {
        (true, _) => "this-host",
        _ if node.unreachable => "unreachable",
        (_, true) => "alive",
        (_, false) => "dead",
    };
    let [network, name, address] = [&node.network, &node.name, &node.address].map(String::clone);
    [network, name, state.into(), address, node.subnets.join(","), node.endpoints.to_string(), node.id.clone()]
}

/// What is wrong with this host's membership, and what follows from it.
pub(crate) fn problem(network: &Network) -> Option<String> {
    let cluster = network.cluster.as_ref()?;
    let state = match (cluster.joined, cluster.consul_reachable) {
        (false, _) => "this host has not joined the cluster",
        (true, false) => "no contact with Consul, so nodes and names are as last known",
        (true, true) => return cluster.problem.clone(),
    };
    Some(cluster.problem.as_ref().map_or(state.into(), |problem| format!("{state}: {problem}")))
}

pub(crate) fn endpoints(ListedEndpoints { found, shared_names }: &ListedEndpoints) -> String {
    let warn = |SharedName { network, name, nodes }: &SharedName| {
        sanitize(&format!("{network}: the name {name} leads to containers of several nodes: {}", nodes.join(", ")))
    };
    format!("{}\n\n{}", endpoint_table(found).trim_end(), shared_names.iter().map(warn).collect::<Vec<_>>().join("\n"))
}

fn endpoint_table(Endpoints { endpoints, .. }: &Endpoints) -> String {
    if endpoints.is_empty() {
        return "No endpoint is found. Each TCP port on which a container of a multinode network listens is one."
            .into();
    }
    let rows = endpoints.iter().cloned();
    let rows = rows.map(|found| [found.network, found.node, found.container, found.address, found.aliases.join(",")]);
    table(["NETWORK", "NODE", "CONTAINER", "ADDRESS", "ALIASES"], rows)
}
