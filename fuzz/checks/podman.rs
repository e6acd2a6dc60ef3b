//! Fuzz checks of what the plugin, the hook and the port helper read from Podman and netavark.

use std::path::Path;

use bypassd_core::record::{Traps, is_id};
use bypassd_ipc::containers_conf::{File, Files};
use bypassd_plugin::driver::{self, Host, Job};
use bypassd_plugin::hook::Spec;
use bypassd_plugin::podman::conf::Conf;
use bypassd_plugin::podman::database::Container;
use bypassd_plugin::port_helper::config::Config;
use serde_json::Value;

pub fn network(input: &[u8]) -> bool {
    let Ok(created) = driver::create(input, &Host::default()) else { return false };
    driver::options::network(&created).expect("a network that was created can be set up");
    true
}

pub fn job(input: &[u8]) -> bool {
    let Ok(job) = Job::parse(input) else { return false };
    assert!(job.for_bridge(&[]).is_object());
    // The same document also stands in for the bridge driver's report.
    let status: Value = serde_json::from_slice(input).unwrap_or_default();
    let network = driver::options::network(&job.network).unwrap_or_default();
    assert_eq!(job.for_daemon(network, Path::new("/netns"), &status).owner, job.container_id);
    true
}

pub fn spec(input: &[u8]) -> bool {
    let Some(spec) = Spec::parse(input) else { return false };
    let _ = (spec.network_namespace(), spec.mode(), spec.handler(), spec.net_admin());
    if spec.obstacle().is_some() {
        return false;
    }
    let traps = Traps { accept: true, ..Traps::default() };
    let output = spec.supervised(traps, Path::new("/socket"), "owner").expect("there was no obstacle");
    let output: Value = serde_json::from_slice(&output).unwrap();
    assert_eq!(output["linux"]["seccomp"]["listenerMetadata"], "owner");
    true
}

pub fn port_helper(input: &[u8]) -> bool {
    let Ok(config) = Config::parse(input) else { return false };
    assert!(is_id(&config.container_id));
    assert!(config.exit_fd.min(config.ready_fd) > 2, "the standard streams are not the helper's to close");
    for mapping in config.ports.iter().map(|port| port.mapping) {
        assert_ne!(mapping.host.port().min(mapping.container_port), 0);
    }
    true
}

pub fn containers_conf(input: &[u8]) -> bool {
    let Some(file) = File::parse("", &String::from_utf8_lossy(input)) else { return false };
    let [once, twice] = [1, 2].map(|times| Conf::new(Files(vec![file.clone(); times])));
    let single = |conf: &Conf| (conf.default_subnet(), conf.default_subnet_pools(), conf.network_config_dir());
    assert_eq!(single(&twice), single(&once), "only lists grow when a file is read twice");
    assert!([1, 2].map(|times| once.dns_servers().repeat(times)).contains(&twice.dns_servers()));
    single(&once) != single(&Conf::default())
}

/// A container's row in Podman's database.
pub fn database(input: &[u8]) -> bool {
    let Some(container) = Container::parse(input) else { return false };
    if let Ok(Value::Object(row)) = serde_json::from_slice(input) {
        assert!(container.networks().is_empty() || row["networkMode"] == "bridge", "it would be trapped for nothing");
    }
    container.new_port_mappings.iter().any(|mapping| mapping.is_tcp())
}
