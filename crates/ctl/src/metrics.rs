//! `bypassctl metrics`, which prints the daemon's counters in Prometheus's text format.

use anyhow::Result;
use bypassd_dbus::{Cluster, Status, Traffic};

use crate::{client, show};

type Labels<'a> = Vec<(&'static str, &'a str)>;

/// Renders one metric family. It is a counter if its name ends in `_total`, and otherwise a gauge.
fn family<'a>(name: &str, help: &str, samples: impl IntoIterator<Item = (Labels<'a>, u64)>) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let mut text = format!("# HELP bypassd_{name} {help}\n# TYPE bypassd_{name} {kind}\n");
    for (labels, value) in samples {
        let labels: Vec<_> = labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect();
        text += &format!("bypassd_{name}{{{}}} {value}\n", labels.join(","));
    }
    text
}

/// The format has no escape for control characters but the line feed, and they must not reach a terminal.
fn escape(value: &str) -> String {
    super::text::sanitize(value).replace('\\', r"\\").replace('"', "\\\"")
}

/// The labels of a network or container. They include the ID, since names can repeat across Podman's storage roots.
fn labels<'a>(kind: &'static str, name: &'a str, id: &'a str, more: &[(&'static str, &'a str)]) -> Labels<'a> {
    [&[(kind, name), ("id", id.get(..12).unwrap_or(id))], more].concat()
}

/// Nodes are counted, not listed: each host would repeat a series for every other.
fn clusters(status: &Status) -> String {
    let all = || status.networks.iter().filter_map(|network| Some((network, network.cluster.as_ref()?)));
    let each = |value: fn(&Cluster) -> u64| {
        all().map(move |(network, cluster)| (labels("network", &network.name, &network.id, &[]), value(cluster)))
    };
    let nodes = all().flat_map(|(network, _)| {
        [("alive", true), ("dead", false)].map(|(state, alive)| {
            let nodes = status.nodes.iter().filter(|node| node.network_id == network.id && node.alive == alive);
            (labels("network", &network.name, &network.id, &[("state", state)]), nodes.count() as u64)
        })
    });
    let unreachable = all().map(|(network, _)| {
        let nodes = status.nodes.iter().filter(|node| node.network_id == network.id && node.unreachable);
        (labels("network", &network.name, &network.id, &[]), nodes.count() as u64)
    });
    let joined = each(|found| found.joined.into());
    [
        family("cluster_joined", "Whether this host has joined the network's cluster.", joined),
        family("cluster_consul_reachable", "Whether Consul answers.", each(|found| found.consul_reachable.into())),
        family("cluster_nodes", "The network's nodes, as this host knows them.", nodes),
        family("cluster_unreachable_nodes", "Its live nodes whose port does not answer.", unreachable),
        family("cluster_endpoints", "The listening ports on its live nodes.", each(|found| found.endpoints.into())),
    ]
    .concat()
}

/// A container's `path="switched"` is left out once it has a gap. The counted bytes stay, and are right for rates.
fn bytes(traffic: &Traffic) -> String {
    let [mut open, mut sent, mut received, mut counted, mut uncounted] = <[Vec<_>; 5]>::default();
    for found in &traffic.containers {
        let with = |more: &[_]| labels("container", &found.name, &found.id, more);
        let [switched, bridge] = ["switched", "bridge"].map(|path| with(&[("path", path)]));
        let missed = traffic.uncounted.get(&found.id).copied().unwrap_or(0);
        if missed == 0 {
            sent.push((switched.clone(), found.switched_sent));
            received.push((switched, found.switched_received));
        }
        sent.push((bridge.clone(), found.bridge_sent));
        received.push((bridge, found.bridge_received));
        let directions = [("sent", found.switched_sent), ("received", found.switched_received)];
        counted.extend(directions.map(|(direction, count)| (with(&[("direction", direction)]), count)));
        open.push((with(&[]), found.open_connections.into()));
        uncounted.push((with(&[]), missed));
    }
    [
        family("open_connections", "Switched connections that are open.", open),
        family("sent_bytes_total", "Bytes sent. Switched ones are given only while none is missing.", sent),
        family("received_bytes_total", "Bytes received, likewise.", received),
        family("counted_bytes_total", "Switched bytes, without those of uncounted connections.", counted),
        family("uncounted_connections", "Switched connections whose bytes are missing.", uncounted),
    ]
    .concat()
}

pub(crate) fn collect() -> Result<String> {
    Ok(render(&client::status()?, &client::traffic()?))
}

fn render(status: &Status, traffic: &Traffic) -> String {
    let networks = status.networks.iter().map(|found| {
        let modes = [("mode", &*found.mode), ("configured_mode", &found.configured_mode), ("local", &found.local)];
        (labels("network", &found.name, &found.id, &modes), 1)
    });
    let [mut containers, mut supervised, mut connections, mut ways] = <[Vec<_>; 4]>::default();
    for found in &status.containers {
        let with = |more: &[_]| labels("container", &found.name, &found.id, more);
        containers.push((with(&[("mode", &*found.mode), ("reason", found.reason.as_deref().unwrap_or_default())]), 1));
        supervised.push((with(&[]), found.supervised.into()));
        ways.extend(found.counts.ways.iter().map(|(way, &count)| (with(&[("way", way)]), count)));
        let switched = [("switched_out", "", found.counts.switched_out), ("switched_in", "", found.counts.switched_in)];
        let others = show::outcomes(&found.counts).into_iter().flat_map(|(outcome, reasons)| {
            reasons.iter().map(move |(reason, &count)| (outcome, reason.as_str(), count))
        });
        let sample = |(outcome, reason, count)| (with(&[("outcome", outcome), ("reason", reason)]), count);
        connections.extend(switched.into_iter().chain(others).map(sample));
    }
    [
        family("build_info", "The daemon's version.", [(vec![("version", &*status.version)], 1)]),
        family("network_info", "Each bypass network, with its modes.", networks),
        family("container_info", "Each container, with its mode and why it is not supervised.", containers),
        family("container_supervised", "Whether the daemon sees the container's socket calls.", supervised),
        family("connections_total", "Connections, by what became of them and why.", connections),
        family("switched_connections_total", "Switched connections, by the way that they took.", ways),
        bytes(traffic),
        clusters(status),
    ]
    .concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_label() {
        let text = family("x_total", "Help.", [(vec![("container", "a\"} 1\nb\\")], 7)]);
        assert_eq!(
            text.lines().skip(1).collect::<Vec<_>>(),
            ["# TYPE bypassd_x_total counter", r#"bypassd_x_total{container="a\"} 1\\nb\\"} 7"#]
        );
    }
}
