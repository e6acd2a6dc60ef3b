//! Takes this node's lease on a part of the cluster's subnet in Consul, restores it if Consul has lost it, and
//! releases it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bypassd_core::lease::{free_part, list, overlap};
use bypassd_core::policy::by_address;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::catalog;
use crate::cluster::consul::store::{ClusterRecord, ConsulStore, LEFT, Lease, Snapshot};
use crate::cluster::consul::{MAX_OPERATIONS, kv};
use crate::cluster::error::{Error, Result};
use crate::cluster::jitter;
use crate::cluster::member::{Member, State};
use crate::cluster::saved::Membership;
use crate::net::view::default_source;
use crate::shared::peers::Id;
use crate::shared::peers::node::{ENCRYPTED_FORMAT, FORMAT, Health, MAX_BYTES};

/// The most nodes in one transaction, which also writes `cluster`, `secret` and up to 16 change markers.
const MAX_NODES: usize = MAX_OPERATIONS - 18;

/// The address for other nodes: the one given, or else this host's source address to Consul or on its default route.
fn own_address(saved: &Membership, store: &ConsulStore) -> Result<SocketAddr> {
    let usable = |address: &IpAddr| by_address(*address).is_none();
    let found = saved.advertise.map(|given| given.ip()).or(store.consul().source().filter(usable));
    let found = found.or_else(|| default_source().filter(usable)).or(Some(saved.address.ip()).filter(usable));
    let unknown = || Error::Other("cannot tell at which address others reach this host; give -o advertise=IP".into());
    Ok(SocketAddr::new(found.ok_or_else(unknown)?, saved.address.port()))
}

/// This node's subnets: those that it has or was given, and a free part of each other range.
fn choose_subnets(
    saved: &Membership,
    given: &[IpNet],
    leases: &[(Id, Lease)],
    store: &ConsulStore,
) -> Result<Vec<IpNet>> {
    for (id, Lease { name, address, subnets }) in leases {
        let Some(own) = given.iter().find(|&&own| subnets.iter().any(|&other| overlap(own, other))) else { continue };
        let hint = match saved.confirmed {
            true => "remove this network and create it again",
            false => "choose another, or leave out --subnet",
        };
        return Err(Error::LeaseConflict(format!(
            "subnet {own} overlaps {}, which node {name:?} at {} has leased; {hint}. If that node is gone for good, \
             free its lease with `consul kv delete {}`",
            list(subnets),
            address.escape_debug(),
            store.node_key(*id)
        )));
    }
    let taken: Vec<_> = leases.iter().flat_map(|(_, lease)| lease.subnets.iter().copied()).collect();
    let mut subnets = given.to_vec();
    for &range in saved.ranges.iter().filter(|range| !given.iter().any(|own| range.contains(own))) {
        subnets.push(free_part(range, &taken, saved.id.0).ok_or_else(|| {
            Error::Other(format!(
                "every part of cluster_subnet {range} is leased; remove the network from a node, give a smaller \
                 --subnet that is free, or delete the key of a node that is gone for good under {}",
                store.key("nodes/")
            ))
        })?);
    }
    Ok(subnets)
}

/// The nodes whose keys Consul has lost, as opposed to those that have left. Even a dead node's lease is restored.
fn lost_nodes(state: &State, snapshot: &Snapshot, mut taken: Vec<IpNet>) -> Vec<(Id, Health, Vec<u8>)> {
    let mut lost = Vec::new();
    for (&id, known) in state.peers().iter().filter(|(id, _)| !snapshot.nodes.contains_key(id)) {
        // A lower index means that Consul has gone back to a backup.
        let forgotten = Some(known.generation) != snapshot.generation() || known.index > snapshot.index;
        let subnets = &known.peer.node.subnets;
        if forgotten && !subnets.iter().any(|&own| taken.iter().any(|&other| overlap(own, other))) {
            taken.extend(subnets);
            lost.push((id, known.peer.health, known.peer.node.to_json()));
        }
    }
    lost
}

/// The transaction that writes what `snapshot` lacks. It is empty if nothing is missing.
fn missing_writes(member: &Member, store: &ConsulStore, snapshot: &Snapshot, given: &[IpNet]) -> Result<Vec<Value>> {
    let state = &mut *member.state();
    let leases: Vec<_> = snapshot.leases().filter(|(id, _)| *id != member.id).collect();
    let saved = state.membership();
    let (ranges, cluster) = (saved.ranges.clone(), snapshot.cluster.as_ref());
    let other_ranges = cluster.map(|(cluster, _)| &cluster.subnets).filter(|&theirs| *theirs != ranges);
    if let Some(theirs) = other_ranges.filter(|_| !leases.is_empty()).map(|theirs| list(theirs)) {
        return Err(Error::Other(format!(
            "the other nodes of network {} have cluster_subnet={theirs}, not {}; give the same, or another name to \
             start a cluster of its own",
            member.network,
            list(&ranges)
        )));
    }
    let format = if saved.encrypt { ENCRYPTED_FORMAT } else { FORMAT };
    let is_other_format = cluster.is_some_and(|(cluster, _)| cluster.format != format);
    if is_other_format && !leases.is_empty() {
        return Err(Error::Other(format!(
            "the other nodes of network {} have encrypt={}; give the same, or remove the network on all of them first",
            member.network,
            if saved.encrypt { "off" } else { "on" }
        )));
    }
    let held = snapshot.nodes.get(&member.id).is_some_and(|entry| entry.flags != LEFT);
    let subnets = choose_subnets(saved, if held { &saved.subnets } else { given }, &leases, store)?;
    let address = own_address(saved, store)?;
    let taken = leases.iter().flat_map(|(_, lease)| &lease.subnets).chain(&subnets).copied().collect();
    let mut nodes = lost_nodes(state, snapshot, taken);
    let generation = snapshot.generation().unwrap_or_else(Id::random);
    // Save before writing to Consul, so that the lease can be released even if the daemon dies in between.
    let edit = |saved: &mut Membership| {
        (saved.subnets, saved.address) = (subnets, address);
        saved.generation.get_or_insert(generation);
    };
    if saved.confirmed {
        state.update(edit);
    } else {
        state.try_update(edit)?;
    }
    if !held {
        nodes.insert(0, (member.id, Health::Up, state.own().node.to_json()));
    }
    let has_secret = snapshot.secret.as_ref().is_some_and(|(secret, _)| !secret.0.is_empty());
    if nodes.is_empty()
        && has_secret
        && cluster.is_some()
        && other_ranges.is_none()
        && !is_other_format
        && !snapshot.markers.is_empty()
    {
        return Ok(Vec::new());
    }

    let written = json!(ClusterRecord { format, subnets: ranges, generation, mark: Id::random() }).to_string();
    let index = cluster.map_or(0, |(_, index)| *index);
    let mut operations = vec![kv::set(&store.key("cluster"), written.as_bytes(), 0, Some(index))];
    if !has_secret {
        let index = snapshot.secret.as_ref().map_or(0, |(_, index)| *index);
        operations.push(kv::set(&store.key("secret"), state.membership().secrets[0].0.as_bytes(), 0, Some(index)));
    }
    let (mut ids, mut bytes) = (vec![member.id], 0);
    for (id, health, json) in nodes.into_iter().take(MAX_NODES) {
        if bytes > 0 && bytes + json.len() > MAX_BYTES {
            break;
        }
        bytes += json.len();
        let index = snapshot.nodes.get(&id).map_or(0, |entry| entry.modify_index);
        operations.push(kv::set(&store.node_key(id), &json, health as u64, Some(index)));
        ids.push(id);
    }
    operations.extend(store.announce(ids.into_iter()));
    Ok(operations)
}

/// Writes until Consul has `cluster`, `secret` and every lease that this node knows of. Gives all of those keys.
pub(crate) async fn establish(member: &Member, store: &ConsulStore) -> Result<Snapshot> {
    let (given, mut conflicts) = (member.state().membership().subnets.clone(), 0);
    for _ in 0..200 {
        let snapshot = store.read("", None).await?;
        let operations = missing_writes(member, store, &snapshot, &given)?;
        if operations.is_empty() {
            return Ok(snapshot);
        }
        if store.consul().transact(operations).await?.is_err() {
            conflicts += 1;
            tokio::time::sleep(jitter(Duration::from_millis(10 << conflicts.min(7)))).await;
        }
    }
    Err(Error::Other(format!("Consul's keys under {} do not settle; see what else writes there", store.key(""))))
}

/// The last node to release its lease also deletes all of the cluster's keys.
pub(crate) async fn release(saved: &Membership, store: &ConsulStore) -> Result<()> {
    let (id, snapshot) = (saved.id, store.read("", None).await?);
    let data_lost = snapshot.generation() != saved.generation && !saved.load_peers().is_empty();
    let key = store.node_key(id);
    let operation = if data_lost { kv::set(&key, b"{}", LEFT, None) } else { kv::on_key("delete", &key) };
    if data_lost || snapshot.nodes.contains_key(&id) {
        store.consul().apply([vec![operation], store.announce([id].into_iter())].concat()).await?;
    }
    // Read again: of two nodes that leave at once, each would otherwise leave the keys to the other.
    let snapshot = store.read("", None).await?;
    if let Some((_, index)) = snapshot.cluster.as_ref().filter(|_| !data_lost && snapshot.leases().next().is_none()) {
        // If a node joins meanwhile, this is rolled back, as it should be.
        let operations =
            vec![kv::check_index(&store.key("cluster"), *index), kv::on_key("delete-tree", &store.key(""))];
        let _ = store.consul().transact(operations).await?;
    }
    match catalog::remove_node(store, &catalog::node_name(&saved.network, &saved.name, id)).await {
        // A token that was refused at `network create` has never registered the node.
        Err(Error::Denied(_)) if !saved.confirmed => Ok(()),
        removed => removed,
    }
}
