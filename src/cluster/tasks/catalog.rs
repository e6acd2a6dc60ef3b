//! Mirrors this node's endpoints into Consul's service catalog, for people and other tools. No daemon depends on it.
//!
//! The services are registered under a catalog node of our own, since an agent deletes those of its node that it does
//! not know.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::cluster::consul::store::ConsulStore;
use crate::cluster::consul::{MAX_OPERATIONS, kv};
use crate::cluster::error::Result;
use crate::cluster::jitter;
use crate::cluster::member::Member;
use crate::shared::peers::Id;
use crate::shared::peers::node::{Container, FORMAT, Node};

/// How often entries that somebody else has changed are repaired.
const REPAIR_INTERVAL: Duration = Duration::from_secs(300);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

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

/// By service ID.
type Services = BTreeMap<String, Service>;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Registered {
    services: Option<Services>,
}

pub(crate) fn node_name(network: &str, host: &str, id: Id) -> String {
    format!("bypassd-{network}-{host}-{id:.8}")
}

/// The services of those `containers` that are not among `others`.
fn services(network: &str, containers: &[Container], others: &[Container]) -> Services {
    let mut services = Services::new();
    for container in containers.iter().filter(|container| !others.contains(container)) {
        let (name, id) = (container.name(), container.id.to_string());
        let meta = [("format", &*FORMAT.to_string()), ("network", network), ("container", name), ("container_id", &id)];
        let meta = Some(meta.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect());
        let tags = Some(["bypassd".to_owned()].into_iter().chain(container.aliases().cloned()).collect());
        let template = Service { service: format!("{network}-{name}"), tags, meta, ..Service::default() };
        for endpoint in container.endpoints() {
            let (id, address) = (format!("{}:{endpoint}", template.service), endpoint.ip().to_string());
            services.insert(id.clone(), Service { id, address, port: endpoint.port(), ..template.clone() });
        }
    }
    services
}

/// Consul applies a node's check to each of its services.
fn alive_check(node: &str, status: &str, output: String) -> Value {
    json!({"Node": node, "CheckID": "bypassd:alive", "Name": "Node is alive", "Status": status, "Output": output})
}

/// The operation with which `reporter` fails another node's check.
pub(crate) fn mark_dead(node: &str, reporter: &str) -> Value {
    let output = format!("It answers neither node {reporter} nor through Consul");
    json!({"Check": {"Verb": "set", "Check": alive_check(node, "critical", output)}})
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

/// Consul deletes the service's check with it.
fn remove(node: &str, service: &Service) -> Value {
    json!({"Service": {"Verb": "delete", "Node": node, "Service": {"ID": service.id, "Service": service.service}}})
}

pub(crate) async fn remove_node(store: &ConsulStore, node: &str) -> Result<()> {
    store.consul().put::<Value>("catalog/deregister", &json!({"Node": node})).await.map(drop)
}

/// Registers this node, and gives its name in the catalog.
async fn register(member: &Member, store: &ConsulStore) -> Result<String> {
    let Node { name: host, address, subnets, .. } = &member.state().own().node;
    let name = node_name(&member.network, host, member.id);
    let meta = json!({
        "external-node": "true", "bypassd-format": FORMAT.to_string(), "bypassd-network": member.network,
        "bypassd-port": address.port().to_string(), "bypassd-subnets": bypassd_core::lease::list(subnets),
    });
    let check = alive_check(&name, "passing", format!("Other nodes ping it at {address}"));
    let node = json!({"Node": name, "Address": address.ip(), "NodeMeta": meta, "Check": check});
    store.consul().put::<Value>("catalog/register", &node).await.map(|_| name)
}

/// Fails unless the token may write this node and its services. The test write is always rolled back.
pub(crate) async fn check_permissions(member: &Member, store: &ConsulStore) -> Result<()> {
    let (node, name) = (register(member, store).await?, format!("{}-{}", member.network, member.id));
    let service = Service { id: name.clone(), service: name, ..Service::default() };
    let [write, _] = add(&node, &service);
    let failing = kv::check_index(&store.key("cluster"), u64::from(u32::MAX) << 16);
    store.consul().transact(vec![write, failing]).await.map(drop)
}

async fn replace(store: &ConsulStore, node: &str, listed: Services, wanted: Services) -> Result<()> {
    let gone: Vec<_> = listed.values().filter(|old| !wanted.contains_key(&old.id)).collect();
    let new: Vec<_> = wanted.values().filter(|new| listed.get(&new.id) != Some(new)).collect();
    for batch in gone.chunks(MAX_OPERATIONS) {
        store.consul().apply(batch.iter().map(|old| remove(node, old)).collect()).await?;
    }
    for batch in new.chunks(MAX_OPERATIONS / 2) {
        store.consul().apply(batch.iter().flat_map(|new| add(node, new)).collect()).await?;
    }
    Ok(())
}

/// Reads the catalog once, then writes each change. Returns when the catalog should be read again.
async fn keep_current(member: &Member, store: &ConsulStore, reread: &Notify) -> Result<()> {
    let (node, mut changes) = (register(member, store).await?, member.signals.own_record.subscribe());
    let found: Option<Registered> = store.consul().get(&format!("catalog/node/{node}")).await?;
    let (listed, mut own) = (found.and_then(|found| found.services).unwrap_or_default(), member.state().own());
    replace(store, &node, listed, services(&member.network, &own.node.containers, &[])).await?;
    member.state().set_catalog_error(None);
    let mut repair = std::pin::pin!(sleep(jitter(REPAIR_INTERVAL)));
    loop {
        tokio::select! {
            _ = changes.changed() => {}
            () = reread.notified() => return Ok(()),
            () = &mut repair => return Ok(()),
        }
        // Let the write of the node's key go first: other nodes wait for that, and nobody waits for the catalog.
        sleep(Duration::from_millis(20 + own.endpoints as u64 / 50)).await;
        let before = std::mem::replace(&mut own, member.state().own());
        let (old, new) = (&before.node.containers, &own.node.containers);
        replace(store, &node, services(&member.network, old, new), services(&member.network, new, old)).await?;
    }
}

/// Never returns: containers reach each other without the catalog, so its errors do not end the session.
pub(crate) async fn run(member: &Member, store: &ConsulStore, reread: &Notify) -> Result<()> {
    loop {
        if let Err(error) = keep_current(member, store, reread).await {
            member.state().set_catalog_error(Some(error));
            sleep(jitter(RETRY_INTERVAL)).await;
        }
    }
}
