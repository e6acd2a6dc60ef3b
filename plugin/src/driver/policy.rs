//! The plugin's part in a policy. It closes the network before a container is on it, and only the daemon opens it.

use std::net::IpAddr;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Error, Result};
use bypassd_core::access::{self, Kind, Policy, Stored};
use bypassd_core::nftables::policy as tables;
use bypassd_core::record::Network;
use bypassd_ipc::Paths;
use bypassd_ipc::client_rules::ClientRules;
use bypassd_sys::netlink::Netlink;
use bypassd_sys::routes::Routes;
use nix::libc;
use serde::Deserialize;

use super::{Job, cluster_routes};
use crate::podman::database::Container;
use crate::podman::networks::Definition;

/// The lists among the container's annotations.
pub(super) fn annotations(container: &Container) -> Result<Stored> {
    access::annotations(container.spec.annotations.iter().map(|(name, value)| (&**name, &**value))).map_err(Error::msg)
}

fn nftables() -> io::Result<Netlink> {
    Netlink::open(libc::NETLINK_NETFILTER)
}

fn has_tables(nftables: &mut Netlink, bridge: &str) -> bool {
    let (kind, _, query) = tables::query(bridge);
    nftables.get(kind, &query).is_ok()
}

/// Whether the network has a policy that refuses, a proxy or inspection.
pub(super) fn is_enforced(definition: &Definition, network: &Network) -> bool {
    let refuses = network.has_policy && definition.options.get(Policy::MODE).is_none_or(|mode| mode != "audit");
    refuses || network.options.intercepts()
}

/// Closes the bridge, and has the container's port helper go by the network's rules for clients.
pub(super) fn close(paths: &Paths, job: &Job) -> Result<()> {
    let (mut nftables, bridge) = (nftables()?, &job.network.network_interface);
    // Tables without their bridge are of an earlier network.
    if !has_tables(&mut nftables, bridge) || !super::has_bridge(&job.network) {
        let closed = [tables::removal(bridge), tables::closed(bridge)].concat();
        nftables.commit(&closed).context("the kernel needs nftables for the families inet and bridge")?;
    }
    if Kind::ALL.iter().any(|kind| kind.is_inbound() && job.network.options.contains_key(kind.name())) {
        let mut rules = ClientRules::load(paths, &job.container_id).ok().flatten().unwrap_or_default();
        rules.networks.insert(job.network.id.clone());
        rules.save(paths, &job.container_id)?;
    }
    Ok(())
}

/// For a container that the daemon has not taken on.
pub(super) fn cut_off(job: &Job, netns: &Path) -> Result<()> {
    let link = cluster_routes::open(Some(netns), Routes::open)?.link_named(job.interface());
    let port = link.and_then(|link| link.peer).context("its interface is missing")?;
    Ok(nftables()?.commit(&tables::closed_port(&job.network.network_interface, port))?)
}

/// Removes the tables of a bridge that has gone.
pub(super) fn remove_tables(bridge: &str) {
    if let Ok(mut nftables) = nftables()
        && has_tables(&mut nftables, bridge)
    {
        let _ = nftables.commit(&tables::removal(bridge));
    }
}

/// The name servers that the container would have without a policy, unless that is aardvark-dns alone, and whether
/// the user has named them. `own` are the container's. aardvark-dns asks the named ones only for a container's address.
pub(super) fn name_servers(definition: &Definition, own: Vec<IpAddr>) -> (Vec<IpAddr>, bool) {
    let of_network = || Vec::deserialize(definition.rest.get("network_dns_servers")?).ok();
    let named = if own.is_empty() { of_network().unwrap_or_default() } else { own };
    let is_named = !named.is_empty();
    if is_named || definition.rest.get("dns_enabled").is_some_and(|enabled| *enabled == true) {
        return (named, is_named);
    }
    // Podman has put its namespace's file here.
    let text = fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    (text.lines().filter_map(|line| line.strip_prefix("nameserver")?.trim().parse().ok()).collect(), false)
}
