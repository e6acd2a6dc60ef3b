//! `bypassctl monitor`, which prints a line for each change to a network, a container or a node.

use anyhow::Result;
use bypassd_dbus::{Container, Event, EventKind, Network, Node};
use serde_json::{Value, json};

use crate::text::sanitize;
use crate::{Output, client, cluster, show};

pub(crate) fn run(output: Output) -> Result<()> {
    loop {
        let (first, mut rest) = client::stream::<Event>("Monitor")?;
        output.print(&first, line)?;
        while let Some(event) = rest.next()? {
            output.print(&event, line)?;
        }
    }
}

fn line(event: &Event) -> String {
    let (subject, details) = match (&event.network, &event.container, &event.node) {
        (Some(found), ..) => (format!("network {}", found.name), network(found, event)),
        (_, Some(found), _) => (format!("container {}", found.name), container(found, event)),
        (.., Some(found)) => (format!("node {} of {}", found.name, found.network), node(found, event)),
        _ => return "watching for changes".into(),
    };
    sanitize(&match event.kind {
        EventKind::Removed => format!("{subject} removed"),
        EventKind::Added => format!("{subject} added: {}", details.join(" ")),
        _ => format!("{subject} changed: {}", details.join(" ")),
    })
}

/// The fields that have changed, or for a new thing the main ones.
fn fields<'a>(event: &'a Event, main: &[&'a str]) -> Vec<&'a str> {
    if event.changed.is_empty() { main.to_vec() } else { event.changed.iter().map(String::as_str).collect() }
}

fn setting(name: &str, of: &Value) -> String {
    let word = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
    let list = of[name].as_array().map(|items| items.iter().map(word).collect::<Vec<_>>().join(","));
    format!("{name}={}", list.unwrap_or_else(|| word(&of[name])))
}

fn network(network: &Network, event: &Event) -> Vec<String> {
    let describe = |name| match name {
        "containers" => format!("containers={}", network.containers.len()),
        "cluster" => {
            let fields = ["joined", "consul_reachable", "endpoints"].map(|name| setting(name, &json!(network.cluster)));
            fields.join(" ") + &cluster::problem(network).map(|why| format!(" ({why})")).unwrap_or_default()
        }
        _ => setting(name, &json!(network)),
    };
    fields(event, &["mode", "subnets"]).into_iter().map(describe).collect()
}

fn node(node: &Node, event: &Event) -> Vec<String> {
    fields(event, &["address", "subnets", "alive"]).into_iter().map(|name| setting(name, &json!(node))).collect()
}

fn container(container: &Container, event: &Event) -> Vec<String> {
    let counts = &container.counts;
    let describe = |name| match name {
        "counts" => {
            let others = show::outcomes(counts).into_iter().flat_map(|(outcome, reasons)| {
                reasons.iter().map(move |(reason, count)| format!(" {outcome}:{reason}={count}"))
            });
            let others = counts.ways.iter().map(|(way, count)| format!(" way:{way}={count}")).chain(others);
            let (out, inward) = (counts.switched_out, counts.switched_in);
            Some(format!("switched_out={out} switched_in={inward}{}", others.collect::<String>()))
        }
        "ports" => Some(format!("ports={}", show::ports(&container.ports))),
        "reason" | "reason_text" | "notice" => None,
        _ => Some(setting(name, &json!(container))),
    };
    let details = fields(event, &["networks", "mode"]).into_iter().filter_map(describe);
    details.chain(show::remark(container).map(|remark| format!("({remark})"))).collect()
}
