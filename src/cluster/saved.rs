//! The files in which a node saves its membership of a cluster and the other nodes' records, so that it works without
//! Consul after a restart or a reboot.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bypassd_ipc::consul::{Access, Secret};
use bypassd_ipc::files::{replace_file, user_directory};
use bypassd_ipc::protocol::Join;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::shared::peers::node::{Health, Node};
use crate::shared::peers::ticket::NO_ADDRESS;
use crate::shared::peers::{Id, Peer};

/// The version of both kinds of file. Give a new field a default, so that the version need not change.
const VERSION: u32 = 1;
/// That of a membership with `encrypt`, which a daemon that would ignore this must not take up.
const ENCRYPTED_VERSION: u32 = 2;

/// This node's identity, lease and secrets in the cluster of one network.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub(crate) version: u32,
    pub(crate) id: Id,
    pub(crate) name: String,
    pub(crate) network_id: String,
    pub(crate) network: String,
    /// The file in which Podman stores the network.
    pub(crate) definition: PathBuf,
    /// Whether that file has been seen. Until then, `podman network create` may still fail.
    pub(crate) confirmed: bool,
    /// The network has gone, and only the lease is left to give back.
    pub(crate) leaving: bool,
    pub access: Access,
    pub(crate) ranges: Vec<IpNet>,
    /// The `advertise` option. Its port is 0 if the user gave none.
    pub(crate) advertise: Option<SocketAddr>,
    pub(crate) address: SocketAddr,
    pub subnets: Vec<IpNet>,
    /// Grows at each start of the daemon, and is part of each ticket's serial number.
    pub run: u64,
    /// The cluster's secret, then earlier ones that some node still uses.
    pub secrets: Vec<Secret>,
    /// The generation of Consul's `cluster` key when this node last held its lease. `None` before the first lease.
    pub(crate) generation: Option<Id>,
    /// What this node's own keys come from. A file of the first release gets one when it is read.
    #[serde(default = "random_secret")]
    pub seed: Secret,
    /// Consul has had the public ones. Until then, other nodes go by the cluster's secret.
    #[serde(default)]
    pub keys_known: bool,
    #[serde(default)]
    pub encrypt: bool,
}

pub(crate) fn random_secret() -> Secret {
    Secret([(); 4].map(|()| Id::random().to_string()).concat())
}

/// Another node, with the cluster's generation and the Consul index at which its key was read.
#[derive(Clone, Debug)]
pub struct KnownPeer {
    pub peer: Arc<Peer>,
    pub(crate) generation: Id,
    pub index: u64,
}

#[derive(Serialize, Deserialize)]
struct PeerFile<N> {
    version: u32,
    id: Id,
    health: Health,
    generation: Id,
    index: u64,
    node: N,
}

fn root() -> io::Result<PathBuf> {
    let state = user_directory("XDG_STATE_HOME", ".local/state").ok_or_else(|| io::Error::other("HOME is not set"))?;
    Ok(state.join("bypassd/clusters"))
}

fn directory(id: Id) -> io::Result<PathBuf> {
    Ok(root()?.join(id.to_string()))
}

fn entries(directory: io::Result<PathBuf>) -> impl Iterator<Item = PathBuf> {
    directory.and_then(fs::read_dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn host_name() -> String {
    let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let label: String = name.chars().take_while(|&c| c.is_ascii_alphanumeric() || "-_".contains(c)).collect();
    if label.is_empty() { "host".into() } else { label }
}

impl Membership {
    pub(crate) fn new(join: Join) -> Self {
        let Join { network_id, network, directory, access, ranges, subnets, advertise, encrypt } = join;
        Self {
            version: if encrypt { ENCRYPTED_VERSION } else { VERSION },
            id: Id::random(),
            name: host_name(),
            definition: directory.join(format!("{network}.json")),
            network_id,
            network,
            confirmed: false,
            leaving: false,
            access,
            ranges,
            advertise,
            address: advertise.unwrap_or(NO_ADDRESS),
            subnets,
            run: 0,
            secrets: vec![random_secret()],
            generation: None,
            seed: random_secret(),
            keys_known: true,
            encrypt,
        }
    }

    pub fn parse(json: &[u8]) -> Result<Self, String> {
        // The parser's message can quote the file, and so the token.
        let damaged = |error: serde_json::Error| format!("it is damaged at line {}", error.line());
        let value: serde_json::Value = serde_json::from_slice(json).map_err(damaged)?;
        if let Some(version) =
            value["version"].as_u64().filter(|&version| !(1..=ENCRYPTED_VERSION.into()).contains(&version))
        {
            return Err(format!("it has format {version}, and this bypassd reads up to {ENCRYPTED_VERSION}"));
        }
        let membership: Self = serde_json::from_slice(json).map_err(damaged)?;
        if membership.secrets.is_empty() { Err("it has no secret".into()) } else { Ok(membership) }
    }

    /// A file that cannot be read is named in the log, and left alone.
    pub(crate) fn load_all() -> Vec<Self> {
        let read = |path: PathBuf| {
            let found = fs::read(&path).map_err(|error| error.to_string()).and_then(|json| Self::parse(&json));
            let hint = "upgrade bypassd, or remove that directory and create the network again";
            found.inspect_err(|why| warn!("a network reaches no other host: {}: {why}; {hint}", path.display())).ok()
        };
        entries(root()).map(|directory| directory.join("membership.json")).filter_map(read).collect()
    }

    pub(crate) fn save(&self) -> io::Result<()> {
        let path = directory(self.id)?.join("membership.json");
        let write = |path: &Path| {
            DirBuilder::new().recursive(true).mode(0o700).create(path.with_file_name("peers"))?;
            // Create the temporary file of `replace_file` first, so that only the user can read it.
            OpenOptions::new().create(true).append(true).mode(0o600).open(path.with_extension("new"))?;
            replace_file(path, &serde_json::to_vec_pretty(self)?)
        };
        write(&path).map_err(|error| io::Error::other(format!("cannot write {}: {error}", path.display())))
    }

    pub(crate) fn delete(&self) {
        let _ = directory(self.id).and_then(fs::remove_dir_all);
    }

    /// Skips a file that a power cut has truncated: Consul has the same record.
    pub(crate) fn load_peers(&self) -> BTreeMap<Id, KnownPeer> {
        let files = entries(directory(self.id).map(|directory| directory.join("peers")));
        let files = files.filter(|path| path.extension().is_some_and(|end| end == "json")).flat_map(fs::read);
        files.filter_map(|json| KnownPeer::parse(&json)).map(|known| (known.peer.id, known)).collect()
    }

    /// Saves one other node, or deletes its file.
    pub(crate) fn save_peer(&self, id: Id, known: Option<&KnownPeer>) -> io::Result<()> {
        let path = directory(self.id)?.join(format!("peers/{id}.json"));
        let Some(KnownPeer { peer, generation, index }) = known else { return fs::remove_file(path) };
        let (health, generation, index) = (peer.health, *generation, *index);
        let file = PeerFile { version: VERSION, id, health, generation, index, node: &peer.node };
        let temporary = path.with_extension("new");
        fs::write(&temporary, serde_json::to_vec(&file)?).and_then(|()| fs::rename(temporary, path))
    }
}

impl KnownPeer {
    pub fn parse(json: &[u8]) -> Option<Self> {
        let PeerFile { version, id, health, generation, index, node } =
            serde_json::from_slice::<PeerFile<Node>>(json).ok()?;
        (version == VERSION).then(|| Self { peer: Arc::new(Peer::new(id, node, health)), generation, index })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_is_refused_without_being_quoted() {
        let sample = include_str!("../../tests/samples/membership-1.json");
        let why = |from, to| Membership::parse(sample.replacen(from, to, 1).as_bytes()).unwrap_err();
        assert_eq!(why("8501", r#""sample-token""#), "it is damaged at line 11");
        assert_eq!(why(r#""sample-secret""#, ""), "it has no secret");
    }
}
