//! Taking a lease, asserting it anew, and giving it back.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bypassd_core::lease::{free_part, list, overlap};
use bypassd_core::policy::by_address;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::consul::{MAX_OPERATIONS, kv};
use super::fault::{Fault, Result};
use super::ledger::{self, ClusterRecord, ConsulStore, LEFT, Lease, Snapshot};
use super::member::{Member, State};
use super::saved::Membership;
use super::{catalog, jitter};
use crate::net::view::default_source;
use crate::shared::peers::Id;
use crate::shared::peers::node::{FORMAT, Health, MAX_BYTES};

/// What is left of a transaction beside the charter, the secret and the news.
const MAX_NODES: usize = MAX_OPERATIONS - 18;

/// Where other nodes reach this one: where Consul does, unless that is on this host.
fn own_address(saved: &Membership, ledger: &ConsulStore) -> Result<SocketAddr> {
    let usable = |address: &IpAddr| by_address(*address).is_none();
    let found = saved.advertise.map(|given| given.ip()).or(ledger.consul.source().filter(usable));
    let found = found.or_else(|| default_source().filter(usable)).or(Some(saved.address.ip()).filter(usable));
    let unknown = || Fault::Other("cannot tell at which address others reach this host; give -o advertise=IP".into());
    Ok(SocketAddr::new(found.ok_or_else(unknown)?, saved.address.port()))
}

/// This node's subnets: those that it has or was given, and a free part of each other range.
fn choose(saved: &Membership, given: &[IpNet], leases: &[(Id, Lease)], ledger: &ConsulStore) -> Result<Vec<IpNet>> {
    for (id, Lease { name, address, subnets }) in leases {
        let Some(own) = given.iter().find(|&&own| subnets.iter().any(|&other| overlap(own, other))) else { continue };
        let cure = match saved.confirmed {
            true => "remove this network and create it again",
            false => "choose another, or leave out --subnet",
        };
        return Err(Fault::Displaced(format!(
            "subnet {own} overlaps {}, which node {name:?} at {} has leased; {cure}. If that node is gone for good, \
             free its lease with `consul kv delete {}`",
            list(subnets),
            address.escape_debug(),
            ledger.node_key(*id)
        )));
    }
    let taken: Vec<_> = leases.iter().flat_map(|(_, lease)| lease.subnets.iter().copied()).collect();
    let mut subnets = given.to_vec();
    for &range in saved.ranges.iter().filter(|range| !given.iter().any(|own| range.contains(own))) {
        subnets.push(free_part(range, &taken, saved.id.0).ok_or_else(|| {
            Fault::Other(format!(
                "every part of cluster_subnet {range} is leased; remove the network from a node, give a smaller \
                 --subnet that is free, or delete the key of a node that is gone for good under {}",
                ledger.key("nodes/")
            ))
        })?);
    }
    Ok(subnets)
}

/// The nodes that Consul has lost, as opposed to those that have left. Their leases must stand, alive or not.
fn lost_nodes(state: &State, snapshot: &Snapshot, mut taken: Vec<IpNet>) -> Vec<(Id, Health, Vec<u8>)> {
    let mut lost = Vec::new();
    for (&id, known) in state.peers.iter().filter(|(id, _)| !snapshot.nodes.contains_key(id)) {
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

/// The transaction that puts right what the snapshot lacks. It is empty if there is nothing.
fn repairs(member: &Member, ledger: &ConsulStore, snapshot: &Snapshot, given: &[IpNet]) -> Result<Vec<Value>> {
    let state = &mut *member.state();
    let leases: Vec<_> = snapshot.leases().filter(|(id, _)| *id != member.id).collect();
    let (ranges, charter) = (state.saved.ranges.clone(), snapshot.charter.as_ref());
    let other = charter.filter(|(charter, _)| charter.subnets != ranges).map(|(charter, _)| list(&charter.subnets));
    if let Some(theirs) = other.as_ref().filter(|_| !leases.is_empty()) {
        return Err(Fault::Other(format!(
            "the other nodes of network {} have cluster_subnet={theirs}, not {}; give the same, or another name to \
             start a cluster of its own",
            member.network,
            list(&ranges)
        )));
    }
    let held = snapshot.nodes.get(&member.id).is_some_and(|pair| pair.flags != LEFT);
    let subnets = choose(&state.saved, if held { &state.saved.subnets } else { given }, &leases, ledger)?;
    let address = own_address(&state.saved, ledger)?;
    let taken = leases.iter().flat_map(|(_, lease)| &lease.subnets).chain(&subnets).copied().collect();
    let mut nodes = lost_nodes(state, snapshot, taken);
    let generation = snapshot.generation().unwrap_or_else(Id::random);
    // Saved first, so that a lease is given back even if the daemon dies this moment.
    let written = member.amend(state, |saved| {
        (saved.subnets, saved.address) = (subnets, address);
        saved.generation.get_or_insert(generation);
    });
    if state.saved.confirmed {
        member.tolerate(written)
    } else {
        written?
    }
    if !held {
        nodes.insert(0, (member.id, Health::Up, state.own.node.to_json()));
    }
    let has_secret = snapshot.secret.as_ref().is_some_and(|(secret, _)| !secret.0.is_empty());
    if nodes.is_empty() && has_secret && charter.is_some() && other.is_none() && !snapshot.news.is_empty() {
        return Ok(Vec::new());
    }

    let written = json!(ClusterRecord { format: FORMAT, subnets: ranges, generation, mark: Id::random() }).to_string();
    let index = charter.map_or(0, |(_, index)| *index);
    let mut operations = vec![kv::set(&ledger.key("cluster"), written.as_bytes(), 0, Some(index))];
    if !has_secret {
        let index = snapshot.secret.as_ref().map_or(0, |(_, index)| *index);
        operations.push(kv::set(&ledger.key("secret"), state.saved.secrets[0].0.as_bytes(), 0, Some(index)));
    }
    let (mut ids, mut bytes) = (vec![member.id], 0);
    for (id, health, json) in nodes.into_iter().take(MAX_NODES) {
        if bytes > 0 && bytes + json.len() > MAX_BYTES {
            break;
        }
        bytes += json.len();
        let index = snapshot.nodes.get(&id).map_or(0, |pair| pair.modify_index);
        operations.push(kv::set(&ledger.node_key(id), &json, ledger::flags(health), Some(index)));
        ids.push(id);
    }
    operations.extend(ledger.announce(ids.into_iter()));
    Ok(operations)
}

/// Gives all of the cluster's keys, once they hold a charter, a secret, and every lease that this node knows of.
pub async fn establish(member: &Member, ledger: &ConsulStore) -> Result<Snapshot> {
    let (given, mut conflicts) = (member.state().saved.subnets.clone(), 0);
    for _ in 0..200 {
        let snapshot = ledger.read("", None).await?;
        let operations = repairs(member, ledger, &snapshot, &given)?;
        if operations.is_empty() {
            return Ok(snapshot);
        }
        if ledger.consul.transact(operations).await?.is_err() {
            conflicts += 1;
            tokio::time::sleep(jitter(Duration::from_millis(10 << conflicts.min(7)))).await;
        }
    }
    Err(Fault::Other(format!("Consul's keys under {} do not settle; see what else writes there", ledger.key(""))))
}

/// Gives the lease back. The last node takes all of the cluster's keys with it.
pub async fn release(saved: &Membership, ledger: &ConsulStore) -> Result<()> {
    let (id, snapshot) = (saved.id, ledger.read("", None).await?);
    let lost_data = snapshot.generation() != saved.generation && !saved.peers().is_empty();
    let key = ledger.node_key(id);
    let operation = if lost_data { kv::set(&key, b"{}", LEFT, None) } else { kv::act("delete", &key) };
    if lost_data || snapshot.nodes.contains_key(&id) {
        ledger.consul.apply([vec![operation], ledger.announce([id].into_iter())].concat()).await?;
    }
    // Read anew: of two that leave at once, each would otherwise leave the keys to the other.
    let snapshot = ledger.read("", None).await?;
    if let Some((_, index)) = snapshot.charter.as_ref().filter(|_| !lost_data && snapshot.leases().next().is_none()) {
        // If a node joins meanwhile, this is rolled back, as it should be.
        let operations = vec![kv::check(&ledger.key("cluster"), *index), kv::act("delete-tree", &ledger.key(""))];
        let _ = ledger.consul.transact(operations).await?;
    }
    match catalog::remove_node(ledger, &catalog::node_name(&saved.network, &saved.name, id)).await {
        // Then it was never registered.
        Err(Fault::Denied(_)) if !saved.confirmed => Ok(()),
        removed => removed,
    }
}
