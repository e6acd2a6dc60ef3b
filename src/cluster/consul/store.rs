//! A cluster's keys in Consul, under `bypassd/NETWORK/`: `cluster`, `secret`, `nodes/ID` and `news/DIGIT`.
//!
//! A blocking query returns every key that it covers at each change, so nodes watch only the sixteen change markers
//! under `news/`. A write to a node's key also writes the marker for the first digit of its ID.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use bypassd_ipc::consul::{Access, Secret};
use bypassd_sys::lock;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Consul, Entry, Rollback, kv};
use crate::cluster::error::{Error, Result};
use crate::shared::peers::Id;
use crate::shared::peers::node::{ENCRYPTED_FORMAT, FORMAT, Health};

/// The flags of a node's key are an index into this list, or [`LEFT`].
const HEALTHS: [Health; 3] = [Health::Up, Health::Suspect, Health::Down];
/// Flags a node that has left after Consul lost its data, so that the other nodes do not write its key back.
pub(crate) const LEFT: u64 = 3;

pub(crate) fn health(entry: &Entry) -> Option<Health> {
    HEALTHS.get(usize::try_from(entry.flags).ok()?).copied()
}

/// The key `cluster`. Every new lease rewrites it with check-and-set, so two nodes cannot lease at the same time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterRecord {
    pub(crate) format: u32,
    pub subnets: Vec<IpNet>,
    /// Changes whenever the key is created again, which shows that Consul has lost its data.
    pub(crate) generation: Id,
    /// Random, because Consul ignores a write that changes nothing.
    pub(crate) mark: Id,
}

/// The fields of a node's key that every format has, so that the lease of a newer bypassd is respected too.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Lease {
    pub(crate) name: String,
    pub(crate) address: String,
    pub subnets: Vec<IpNet>,
}

/// A key under `news/`.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ChangeMarker {
    /// The one node that has changed since this key had the index `after`. `None` if there may be others.
    pub(crate) node: Option<Id>,
    pub(crate) after: u64,
    mark: Id,
}

/// The keys that one read has returned. Each `u64` is a Consul index.
#[derive(Default)]
pub struct Snapshot {
    pub(crate) index: u64,
    pub cluster: Option<(ClusterRecord, u64)>,
    pub(crate) secret: Option<(Secret, u64)>,
    pub(crate) nodes: BTreeMap<Id, Entry>,
    /// By the first digit of the node IDs that each stands for.
    pub(crate) markers: BTreeMap<String, (ChangeMarker, u64)>,
}

impl Snapshot {
    /// Parses Consul's list of the keys under `prefix`.
    pub fn parse(prefix: &str, json: &[u8]) -> Result<Self> {
        Self::collect(prefix, serde_json::from_slice(json).map_err(|error| Error::Other(error.to_string()))?, 0)
    }

    fn collect(prefix: &str, entries: Vec<Entry>, index: u64) -> Result<Self> {
        let mut snapshot = Self { index, ..Self::default() };
        for entry in entries {
            let name = entry.key.strip_prefix(prefix).unwrap_or_default();
            if let Some(id) = name.strip_prefix("nodes/").and_then(|id| id.parse().ok()) {
                snapshot.nodes.insert(id, entry);
            } else if let Some(digit) = name.strip_prefix("news/").filter(|digit| digit.len() == 1) {
                let marker = serde_json::from_slice(&entry.value).unwrap_or_default();
                snapshot.markers.insert(digit.to_owned(), (marker, entry.modify_index));
            } else if name == "secret" {
                let secret = String::from_utf8_lossy(&entry.value).trim().to_owned();
                snapshot.secret = Some((Secret(secret), entry.modify_index));
            } else if name == "cluster" {
                let Ok(cluster @ ClusterRecord { format: FORMAT | ENCRYPTED_FORMAT, .. }) =
                    serde_json::from_slice(&entry.value)
                else {
                    return Err(Error::Other(format!(
                        "Consul's key {} is not in format {FORMAT} or {ENCRYPTED_FORMAT}; upgrade bypassd, or name the network otherwise",
                        entry.key
                    )));
                };
                snapshot.cluster = Some((cluster, entry.modify_index));
            }
        }
        Ok(snapshot)
    }

    pub fn generation(&self) -> Option<Id> {
        self.cluster.as_ref().map(|(cluster, _)| cluster.generation)
    }

    pub fn leases(&self) -> impl Iterator<Item = (Id, Lease)> {
        let current = self.nodes.iter().filter(|(_, entry)| entry.flags != LEFT);
        current.map(|(&id, entry)| (id, serde_json::from_slice(&entry.value).unwrap_or_default()))
    }
}

fn first_digit(id: Id) -> String {
    format!("{:x}", id.0 >> 60)
}

pub(crate) struct ConsulStore {
    consul: Consul,
    prefix: String,
    /// The last known index of each change marker.
    markers: Mutex<BTreeMap<String, u64>>,
}

impl ConsulStore {
    pub(crate) fn open(access: Access, network: &str) -> Result<Self> {
        let prefix = format!("bypassd/{network}/");
        let required_acl =
            format!("key_prefix \"{prefix}\", node_prefix \"bypassd-{network}-\" and service_prefix \"{network}-\"");
        Ok(Self { consul: Consul::new(access, required_acl)?, prefix, markers: Mutex::default() })
    }

    pub(crate) fn consul(&self) -> &Consul {
        &self.consul
    }

    pub(crate) fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub(crate) fn node_key(&self, id: Id) -> String {
        self.key(&format!("nodes/{id}"))
    }

    fn collect(&self, entries: Vec<Entry>, index: u64) -> Result<Snapshot> {
        let snapshot = Snapshot::collect(&self.prefix, entries, index)?;
        lock(&self.markers).extend(snapshot.markers.iter().map(|(digit, (_, index))| (digit.clone(), *index)));
        Ok(snapshot)
    }

    /// Reads the keys whose names begin with `start`. With `after`, blocks for a while until they change.
    pub(crate) async fn read(&self, start: &str, after: Option<u64>) -> Result<Snapshot> {
        let (entries, index) = self.consul.list(&self.key(start), after).await?;
        self.collect(entries, index)
    }

    /// Reads the nodes with these ID prefixes, and `cluster`, whose generation tells a node's leaving from data loss.
    pub(crate) async fn read_nodes(&self, prefixes: &[String]) -> Result<Snapshot> {
        let names = prefixes.iter().map(|start| format!("nodes/{start}")).chain(["cluster".into()]);
        self.collect(self.consul.apply(names.map(|name| kv::on_key("get-tree", &self.key(&name))).collect()).await?, 0)
    }

    fn set_marker(&self, digit: &str, node: Option<(Id, u64)>) -> Value {
        let after = node.map(|(_, after)| after);
        let marker = ChangeMarker { node: node.map(|(id, _)| id), after: after.unwrap_or(0), mark: Id::random() };
        kv::set(&self.key(&format!("news/{digit}")), json!(marker).to_string().as_bytes(), 0, after)
    }

    /// The operations that make every node read the keys of `ids` again.
    pub(crate) fn announce(&self, ids: impl Iterator<Item = Id>) -> Vec<Value> {
        ids.map(first_digit).collect::<BTreeSet<_>>().iter().map(|digit| self.set_marker(digit, None)).collect()
    }

    /// Runs `operations` on one node's key and writes its change marker. Gives the index of the change.
    pub(crate) async fn change_node(&self, id: Id, operations: &[Value]) -> Result<std::result::Result<u64, Rollback>> {
        let digit = first_digit(id);
        let after = lock(&self.markers).get(&digit).copied().unwrap_or(0);
        let with = |node| [operations, &[self.set_marker(&digit, node)]].concat();
        let mut done = self.consul.transact(with(Some((id, after)))).await?;
        // Another node has written this marker first. Do not compete for it: mark all nodes of this digit as changed.
        if done.as_ref().is_err_and(|rollback| rollback.op_index == operations.len()) {
            done = self.consul.transact(with(None)).await?;
        }
        Ok(done.map(|entries| {
            let index = entries.last().map_or(0, |marker| marker.modify_index);
            lock(&self.markers).insert(digit, index);
            index
        }))
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};

    use super::*;

    fn parse(keys: &[(&str, u64, &str)]) -> Result<Snapshot> {
        let entry = |&(key, flags, value): &(&str, u64, &str)| {
            let (key, value) = (format!("p/{key}"), BASE64_STANDARD.encode(value));
            json!({"Key": key, "Flags": flags, "Value": value})
        };
        Snapshot::parse("p/", Value::from_iter(keys.iter().map(entry)).to_string().as_bytes())
    }

    #[test]
    fn a_lease_counts_in_any_format_and_state_until_its_node_has_left() {
        let lease = r#"{"format": 2, "subnets": ["10.90.1.0/24"]}"#;
        let keys =
            [("nodes/0000000000000001", 2, lease), ("nodes/0000000000000002", LEFT, lease), ("nodes/x", 0, lease)];
        let leases: Vec<_> = parse(&keys).unwrap().leases().map(|(id, lease)| (id, lease.subnets)).collect();
        assert_eq!(leases, [(Id(1), vec!["10.90.1.0/24".parse().unwrap()])]);
    }

    #[test]
    fn a_cluster_key_of_another_format_is_refused_with_a_hint() {
        let error = parse(&[("cluster", 0, r#"{"format": 2}"#)]).err().unwrap().to_string();
        assert!(error.contains("p/cluster") && error.contains("upgrade bypassd"), "{error}");
    }
}
