//! Podman's network definitions: their JSON format, and the directory that holds them.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use bypassd_ipc::files::json_files;
use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::conf::Conf;
use super::database::Database;
use super::process;

/// Fields that we do not know, kept to be passed on.
pub(crate) type Rest = Map<String, Value>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Definition {
    pub name: String,
    pub(crate) id: String,
    pub(crate) driver: String,
    #[serde(deserialize_with = "nullable")]
    pub(crate) network_interface: String,
    #[serde(deserialize_with = "nullable")]
    pub subnets: Vec<Subnet>,
    pub(crate) ipv6_enabled: bool,
    pub(crate) internal: bool,
    #[serde(deserialize_with = "nullable")]
    pub(crate) options: BTreeMap<String, String>,
    #[serde(deserialize_with = "nullable")]
    pub(crate) ipam_options: BTreeMap<String, String>,
    #[serde(flatten)]
    pub(crate) rest: Rest,
}

impl Definition {
    /// The subnets, without host bits.
    pub(crate) fn prefixes(&self) -> Vec<IpNet> {
        self.subnets.iter().map(|entry| entry.subnet.trunc()).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subnet {
    pub subnet: IpNet,
    #[serde(flatten)]
    pub(crate) rest: Rest,
}

/// Podman leaves out what is empty, and netavark writes `null` for it.
pub(crate) fn nullable<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(input: D) -> Result<T, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

/// The stored networks of the Podman that runs us, of every driver. Its default network has no file.
pub(crate) fn stored(conf: &Conf) -> Vec<Definition> {
    let files = directory(conf).into_iter().flat_map(json_files);
    files.flat_map(fs::read).flat_map(|json| serde_json::from_slice(&json)).collect()
}

pub(crate) fn directory(conf: &Conf) -> Option<PathBuf> {
    let configured = || process::option("--network-config-dir").pop().map(PathBuf::from).or(conf.network_config_dir());
    if super::host_uid().is_none() {
        return Some(configured().unwrap_or_else(|| "/etc/containers/networks".into()));
    }
    // Rootless Podman keeps its lock among the files, and holds it open while it creates a network.
    let locked = process::open_file("netavark.lock").and_then(|lock| Some(lock.parent()?.to_owned()));
    let storage = || Database::find().and_then(|database| database.storage_root()).or_else(super::storage_root);
    locked.or_else(configured).or_else(|| Some(storage()?.join("networks")))
}
