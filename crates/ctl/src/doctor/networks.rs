//! The `doctor` checks that only some networks need: Consul, the node port, the tunnel and the root helper for `local=sockmap`.

use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use bypassd_core::policy::Local;
use bypassd_dbus::{Network, Nodes, Status};
use bypassd_ipc::sockmap;
use serde_json::{Value, json};

use super::services::RESTART;
use super::{Checked, READ_LOG, fault, warning};
use crate::{client, cluster};

pub(crate) fn checks(status: &Status) -> Vec<(&'static str, Checked)> {
    let clusters = status.networks.iter().filter(|network| network.cluster.is_some());
    let clusters = clusters.flat_map(|network| {
        let always = [("consul", consul(network)), ("secret", secret(network)), ("node", node(network, status))];
        always.into_iter().chain(tunnel(network).map(|found| ("tunnel", found)))
    });
    let encrypts = |network: &Network| network.options.contains_key("encrypt");
    let asks = |network: &Network| network.options.get("local").is_some_and(|way| way == Local::Sockmap.name());
    let policies = status.networks.iter().filter(|network| network.options.contains_key("policy"));
    clusters
        .chain(policies.map(|network| ("policy", policy(network))))
        .chain(status.networks.iter().flat_map(super::interception::checks))
        .chain(status.networks.iter().any(encrypts).then(|| ("tls", kernel_tls())))
        .chain(status.networks.iter().any(asks).then(|| ("sockmap", helper())))
        .collect()
}

/// Reports what the daemon knows of Consul, since the daemon has the network's token and this program may not.
fn consul(network: &Network) -> Checked {
    let (name, url) = (&network.name, network.options.get("consul").map_or("its address", String::as_str));
    let Some(problem) = cluster::problem(network) else { return Ok(format!("{name}: Consul answers at {url}")) };
    // A host that has joined keeps working with the nodes that it knows.
    let severity = if network.cluster.as_ref().is_some_and(|cluster| cluster.joined) { warning } else { fault };
    let hint = format!("see that Consul runs at {url} and takes the token, or {READ_LOG}");
    Err(severity(format!("{name}: {problem}"), hint))
}

fn policy(Network { name, options, policy_problem, .. }: &Network) -> Checked {
    let Some(problem) = policy_problem else { return Ok(format!("{name}: policy={}", options["policy"])) };
    let (cause, cure) = problem.rsplit_once("; ").unwrap_or((problem, READ_LOG));
    Err(fault(format!("{name}: {cause}"), cure))
}

fn tunnel(Network { name, cluster, .. }: &Network) -> Option<Checked> {
    let problem = cluster.as_ref()?.tunnel_problem.as_ref()?;
    let (cause, cure) = problem.rsplit_once("; ").unwrap_or((problem, READ_LOG));
    Some(Err(fault(format!("{name}: only switched TCP reaches other hosts: {cause}"), cure)))
}

fn secret(Network { name, id, .. }: &Network) -> Checked {
    let found: Value = client::call("CheckSecret", json!({"network": id})).map_err(|error| warning(error, READ_LOG))?;
    if found["readable"] != true {
        return Ok(format!("{name}: no container can read the cluster's secret where this host reaches Consul"));
    }
    Err(warning(
        format!(
            "{name}: any container can read the cluster's secret from Consul, and if it can write there too, join as a node"
        ),
        format!(
            "turn on Consul's ACLs with default_policy = \"deny\", create the network with CONSUL_HTTP_TOKEN, and put \
             a new secret into the key bypassd/{name}/secret"
        ),
    ))
}

/// Connects to this host's own node port, and has the daemon ping the others.
fn node(network: &Network, status: &Status) -> Checked {
    let (name, nodes) = (&network.name, status.nodes.iter().filter(|node| node.network_id == network.id));
    let own = nodes.clone().find(|node| node.this_host).and_then(|node| node.address.parse::<SocketAddr>().ok());
    let own = own.ok_or_else(|| fault(format!("{name}: this host has no node port"), READ_LOG))?;
    // Behind NAT, the advertised address is the router's.
    let is_here = std::net::UdpSocket::bind((own.ip(), 0)).is_ok();
    let target = if is_here { own } else { (std::net::Ipv4Addr::LOCALHOST, own.port()).into() };
    TcpStream::connect_timeout(&target, Duration::from_secs(2)).map_err(|error| {
        let hint = format!("let TCP port {} through the host's firewall; if it is, {RESTART}", own.port());
        fault(format!("{name}: the node port {target} does not answer: {error}"), hint)
    })?;
    if !is_here && !network.options.contains_key("advertise") {
        let hint = "give the host that address again, or create the network anew";
        return Err(fault(format!("{name}: other nodes dial {own}, which is no longer this host's address"), hint));
    }
    let pinged: Nodes = client::call("ListNodes", json!({"network": network.id})).unwrap_or_default();
    if let Some((cause, cure)) = pinged.nodes.iter().find_map(cluster::blocked) {
        return Err(fault(cause, cure));
    }
    let dead: Vec<_> = nodes.filter(|node| !node.alive && !node.this_host).map(|node| node.name.as_str()).collect();
    match dead[..] {
        [] => Ok(format!("{name}: the node port {own} answers, and so do those of the other live nodes")),
        [first, ..] => Err(warning(
            format!("{name}: {} of its nodes, such as {first}, gave no sign of life", dead.len()),
            "run `bypassctl doctor` on each that `bypassctl nodes` lists as dead, or `bypassctl nodes remove NODE`",
        )),
    }
}

fn kernel_tls() -> Checked {
    let cure = "as root, run `modprobe tls`, and name it in /etc/modules-load.d";
    let slow = || warning("encrypted connections take a relay, since the kernel's TLS is not loaded", cure);
    std::path::Path::new("/proc/net/tls_stat").exists().then(|| "the kernel's TLS is loaded".into()).ok_or_else(slow)
}

fn helper() -> Checked {
    sockmap::check().map(|()| format!("the root helper answers on {}", sockmap::SOCKET)).map_err(|error| {
        let text = error.to_string();
        let (cause, hint) = text.split_once("; ").unwrap_or((&text, "as root, read `journalctl -u bypassd-sockmap`"));
        warning(format!("local=sockmap falls back to pair: {cause}"), hint)
    })
}
