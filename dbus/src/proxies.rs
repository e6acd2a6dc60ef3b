//! The zbus proxies for calling the daemon over D-Bus. `io.bypassd.Bypass1.xml` describes each member.

use std::collections::HashMap;

use zbus::proxy;
use zbus::zvariant::OwnedObjectPath;

use crate::{Connection, Endpoint, Error, ListedRule, Port, Totals};

/// The result of `Explain`: switched, reason, text, network, source, host interface, way and node.
pub type Explained = (bool, String, String, String, String, String, String, String);

#[proxy(
    interface = "io.bypassd.Bypass1.Manager",
    default_service = "io.bypassd.Bypass1",
    default_path = "/io/bypassd/Bypass1"
)]
pub trait Manager {
    fn get_network(&self, name: &str) -> Result<OwnedObjectPath, Error>;
    fn get_container(&self, name: &str) -> Result<OwnedObjectPath, Error>;
    fn list_connections(&self) -> Result<Vec<Connection>, Error>;
    fn list_shown_addresses(&self) -> Result<HashMap<u64, String>, Error>;
    fn list_endpoints(&self, filter: &str, limit: u32) -> Result<(Vec<Endpoint>, u32), Error>;
    fn get_traffic(&self) -> Result<(u64, Vec<Totals>), Error>;
    fn list_uncounted(&self) -> Result<HashMap<String, u64>, Error>;
    fn read_log(&self, container: &str, since: &str, limit: u32) -> Result<Vec<HashMap<String, String>>, Error>;
    #[zbus(property(emits_changed_signal = "const"))]
    fn kernel_lack(&self) -> zbus::Result<String>;
    #[zbus(property(emits_changed_signal = "const"))]
    fn reasons(&self) -> zbus::Result<HashMap<String, String>>;
    #[zbus(property(emits_changed_signal = "const"))]
    fn usual_reasons(&self) -> zbus::Result<Vec<String>>;
    #[zbus(property(emits_changed_signal = "const"))]
    fn cures(&self) -> zbus::Result<HashMap<String, String>>;
    #[zbus(property(emits_changed_signal = "const"))]
    fn settings_problem(&self) -> zbus::Result<String>;
    #[zbus(property(emits_changed_signal = "const"))]
    fn seal_lack(&self) -> zbus::Result<String>;
    #[zbus(property(emits_changed_signal = "const"))]
    fn version(&self) -> zbus::Result<String>;
}

#[proxy(interface = "io.bypassd.Bypass1.Network", default_service = "io.bypassd.Bypass1")]
pub trait Network {
    fn set_mode(&self, mode: &str) -> Result<Vec<String>, Error>;
    fn get_policy(&self, limit: u32) -> Result<(String, HashMap<String, u32>, Vec<ListedRule>), Error>;
    fn add_rules(&self, list: &str, rules: &[&str], seconds: u64) -> Result<Vec<String>, Error>;
    fn remove_rules(&self, list: &str, rules: &[&str]) -> Result<Vec<String>, Error>;
    fn set_policy_mode(&self, mode: &str) -> Result<Vec<String>, Error>;
    #[zbus(property)]
    fn policy_problem(&self) -> zbus::Result<String>;
    fn get_authority(&self) -> Result<String, Error>;
    fn replace_key(&self) -> Result<(), Error>;
    fn check_secret(&self) -> Result<bool, Error>;
    fn remove_node(&self, node: &str) -> Result<(), Error>;
    #[zbus(property)]
    fn configured_mode(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn containers(&self) -> zbus::Result<Vec<String>>;
    #[zbus(property)]
    fn id(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn internal(&self) -> zbus::Result<bool>;
    #[zbus(property)]
    fn mode(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn name(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn options(&self) -> zbus::Result<HashMap<String, String>>;
    #[zbus(property)]
    fn subnets(&self) -> zbus::Result<Vec<String>>;
    #[zbus(property)]
    fn local(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn notice(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn joined(&self) -> zbus::Result<bool>;
    #[zbus(property)]
    fn consul_reachable(&self) -> zbus::Result<bool>;
    #[zbus(property)]
    fn cluster_problem(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn endpoints(&self) -> zbus::Result<u32>;
    #[zbus(property)]
    fn revision(&self) -> zbus::Result<u64>;
}

#[proxy(interface = "io.bypassd.Bypass1.Node", default_service = "io.bypassd.Bypass1")]
pub trait Node {
    #[zbus(property)]
    fn address(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn alive(&self) -> zbus::Result<bool>;
    #[zbus(property)]
    fn endpoints(&self) -> zbus::Result<u32>;
    #[zbus(property)]
    fn id(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn name(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn network(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn network_id(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn subnets(&self) -> zbus::Result<Vec<String>>;
    #[zbus(property)]
    fn this_host(&self) -> zbus::Result<bool>;
    #[zbus(property)]
    fn unreachable(&self) -> zbus::Result<bool>;
}

#[proxy(interface = "io.bypassd.Bypass1.Container", default_service = "io.bypassd.Bypass1")]
pub trait Container {
    fn set_mode(&self, mode: &str) -> Result<Vec<String>, Error>;
    fn publish(&self, mappings: &[&str]) -> Result<Vec<Port>, Error>;
    fn unpublish(&self, host_ports: &[&str]) -> Result<Vec<Port>, Error>;
    fn explain(&self, destination: &str) -> Result<Explained, Error>;
    fn explain_client(&self, client: &str, port: &str) -> Result<Explained, Error>;
    fn list_connections(&self) -> Result<Vec<Connection>, Error>;
    #[zbus(property)]
    fn addresses(&self) -> zbus::Result<Vec<String>>;
    #[zbus(property)]
    fn id(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn left(&self) -> zbus::Result<HashMap<String, u64>>;
    #[zbus(property)]
    fn mode(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn mode_limit(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn name(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn networks(&self) -> zbus::Result<Vec<String>>;
    #[zbus(property)]
    fn notice(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn guard(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn guard_reason(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn guard_text(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn owner(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn ports(&self) -> zbus::Result<Vec<Port>>;
    #[zbus(property)]
    fn reason(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn reason_text(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn refused(&self) -> zbus::Result<HashMap<String, u64>>;
    #[zbus(property)]
    fn relayed(&self) -> zbus::Result<HashMap<String, u64>>;
    #[zbus(property)]
    fn supervised(&self) -> zbus::Result<bool>;
    #[zbus(property)]
    fn switched_in(&self) -> zbus::Result<u64>;
    #[zbus(property)]
    fn switched_out(&self) -> zbus::Result<u64>;
    #[zbus(property)]
    fn ways(&self) -> zbus::Result<HashMap<String, u64>>;
}
