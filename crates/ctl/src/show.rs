//! Renders the daemon's status, connections and explanations as text.

use std::net::{IpAddr, SocketAddr};

use bypassd_core::policy::{Mode, Reason};
use bypassd_dbus::{
    ByReason, Container, Counts, Explanation, ListedConnection, ListedConnections, Network, Notices, Port, Status,
};

use crate::cluster;
use crate::text::{bytes, sanitize, table};

pub(crate) fn status(status: &Status) -> String {
    let unsupported = |feature| sanitize(&format!("Nothing is switched: the kernel lacks {feature}."));
    let mut parts = Vec::from_iter(status.kernel_lack.iter().map(unsupported));
    parts.extend(status.settings_problem.iter().map(|why| sanitize(&format!("No saved mode applies: {why}."))));
    if status.networks.is_empty() && status.containers.is_empty() {
        parts.push("There is no bypass network. Make one with `podman network create -d bypass NAME`.".into());
        return parts.join("\n\n");
    }
    let header = ["NETWORK", "MODE", "CREATED AS", "SUBNETS", "CONTAINERS", "OPTIONS"];
    parts.push(table(header, status.networks.iter().map(network)));
    let remarks: Vec<_> = status.networks.iter().flat_map(|found| network_remarks(found, status)).collect();
    parts.extend((!remarks.is_empty()).then(|| remarks.join("\n")));
    if status.containers.is_empty() {
        parts.push("No container is running on a bypass network.".into());
        return parts.join("\n\n");
    }
    let header =
        ["CONTAINER", "NETWORKS", "MODE", "ADDRESSES", "PORTS", "SWITCHED OUT", "SWITCHED IN", "NOT SWITCHED", "GUARD"];
    parts.push(table(header, status.containers.iter().map(container)));
    let ways: Vec<_> = status.containers.iter().flat_map(ways).collect();
    parts.extend((!ways.is_empty()).then(|| table(["CONTAINER", "PATH", "COUNT", "MEANING"], ways)));
    let reasons: Vec<_> = status.containers.iter().flat_map(reasons).collect();
    parts.extend((!reasons.is_empty()).then(|| table(["CONTAINER", "NOT SWITCHED", "COUNT", "REASON"], reasons)));
    let remarks = status.containers.iter().flat_map(|found| {
        [remark(found), pinned(found)].into_iter().flatten().map(|text| sanitize(&format!("{}: {text}", found.name)))
    });
    parts.push(remarks.collect::<Vec<_>>().join("\n"));
    parts.join("\n\n")
}

fn network(network: &Network) -> [String; 6] {
    let defaults = [("loopback", "auto"), ("local", "bridge"), ("pin", "auto"), ("accept", "exact"), ("log", "denied")];
    let changed = network.options.iter().filter(|(name, value)| !defaults.contains(&(name, value)));
    let options =
        changed.map(|(name, value)| format!("{name}={value}")).chain(network.internal.then(|| "internal".into()));
    [
        network.name.clone(),
        network.mode.clone(),
        network.configured_mode.clone(),
        network.subnets.join(","),
        network.containers.len().to_string(),
        options.collect::<Vec<_>>().join(" "),
    ]
}

fn network_remarks(network: &Network, status: &Status) -> Vec<String> {
    let size = network.cluster.as_ref().filter(|cluster| cluster.joined).map(|cluster| {
        let nodes = status.nodes.iter().filter(|node| node.network_id == network.id);
        let (alive, all) = (nodes.clone().filter(|node| node.alive).count(), nodes.count());
        format!("nodes alive: {alive} of {all}, endpoints: {}", cluster.endpoints)
    });
    let remarks =
        [size, cluster::problem(network), network.notice.clone(), network.policy_problem.clone()].into_iter().flatten();
    let blocked = status.nodes.iter().filter(|node| node.network_id == network.id).find_map(cluster::blocked);
    let blocked = blocked.map(|(cause, cure)| format!("{cause}; {cure}"));
    remarks.map(|remark| format!("{}: {remark}", network.name)).chain(blocked).map(|line| sanitize(&line)).collect()
}

/// A container's switched connections by path. No rows if all used host sockets, since its main row says as much.
fn ways(container: &Container) -> Vec<[String; 4]> {
    let meaning = |way: &str| match way {
        "host" => "a socket of the host's",
        "remote" => "a socket of the host's, with a container on another node",
        "pair" => "a loopback pair with a neighbour",
        "sockmap" => "a pair that the sockmap helper has joined",
        _ => "",
    };
    let ways = &container.counts.ways;
    let rows = ways.iter().filter(|_| ways.keys().any(|way| way != "host"));
    rows.map(|(way, count)| [container.name.clone(), way.clone(), count.to_string(), meaning(way).into()]).collect()
}

fn container(container: &Container) -> [String; 9] {
    let addresses = container.addresses.iter().filter_map(|address| address.split('/').next());
    [
        container.name.clone(),
        container.networks.join(","),
        container.mode.clone(),
        addresses.collect::<Vec<_>>().join(","),
        ports(&container.ports),
        container.counts.switched_out.to_string(),
        container.counts.switched_in.to_string(),
        not_switched(&container.counts).to_string(),
        container.guard.clone().unwrap_or_else(|| "-".into()),
    ]
}

pub(crate) fn host_side(port: &Port) -> String {
    port.host_address.parse().map(|ip| SocketAddr::new(ip, port.host_port).to_string()).unwrap_or_default()
}

/// The first few ports, written as `-p` takes them. All of a published range would fill the screen.
pub(crate) fn ports(ports: &[Port]) -> String {
    const MAX: usize = 4;
    let one = |port: &Port| {
        let is_any = port.host_address.parse::<IpAddr>().is_ok_and(|address| address.is_unspecified());
        let host = if is_any { port.host_port.to_string() } else { host_side(port) };
        format!("{host}:{}{}", port.container_port, if port.protocol == "udp" { "/udp" } else { "" })
    };
    let rest = (ports.len() > MAX).then(|| format!("+{}", ports.len() - MAX));
    ports.iter().take(MAX).map(one).chain(rest).collect::<Vec<_>>().join(",")
}

/// The counts of connections that were not switched, under each outcome's name in JSON.
pub(crate) fn outcomes(counts: &Counts) -> [(&'static str, &ByReason); 3] {
    [("left", &counts.left), ("relayed", &counts.relayed), ("refused", &counts.refused)]
}

/// Those counts without the [usual reasons](Reason::USUAL), which would hide the others in a healthy stack.
fn unusual(counts: &Counts) -> impl Iterator<Item = (&'static str, &String, &u64)> {
    let all = outcomes(counts).into_iter();
    all.flat_map(|(outcome, reasons)| reasons.iter().map(move |(name, count)| (outcome, name, count)))
        .filter(|(_, name, _)| Reason::USUAL.iter().all(|usual| usual.name() != *name))
}

pub(crate) fn not_switched(counts: &Counts) -> u64 {
    unusual(counts).map(|(.., count)| count).sum()
}

fn reasons(container: &Container) -> Vec<[String; 4]> {
    let row = |(outcome, name, count): (&str, &String, &u64)| {
        let known = Reason::ALL.iter().find(|reason| reason.name() == name);
        let reason = known.map_or(name.clone(), |reason| format!("{name}: {}", reason.text()));
        let outcome = if outcome == "left" { "on the bridge" } else { outcome };
        [container.name.clone(), outcome.into(), count.to_string(), reason]
    };
    unusual(&container.counts).map(row).collect()
}

/// Why a container has a lower mode than its networks.
pub(crate) fn remark(container: &Container) -> Option<String> {
    let unsupervised = container.reason_text.as_ref().map(|why| format!("not supervised: {why}"));
    let limited =
        (container.mode_limit != Mode::HIGHEST.name()).then(|| format!("limited to mode {}", container.mode_limit));
    container.notice.clone().or(unsupervised).or(limited)
}

/// Why a container has the pin in place of the seal.
pub(crate) fn pinned(container: &Container) -> Option<String> {
    let why = container.guard_text.as_ref().filter(|_| container.guard.as_deref() == Some("pin"))?;
    Some(format!("pinned, not sealed: {why}"))
}

pub(crate) fn connections(ListedConnections { connections }: &ListedConnections) -> String {
    if connections.is_empty() {
        return "No switched or relayed connection is open. `ss` in a container shows those on the bridge.".into();
    }
    let rows = connections.iter().map(|ListedConnection { connection: found, shown_as }| {
        let if_switched = |text: String| if found.pid == 0 { String::new() } else { text };
        [
            found.container_name.clone(),
            found.direction.clone(),
            found.way.clone(),
            found.local.clone(),
            shown_as.as_ref().map_or(found.peer.clone(), |shown| format!("{} (seen as {shown})", found.peer)),
            found.state.clone(),
            bytes(found.bytes_sent),
            bytes(found.bytes_received),
            if_switched(format!("{:.2} ms", f64::from(found.rtt_usec) / 1000.0)),
            if_switched(found.pid.to_string()),
        ]
    });
    table(["CONTAINER", "DIRECTION", "PATH", "LOCAL", "PEER", "STATE", "SENT", "RECEIVED", "ROUND TRIP", "PID"], rows)
}

pub(crate) fn explanation(found: &Explanation) -> String {
    let [reason, network, source, way] =
        [&found.reason, &found.network, &found.source, &found.way].map(|word| word.as_deref().unwrap_or("-"));
    sanitize(&match found.switched {
        true => format!("Switched ({way}), through network {network} as {source}: {}.", found.text),
        false if reason == Reason::Policy.name() => format!("Refused ({reason}): {}.", found.text),
        false => format!("Not switched ({reason}): {}.", found.text),
    })
}

pub(crate) fn notices(done: &str, Notices { notices }: &Notices) -> String {
    let lines = [done].into_iter().chain(notices.iter().map(String::as_str));
    lines.map(sanitize).collect::<Vec<_>>().join("\n")
}
