//! What a node says of itself. It is stored in Consul, and is the node's lease too.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Id;

/// Of all that is stored in Consul. New fields get a default, so that it stays the same.
pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub format: u32,
    /// The host's name, which need not be unique.
    pub name: String,
    /// Its node port.
    pub address: SocketAddr,
    pub subnets: Vec<IpNet>,
    /// What tickets for it must say.
    pub boot: u64,
    /// The secret that tickets for it should be sealed with.
    pub key: Id,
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
    pub ports: BTreeMap<IpAddr, BTreeSet<u16>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    #[default]
    Up,
    /// Another node gets no answer from it. It is still used, and has a few seconds to object.
    Suspect,
    Down,
}

impl Health {
    pub fn name(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Suspect => "suspect",
            Self::Down => "down",
        }
    }
}

/// Whether a resolver's file and a terminal can both take it.
pub fn is_name(text: &str) -> bool {
    (1..=253).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

impl Container {
    pub fn name(&self) -> &str {
        self.names.first().map_or("", String::as_str)
    }

    pub fn endpoints(&self) -> impl Iterator<Item = SocketAddr> {
        self.ports.iter().flat_map(|(&ip, ports)| ports.iter().map(move |&port| SocketAddr::new(ip, port)))
    }
}

impl Node {
    /// Keeps only what the node may say: leases inside the cluster's ranges, and addresses inside its leases.
    pub fn parse(json: &[u8], ranges: &[IpNet]) -> Result<Self, String> {
        let mut node: Self = serde_json::from_slice(json).map_err(|error| error.to_string())?;
        if node.format != FORMAT {
            return Err(format!("it has format {}, and this bypassd reads format {FORMAT}", node.format));
        }
        if !is_name(&node.name) {
            return Err(format!("{:?} is not a host name", node.name));
        }
        if node.address.ip().to_canonical().is_loopback() || node.address.ip().to_canonical().is_unspecified() {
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

    pub fn endpoints(&self) -> usize {
        self.containers.iter().flat_map(|container| container.ports.values()).map(BTreeSet::len).sum()
    }
}
