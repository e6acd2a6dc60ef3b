//! This node's endpoints in Consul's catalog, for people and for other tools.
//!
//! They stand under a node of our own, since an agent deletes what it does not know from under its name.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::warn;

use super::consul::MAX_OPERATIONS;
use super::fault::{Fault, Result};
use super::jitter;
use super::ledger::ConsulStore;
use super::member::Member;
use crate::shared::peers::Id;
use crate::shared::peers::node::{Container, FORMAT, Node};

/// How often entries that somebody else has changed are put right.
const REPAIR: Duration = Duration::from_secs(300);
const RETRY: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Service {
    #[serde(rename = "ID")]
    id: String,
    service: String,
    address: String,
    port: u16,
    tags: Option<Vec<String>>,
    meta: Option<BTreeMap<String, String>>,
}

/// By ID.
type Services = BTreeMap<String, Service>;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Registered {
    services: Option<Services>,
}

pub fn node_name(network: &str, host: &str, id: Id) -> String {
    format!("bypassd-{network}-{host}-{id:.8}")
}

/// Those of `containers` that are not among `others`.
fn services(network: &str, containers: &[Container], others: &[Container]) -> Services {
    let mut services = Services::new();
    for container in containers.iter().filter(|container| !others.contains(container)) {
        let (name, id) = (container.name(), container.id.to_string());
        let meta = [("format", &*FORMAT.to_string()), ("network", network), ("container", name), ("container_id", &id)];
        let meta = Some(meta.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect());
        let aliases = container.names.iter().skip(1).filter(|alias| !id.starts_with(*alias) || alias.len() != 12);
        let tags = Some(["bypassd".to_owned()].into_iter().chain(aliases.cloned()).collect());
        let template = Service { service: format!("{network}-{name}"), tags, meta, ..Service::default() };
        for endpoint in container.endpoints() {
            let (id, address) = (format!("{}:{endpoint}", template.service), endpoint.ip().to_string());
            services.insert(id.clone(), Service { id, address, port: endpoint.port(), ..template.clone() });
        }
    }
    services
}

/// A node's check counts for each of its services.
fn alive(node: &str, status: &str, output: String) -> Value {
    json!({"Node": node, "CheckID": "bypassd:alive", "Name": "Node is alive", "Status": status, "Output": output})
}

/// The operation with which `witness` fails another node's check.
pub fn declare_dead(node: &str, witness: &str) -> Value {
    let output = format!("It answers neither node {witness} nor through Consul");
    json!({"Check": {"Verb": "set", "Check": alive(node, "critical", output)}})
}

fn add(node: &str, service: &Service) -> [Value; 2] {
    let check = json!({
        "Node": node, "CheckID": format!("service:{}", service.id), "Name": "Port is listening", "Status": "passing",
        "ServiceID": service.id, "ServiceName": service.service,
        "Output": format!("The container listens on TCP port {}", service.port),
    });
    [
        json!({"Service": {"Verb": "set", "Node": node, "Service": service}}),
        json!({"Check": {"Verb": "set", "Check": check}}),
    ]
}

/// Its check goes with it.
fn remove(node: &str, service: &Service) -> Value {
    json!({"Service": {"Verb": "delete", "Node": node, "Service": {"ID": service.id, "Service": service.service}}})
}

pub async fn remove_node(ledger: &ConsulStore, node: &str) -> Result<()> {
    ledger.consul.put::<Value>("catalog/deregister", &json!({"Node": node})).await.map(drop)
}

/// Gives the node's name in the catalog.
async fn register(member: &Member, ledger: &ConsulStore) -> Result<String> {
    let Node { name: host, address, subnets, .. } = &member.own().node;
    let name = node_name(&member.network, host, member.id);
    let meta = json!({
        "external-node": "true", "bypassd-format": FORMAT.to_string(), "bypassd-network": member.network,
        "bypassd-port": address.port().to_string(), "bypassd-subnets": bypassd_core::lease::list(subnets),
    });
    let check = alive(&name, "passing", format!("Other nodes ping it at {address}"));
    let node = json!({"Node": name, "Address": address.ip(), "NodeMeta": meta, "Check": check});
    ledger.consul.put::<Value>("catalog/register", &node).await.map(|_| name)
}

/// Fails unless the token may write this node and its services. Nobody ever sees the entry that it tries.
pub async fn try_out(member: &Member, ledger: &ConsulStore) -> Result<()> {
    let (node, name) = (register(member, ledger).await?, format!("{}-{}", member.network, member.id));
    let service = Service { id: name.clone(), service: name, ..Service::default() };
    let [write, _] = add(&node, &service);
    let never = super::consul::kv::check(&ledger.key("cluster"), u64::from(u32::MAX) << 16);
    ledger.consul.transact(vec![write, never]).await.map(drop)
}

async fn replace(ledger: &ConsulStore, node: &str, listed: Services, wanted: Services) -> Result<()> {
    let gone: Vec<_> = listed.values().filter(|old| !wanted.contains_key(&old.id)).collect();
    let new: Vec<_> = wanted.values().filter(|new| listed.get(&new.id) != Some(new)).collect();
    for batch in gone.chunks(MAX_OPERATIONS) {
        ledger.consul.apply(batch.iter().map(|old| remove(node, old)).collect()).await?;
    }
    for batch in new.chunks(MAX_OPERATIONS / 2) {
        ledger.consul.apply(batch.iter().flat_map(|new| add(node, new)).collect()).await?;
    }
    Ok(())
}

/// Returns when it is time to look at what Consul really has.
async fn keep_current(member: &Member, ledger: &ConsulStore) -> Result<()> {
    let (node, mut outdated) = (register(member, ledger).await?, member.outdated.subscribe());
    let found: Option<Registered> = ledger.consul.get(&format!("catalog/node/{node}")).await?;
    let (listed, mut own) = (found.and_then(|found| found.services).unwrap_or_default(), member.own());
    replace(ledger, &node, listed, services(&member.network, &own.node.containers, &[])).await?;
    note(member, None);
    let mut repair = std::pin::pin!(sleep(jitter(REPAIR)));
    loop {
        tokio::select! {
            _ = outdated.changed() => {}
            () = member.recheck.notified() => return Ok(()),
            () = &mut repair => return Ok(()),
        }
        // Other nodes wait for the node's key, and nobody for this.
        sleep(Duration::from_millis(20 + own.endpoints as u64 / 50)).await;
        let before = std::mem::replace(&mut own, member.own());
        let (old, new) = (&before.node.containers, &own.node.containers);
        replace(ledger, &node, services(&member.network, old, new), services(&member.network, new, old)).await?;
    }
}

fn note(member: &Member, fault: Option<Fault>) {
    let state = &mut *member.state();
    if let (None, Some(fault)) = (&state.catalog_fault, &fault) {
        warn!("network {}: its endpoints work, but the catalog is out of date: {fault}", member.network);
    }
    if state.catalog_fault != fault {
        state.catalog_fault = fault;
        member.spread(state);
    }
}

/// Never returns: containers reach each other without the catalog, so its faults end no session.
pub async fn mirror(member: &Member, ledger: &ConsulStore) -> Result<()> {
    loop {
        if let Err(fault) = keep_current(member, ledger).await {
            note(member, Some(fault));
            sleep(jitter(RETRY)).await;
        }
    }
}
