//! Netavark's input to `setup` and `teardown`, and its translation for the bridge driver and for the daemon.

use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result};
use bypassd_core::record::{Attachment, Network};
use bypassd_ipc::protocol::Attach;
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::{Value, json};

use super::options;
use crate::podman::database::PortMapping;
use crate::podman::networks::{Definition, Rest};

#[derive(Debug, Deserialize)]
pub struct Job {
    pub container_id: String,
    pub(crate) container_name: String,
    pub network: Definition,
    network_options: Rest,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Deserialize)]
struct Address {
    ipnet: IpNet,
    gateway: Option<IpAddr>,
}

impl Job {
    pub fn parse(input: &[u8]) -> Result<Self> {
        serde_json::from_slice(input).context("the input is not a request of netavark's")
    }

    /// The input for netavark's bridge driver. `dns_servers` are the container's, which a plugin is not told.
    pub fn for_bridge(&self, dns_servers: &[IpAddr]) -> Value {
        let name = &self.network.name;
        let mut input = json!({
            "container_id": self.container_id,
            "container_name": self.container_name,
            "container_hostname": self.container_name,
            "dns_servers": (!dns_servers.is_empty()).then_some(dns_servers),
            "networks": {name: self.network_options},
            "network_info": {name: options::as_bridge(&self.network)},
        });
        self.rest.iter().for_each(|(key, value)| input[key] = value.clone());
        input
    }

    /// The name of the container's interface on this network.
    pub(crate) fn interface(&self) -> &str {
        self.network_options.get("interface_name").and_then(Value::as_str).unwrap_or_default()
    }

    /// The request that tells the daemon of the container. `status` is the bridge driver's report on this network.
    pub fn for_daemon(&self, network: Network, netns: &Path, status: &Value) -> Attach {
        let interface = self.interface();
        let addresses = Vec::<Address>::deserialize(&status["interfaces"][interface]["subnets"]).unwrap_or_default();
        let ports = self.rest.get("port_mappings").and_then(|ports| Vec::<PortMapping>::deserialize(ports).ok());
        let aliases = self.network_options.get("aliases").and_then(|names| Vec::deserialize(names).ok());
        Attach {
            owner: self.container_id.clone(),
            name: self.container_name.clone(),
            netns_path: netns.to_owned(),
            publishes_tcp: ports.iter().flatten().any(PortMapping::is_tcp),
            attachment: Attachment {
                network,
                interface: interface.to_owned(),
                addresses: addresses.iter().map(|address| address.ipnet).collect(),
                gateways: addresses.iter().filter_map(|address| address.gateway).collect(),
                aliases: aliases.unwrap_or_default(),
                ..Attachment::default()
            },
            rules: Default::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(ports: Value) -> Job {
        let input = json!({
            "container_id": "c1", "container_name": "web", "port_mappings": ports, "future": 1,
            "network": {"name": "fast", "driver": "bypass", "options": {"mode": "egress"}, "subnets": null, "future": 2},
            "network_options": {"interface_name": "eth1", "future": 3},
        });
        Job::parse(input.to_string().as_bytes()).unwrap()
    }

    #[test]
    fn the_bridge_gets_the_dns_servers_and_every_field_that_we_do_not_know() {
        let input = job(json!([{"protocol": "udp"}])).for_bridge(&[[192, 0, 2, 1].into()]);
        let network = &input["network_info"]["fast"];
        assert_eq!((&network["driver"], &network["options"]), (&json!("bridge"), &json!({})));
        assert_eq!([&input["future"], &network["future"], &input["networks"]["fast"]["future"]], [1, 2, 3]);
        assert_eq!(input["port_mappings"], json!([{"protocol": "udp"}]));
        assert_eq!(input["dns_servers"], json!(["192.0.2.1"]));
        assert!(job(Value::Null).for_bridge(&[])["dns_servers"].is_null());
    }

    #[test]
    fn the_daemon_gets_the_addresses_and_whether_tcp_is_published() {
        let subnets =
            json!([{"ipnet": "10.89.0.2/24", "gateway": "10.89.0.1"}, {"ipnet": "fd00::2/64", "gateway": null}]);
        let status = json!({"interfaces": {"eth1": {"subnets": subnets}}});
        let attach = |ports| job(ports).for_daemon(Network::default(), Path::new("/ns"), &status);
        let Attach { attachment, publishes_tcp, .. } = attach(json!([{"protocol": "udp,tcp"}]));
        assert!(publishes_tcp);
        assert_eq!(attachment.addresses, ["10.89.0.2/24", "fd00::2/64"].map(|net| net.parse::<IpNet>().unwrap()));
        assert_eq!(attachment.gateways, [IpAddr::from([10, 89, 0, 1])]);
        assert!(!attach(json!([{"protocol": "udp"}])).publishes_tcp && !attach(Value::Null).publishes_tcp);
    }
}
