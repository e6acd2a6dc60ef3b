//! The record that each node of a multinode network stores in Consul: its address, its lease and its containers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use bypassd_core::policy::by_address;
use bypassd_tunnel::keys::PublicKeys;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Id;

/// The version of every value in Consul. Give a new field a default, so that the version need not change.
pub(crate) const FORMAT: u32 = 1;
/// That of an encrypted cluster's own key, so that a node which would ignore the setting refuses to join.
pub(crate) const ENCRYPTED_FORMAT: u32 = 2;
/// The largest record. Consul takes 512 KiB in a transaction, and base64 makes a value a third larger.
pub(crate) const MAX_BYTES: usize = 360 << 10;
/// The most endpoints that one node lists. Other nodes find its remaining ports with a probe.
const MAX_ENDPOINTS: usize = 16384;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub(crate) format: u32,
    /// The host's name, which need not be unique.
    pub name: String,
    /// The address of its node port.
    pub address: SocketAddr,
    pub(crate) subnets: Vec<IpNet>,
    /// The boot number that tickets for this node must carry.
    pub(crate) boot: u64,
    /// The ID of the secret that tickets for this node should be signed with.
    pub(crate) key: Id,
    /// A node of the first release has none, and no tunnel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) keys: Option<PublicKeys>,
    #[serde(default)]
    pub containers: Vec<Container>,
}

/// A network namespace: a container, or a whole pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Container {
    pub id: Id,
    /// Its name, then its aliases.
    pub names: Vec<String>,
    /// Each of its addresses, with the TCP ports that listen there.
    pub(crate) ports: BTreeMap<IpAddr, BTreeSet<u16>>,
    /// Its clients have to take the tunnel.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) unswitched: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    #[default]
    Up,
    /// The node has missed pings. It is still used, and has a few seconds to clear this flag in Consul.
    Suspect,
    Down,
}

/// Whether `text` is a name that is safe both in a resolver's file and on a terminal.
pub fn is_name(text: &str) -> bool {
    (1..=253).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

impl Container {
    pub fn name(&self) -> &str {
        self.names.first().map_or("", String::as_str)
    }

    /// Leaves out the start of the container's ID, which Podman makes an alias of every container.
    pub(crate) fn aliases(&self) -> impl Iterator<Item = &String> {
        let short_id = format!("{:.12}", self.id);
        self.names.iter().skip(1).filter(move |alias| **alias != short_id)
    }

    pub fn endpoints(&self) -> impl Iterator<Item = SocketAddr> {
        self.ports.iter().flat_map(|(&ip, ports)| ports.iter().map(move |&port| SocketAddr::new(ip, port)))
    }
}

impl Node {
    /// Refuses a lease outside the cluster's `ranges`. Drops unsafe names, and addresses outside the node's lease.
    pub fn parse(json: &[u8], ranges: &[IpNet]) -> Result<Self, String> {
        let mut node: Self = serde_json::from_slice(json).map_err(|error| error.to_string())?;
        if node.format != FORMAT {
            return Err(format!("it has format {}, and this bypassd reads format {FORMAT}", node.format));
        }
        if !is_name(&node.name) {
            return Err(format!("{:?} is not a host name", node.name));
        }
        if by_address(node.address.ip().to_canonical()).is_some() {
            return Err(format!("{} is not an address of another host", node.address));
        }
        let inside = |subnet: &IpNet| *subnet == subnet.trunc() && ranges.iter().any(|range| range.contains(subnet));
        if let Some(subnet) = node.subnets.iter().find(|subnet| !inside(subnet)) {
            return Err(format!("{subnet} is not a part of the cluster's subnet"));
        }
        for container in &mut node.containers {
            container.names.retain(|name| is_name(name));
            container.ports.retain(|ip, _| node.subnets.iter().any(|subnet| subnet.contains(ip)));
        }
        Ok(node)
    }

    pub(crate) fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    /// Cuts the longest lists of ports and of names first, so that no container can crowd out another.
    pub(crate) fn truncate_to_limits(mut self) -> Self {
        let mut lists: Vec<_> = self.containers.iter_mut().flat_map(|found| found.ports.values_mut()).collect();
        lists.sort_by_key(|ports| ports.len());
        let mut budget = MAX_ENDPOINTS;
        for (lists_left, ports) in (1..=lists.len()).rev().zip(lists) {
            if let Some(&first_cut) = ports.iter().nth(budget / lists_left) {
                ports.split_off(&first_cut);
            }
            budget -= ports.len();
        }
        let mut excess = self.to_json().len().saturating_sub(MAX_BYTES);
        let size = |container: &&mut Container| container.names.iter().map(String::len).sum::<usize>();
        while excess > 0
            && let Some(name) = self.containers.iter_mut().max_by_key(size).and_then(|longest| longest.names.pop())
        {
            excess = excess.saturating_sub(name.len() + 2);
        }
        self
    }

    /// Whether the same names lead to the same containers and addresses.
    pub(crate) fn has_same_names(&self, other: &Self) -> bool {
        let same = |(one, other): (&Container, &Container)| {
            (one.id, &one.names) == (other.id, &other.names) && one.ports.keys().eq(other.ports.keys())
        };
        self.containers.len() == other.containers.len() && self.containers.iter().zip(&other.containers).all(same)
    }

    pub fn endpoints(&self) -> usize {
        self.containers.iter().flat_map(|container| container.ports.values()).map(BTreeSet::len).sum()
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse(json: &Value) -> Result<Node, String> {
        Node::parse(json.to_string().as_bytes(), &["10.90.0.0/16", "fd90::/48"].map(|range| range.parse().unwrap()))
    }

    fn stored(n: u8) -> Value {
        let ports = json!({format!("10.90.{n}.2"): [6379], format!("fd90:0:0:{n}::2"): []});
        json!({
            "format": 1, "name": "host", "address": format!("192.0.2.{n}:7490"), "boot": 1, "key": "0000000000000001",
            "subnets": [format!("10.90.{n}.0/24"), format!("fd90:0:0:{n}::/64")], "future": true,
            "containers": [{"id": "00000000000000db", "names": ["db", "cache"], "ports": ports}],
        })
    }

    pub(crate) fn node(n: u8) -> Node {
        parse(&stored(n)).unwrap()
    }

    #[test]
    fn a_node_with_an_invalid_field_is_refused() {
        for (field, value, why) in [
            ("format", json!(2), "format 2"),
            ("name", json!("a\nb"), "not a host name"),
            ("address", json!("[::ffff:127.0.0.1]:22"), "not an address of another host"),
            ("address", json!("169.254.1.2:80"), "not an address of another host"),
            ("subnets", json!(["10.0.0.0/8"]), "not a part"),
        ] {
            let mut json = stored(1);
            json[field] = value;
            assert!(parse(&json).unwrap_err().contains(why), "{field}");
        }
    }

    #[test]
    fn foreign_addresses_and_names_that_would_break_a_file_are_dropped() {
        let mut json = stored(1);
        json["containers"][0]["names"] = json!(["db", "a b", "", "x\n10.0.0.1", "a,b", "cache"]);
        json["containers"][0]["ports"]["10.90.2.2"] = json!([80]);
        assert_eq!(parse(&json), Ok(node(1)));
    }

    #[test]
    fn an_oversized_container_loses_only_its_own_entries() {
        let mut node = node(1);
        let small = node.containers[0].clone();
        let ports = BTreeMap::from([([10, 90, 1, 3].into(), (1..=u16::MAX).collect())]);
        node.containers.push(Container { ports, ..small.clone() });
        node.containers.extend(vec![Container { names: vec!["n".repeat(250); 32], ..small.clone() }; 60]);
        let node = node.truncate_to_limits();
        assert_eq!((node.endpoints(), &node.containers[0]), (MAX_ENDPOINTS, &small));
        assert!(node.to_json().len() <= MAX_BYTES);
    }
}
