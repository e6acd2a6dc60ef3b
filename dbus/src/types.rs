//! The values that the daemon returns over D-Bus and varlink. `io.bypassd.Bypass.varlink` describes each field.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use zbus::zvariant::{OwnedValue, Type, Value};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub kernel_lack: Option<String>,
    pub seal_lack: Option<String>,
    pub settings_problem: Option<String>,
    pub networks: Vec<Network>,
    pub containers: Vec<Container>,
    pub nodes: Vec<Node>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    pub id: String,
    pub name: String,
    pub mode: String,
    pub configured_mode: String,
    pub internal: bool,
    pub subnets: Vec<String>,
    pub options: BTreeMap<String, String>,
    pub containers: Vec<String>,
    pub local: String,
    pub notice: Option<String>,
    pub cluster: Option<Cluster>,
    #[serde(default)]
    pub policy_problem: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cluster {
    pub joined: bool,
    pub consul_reachable: bool,
    pub problem: Option<String>,
    pub endpoints: u32,
    pub revision: u64,
    #[serde(default)]
    pub tunnel_problem: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub id: String,
    pub name: String,
    pub network: String,
    pub network_id: String,
    pub address: String,
    pub subnets: Vec<String>,
    pub this_host: bool,
    pub alive: bool,
    #[serde(default)]
    pub unreachable: bool,
    pub endpoints: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nodes {
    pub nodes: Vec<Node>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
#[zvariant(crate = "zbus::zvariant")]
pub struct Endpoint {
    pub network: String,
    pub node: String,
    pub container: String,
    pub aliases: Vec<String>,
    pub address: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoints {
    pub endpoints: Vec<Endpoint>,
    pub total: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub owner: String,
    pub networks: Vec<String>,
    pub addresses: Vec<String>,
    pub ports: Vec<Port>,
    pub mode: String,
    pub mode_limit: String,
    pub supervised: bool,
    pub reason: Option<String>,
    pub reason_text: Option<String>,
    pub notice: Option<String>,
    pub guard: Option<String>,
    pub guard_reason: Option<String>,
    pub guard_text: Option<String>,
    pub counts: Counts,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type, Value, OwnedValue)]
#[zvariant(crate = "zbus::zvariant")]
pub struct Port {
    pub protocol: String,
    pub host_address: String,
    pub host_port: u16,
    pub container_port: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ports {
    pub ports: Vec<Port>,
}

/// Counts by the name of a reason. A reason whose count is zero is left out.
pub type ByReason = BTreeMap<String, u64>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub switched_out: u64,
    pub switched_in: u64,
    pub ways: BTreeMap<String, u64>,
    pub left: ByReason,
    pub relayed: ByReason,
    pub refused: ByReason,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
#[zvariant(crate = "zbus::zvariant")]
pub struct Connection {
    pub id: u64,
    pub container_id: String,
    pub container_name: String,
    pub direction: String,
    pub local: String,
    pub peer: String,
    pub state: String,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub rtt_usec: u32,
    pub pid: u32,
    pub way: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Connections {
    pub connections: Vec<Connection>,
}

/// A connection as varlink has it. The structure on D-Bus cannot gain fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedConnection {
    #[serde(flatten)]
    pub connection: Connection,
    pub shown_as: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedConnections {
    pub connections: Vec<ListedConnection>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
#[zvariant(crate = "zbus::zvariant")]
pub struct Totals {
    pub id: String,
    pub name: String,
    pub open_connections: u32,
    pub switched_sent: u64,
    pub switched_received: u64,
    pub bridge_sent: u64,
    pub bridge_received: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub monotonic_usec: u64,
    pub containers: Vec<Totals>,
    #[serde(default)]
    pub uncounted: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Explanation {
    pub switched: bool,
    pub reason: Option<String>,
    pub text: String,
    pub network: Option<String>,
    pub source: Option<String>,
    pub host_interface: Option<String>,
    pub way: Option<String>,
    pub node: Option<String>,
    #[serde(default)]
    pub address: Option<String>,
    #[serde(default)]
    pub rule: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
#[zvariant(crate = "zbus::zvariant")]
pub struct ListedRule {
    pub list: String,
    pub rule: String,
    pub until: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedPolicy {
    pub mode: String,
    pub lists: BTreeMap<String, u32>,
    pub rules: Vec<ListedRule>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notices {
    pub notices: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Added,
    Changed,
    Removed,
    #[default]
    Ready,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub kind: EventKind,
    pub network: Option<Network>,
    pub container: Option<Container>,
    pub node: Option<Node>,
    pub changed: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Authority {
    /// As PEM.
    pub certificate: String,
}

/// A name that containers of several nodes have.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedName {
    pub network: String,
    pub name: String,
    pub nodes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedEndpoints {
    #[serde(flatten)]
    pub found: Endpoints,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared_names: Vec<SharedName>,
}
