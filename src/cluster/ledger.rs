//! A cluster's keys in Consul.
//!
//! A blocking query gives all that it covers at each change, so nodes watch only `news/`. Each of its sixteen keys
//! is written along with any node whose ID starts with that digit, and says which node that was.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use bypassd_ipc::consul::{Access, Secret};
use bypassd_sys::lock;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::consul::{Consul, Pair, Rollback, kv};
use super::fault::{Fault, Result};
use crate::shared::peers::Id;
use crate::shared::peers::node::{FORMAT, Health};

/// The flags of a node's key are its place in this list, or [`LEFT`].
const HEALTHS: [Health; 3] = [Health::Up, Health::Suspect, Health::Down];
/// Keeps others from restoring a node that has left a Consul which had lost its data.
pub const LEFT: u64 = 3;

pub fn flags(health: Health) -> u64 {
    health as u64
}

pub fn health(pair: &Pair) -> Option<Health> {
    HEALTHS.get(usize::try_from(pair.flags).ok()?).copied()
}

/// The key `cluster`. Every new lease changes it, so two cannot be taken without seeing each other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterRecord {
    pub format: u32,
    pub subnets: Vec<IpNet>,
    /// New whenever the key has had to be made anew.
    pub generation: Id,
    /// Consul ignores a write that changes nothing.
    pub mark: Id,
}

/// What every format says of a node's lease.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Lease {
    pub name: String,
    pub address: String,
    pub subnets: Vec<IpNet>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct News {
    /// The one node that has changed since this key had the index `after`. `None` if there may be others.
    pub node: Option<Id>,
    pub after: u64,
    mark: Id,
}

/// Keys as they were at one moment.
#[derive(Default)]
pub struct Snapshot {
    pub index: u64,
    pub charter: Option<(ClusterRecord, u64)>,
    pub secret: Option<(Secret, u64)>,
    pub nodes: BTreeMap<Id, Pair>,
    /// By digit, with each key's index.
    pub news: BTreeMap<String, (News, u64)>,
}

impl Snapshot {
    /// From Consul's list of the keys under `prefix`.
    pub fn parse(prefix: &str, json: &[u8]) -> Result<Self> {
        Self::sort(prefix, serde_json::from_slice(json).map_err(|error| Fault::Other(error.to_string()))?, 0)
    }

    fn sort(prefix: &str, pairs: Vec<Pair>, index: u64) -> Result<Self> {
        let mut snapshot = Self { index, ..Self::default() };
        for pair in pairs {
            let name = pair.key.strip_prefix(prefix).unwrap_or_default();
            if let Some(id) = name.strip_prefix("nodes/").and_then(|id| id.parse().ok()) {
                snapshot.nodes.insert(id, pair);
            } else if let Some(digit) = name.strip_prefix("news/").filter(|digit| digit.len() == 1) {
                let news = serde_json::from_slice(&pair.value).unwrap_or_default();
                snapshot.news.insert(digit.to_owned(), (news, pair.modify_index));
            } else if name == "secret" {
                let secret = String::from_utf8_lossy(&pair.value).trim().to_owned();
                snapshot.secret = Some((Secret(secret), pair.modify_index));
            } else if name == "cluster" {
                let charter =
                    serde_json::from_slice(&pair.value).ok().filter(|found: &ClusterRecord| found.format == FORMAT);
                let charter = charter.ok_or_else(|| {
                    Fault::Other(format!(
                        "Consul's key {} is not in format {FORMAT}; upgrade bypassd, or name the network otherwise",
                        pair.key
                    ))
                })?;
                snapshot.charter = Some((charter, pair.modify_index));
            }
        }
        Ok(snapshot)
    }

    pub fn generation(&self) -> Option<Id> {
        self.charter.as_ref().map(|(charter, _)| charter.generation)
    }

    pub fn leases(&self) -> impl Iterator<Item = (Id, Lease)> {
        let held = self.nodes.iter().filter(|(_, pair)| pair.flags != LEFT);
        held.map(|(&id, pair)| (id, serde_json::from_slice(&pair.value).unwrap_or_default()))
    }
}

pub fn digit(id: Id) -> String {
    format!("{:x}", id.0 >> 60)
}

pub struct ConsulStore {
    pub consul: Consul,
    prefix: String,
    /// The last index known of each key under `news/`.
    news: Mutex<BTreeMap<String, u64>>,
}

impl ConsulStore {
    pub fn open(access: Access, network: &str) -> Result<Self> {
        let prefix = format!("bypassd/{network}/");
        let needs =
            format!("key_prefix \"{prefix}\", node_prefix \"bypassd-{network}-\" and service_prefix \"{network}-\"");
        Ok(Self { consul: Consul::new(access, needs)?, prefix, news: Mutex::default() })
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn node_key(&self, id: Id) -> String {
        self.key(&format!("nodes/{id}"))
    }

    fn sort(&self, pairs: Vec<Pair>, index: u64) -> Result<Snapshot> {
        let snapshot = Snapshot::sort(&self.prefix, pairs, index)?;
        lock(&self.news).extend(snapshot.news.iter().map(|(digit, (_, index))| (digit.clone(), *index)));
        Ok(snapshot)
    }

    /// The keys whose names start so. With `after`, it waits a while for them to change.
    pub async fn read(&self, start: &str, after: Option<u64>) -> Result<Snapshot> {
        let (pairs, index) = self.consul.list(&self.key(start), after).await?;
        self.sort(pairs, index)
    }

    /// The nodes whose IDs start so, along with the charter: only that tells a node's leaving from a loss of data.
    pub async fn read_nodes(&self, starts: &[String]) -> Result<Snapshot> {
        let names = starts.iter().map(|start| format!("nodes/{start}")).chain(["cluster".into()]);
        self.sort(self.consul.apply(names.map(|name| kv::act("get-tree", &self.key(&name))).collect()).await?, 0)
    }

    fn news(&self, digit: &str, node: Option<(Id, u64)>) -> Value {
        let after = node.map(|(_, after)| after);
        let news = News { node: node.map(|(id, _)| id), after: after.unwrap_or(0), mark: Id::random() };
        kv::set(&self.key(&format!("news/{digit}")), json!(news).to_string().as_bytes(), 0, after)
    }

    /// Operations that make every node read these again.
    pub fn announce(&self, ids: impl Iterator<Item = Id>) -> Vec<Value> {
        ids.map(digit).collect::<BTreeSet<_>>().iter().map(|digit| self.news(digit, None)).collect()
    }

    /// Makes a change to one node, and tells of it. Gives the index of the change.
    pub async fn change(&self, id: Id, operations: &[Value]) -> Result<std::result::Result<u64, Rollback>> {
        let digit = digit(id);
        let after = lock(&self.news).get(&digit).copied().unwrap_or(0);
        let with = |node| [operations, &[self.news(&digit, node)]].concat();
        let mut done = self.consul.transact(with(Some((id, after)))).await?;
        // Another node with this digit has come first. Rather than queue up, have all of them read.
        if done.as_ref().is_err_and(|rollback| rollback.op_index == operations.len()) {
            done = self.consul.transact(with(None)).await?;
        }
        Ok(done.map(|pairs| {
            let index = pairs.last().map_or(0, |news| news.modify_index);
            lock(&self.news).insert(digit, index);
            index
        }))
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};

    use super::*;

    fn parse(keys: &[(&str, u64, &str)]) -> Result<Snapshot> {
        let pair = |&(key, flags, value): &(&str, u64, &str)| json!({"Key": format!("p/{key}"), "Flags": flags, "Value": BASE64_STANDARD.encode(value)});
        Snapshot::parse("p/", Value::from_iter(keys.iter().map(pair)).to_string().as_bytes())
    }

    #[test]
    fn a_lease_stands_in_any_format_and_state_until_its_node_has_left() {
        let lease = r#"{"format": 2, "subnets": ["10.90.1.0/24"]}"#;
        let keys =
            [("nodes/0000000000000001", 2, lease), ("nodes/0000000000000002", LEFT, lease), ("nodes/x", 0, lease)];
        let leases: Vec<_> = parse(&keys).unwrap().leases().map(|(id, lease)| (id, lease.subnets)).collect();
        assert_eq!(leases, [(Id(1), vec!["10.90.1.0/24".parse().unwrap()])]);
    }

    #[test]
    fn a_charter_of_another_format_is_named_with_the_cure() {
        let fault = parse(&[("cluster", 0, r#"{"format": 2}"#)]).err().unwrap().to_string();
        assert!(fault.contains("p/cluster") && fault.contains("upgrade bypassd"), "{fault}");
    }
}
