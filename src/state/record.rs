//! What is known of one network namespace. The daemon writes it; the hook and the port helper read it.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use ipnet::IpNet;
use ring::rand::{SystemRandom, generate};
use serde::{Deserialize, Serialize};

use super::Paths;
use crate::policy::{Local, Mode, Options, Pin, Unsealed, Unsupervised};

/// The format of the file. New fields get a default, so that it stays the same.
const VERSION: u32 = 1;

/// Whether this can be a container's or a network's ID, and so a part of a file name.
pub fn is_id(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    pub id: String,
    pub name: String,
    pub options: Options,
    /// The bridge leads nowhere: `--internal`, a VLAN, or a bridge that netavark does not manage.
    pub internal: bool,
    /// The bridge's name in Podman's rootless namespace.
    pub bridge: String,
}

impl Network {
    /// Whether nothing on it can be switched, whatever its mode.
    pub fn is_closed(&self) -> bool {
        self.internal && self.options.local == Local::Bridge
    }
}

/// One interface of a container, on one bypass network.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub network: Network,
    /// Its name inside the container.
    pub interface: String,
    pub addresses: Vec<IpNet>,
    pub gateways: Vec<IpAddr>,
    /// The container's other names on this network.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// The directory of aardvark-dns.
    #[serde(default)]
    pub resolver: PathBuf,
}

impl Attachment {
    pub fn is_on_link(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|own| own.contains(&address))
    }
}

/// How a container's filter goes beyond that of every supervised container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traps {
    /// `accept`, `accept4` and `getpeername`, for clients that the daemon hands over.
    pub accept: bool,
    /// Once the daemon has a call, no signal but a fatal one takes it back. A parked `accept` could not bear that.
    #[serde(default)]
    pub killable: bool,
    /// `splice`, `shutdown` and reads with `MSG_WAITALL`, without which no connection is joined by sockmap.
    #[serde(default)]
    pub stream: bool,
    /// The socket options that could undo a seal. The daemon then also makes the container's `bind` calls.
    #[serde(default)]
    pub seal: bool,
}

/// A container that the hook has seen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub unsupervised: Option<Unsupervised>,
    pub traps: Traps,
    /// Why it lacks [`Traps::seal`].
    #[serde(default)]
    pub unsealed: Option<Unsealed>,
    /// That of its processes, and so of its sockets.
    #[serde(default)]
    pub selinux_label: Option<String>,
    /// Whether it may change its own network.
    pub net_admin: bool,
    /// Its own mode, which caps that of its networks.
    pub mode: Option<Mode>,
    /// Its row of counters in the [`super::Journal`]. The owner's is 0.
    #[serde(default)]
    pub row: usize,
}

impl Container {
    pub fn has_lost_listener(&self) -> bool {
        self.unsupervised == Some(Unsupervised::LostListener)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub version: u32,
    /// The ID of the container for which Podman made the namespace. In a pod, that is the infra container.
    pub owner: String,
    pub name: String,
    /// Empty until the plugin has run.
    pub netns_path: PathBuf,
    pub netns_inode: u64,
    pub publishes_tcp: bool,
    pub attachments: Vec<Attachment>,
    /// Every address that it has had. Switched sockets refer to these by position, so the list only grows.
    pub addresses: Vec<IpAddr>,
    /// Signs the labels of switched sockets. Namespaces from before labels were signed have none.
    pub label_key: Option<[u64; 2]>,
    pub containers: Vec<Container>,
}

impl Record {
    pub fn new(owner: &str) -> Self {
        let random = generate(&SystemRandom::new()).expect("every supported kernel has getrandom");
        let key = u128::from_ne_bytes(random.expose());
        let label_key = Some([key as u64, (key >> 64) as u64]);
        Self { version: VERSION, owner: owner.to_owned(), label_key, ..Self::default() }
    }

    pub fn load(paths: &Paths, owner: &str) -> io::Result<Self> {
        if !is_id(owner) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        Self::read(&paths.record(owner))
    }

    /// Every record that can be read.
    pub fn all(paths: &Paths) -> impl Iterator<Item = Self> {
        let files = fs::read_dir(paths.records()).into_iter().flatten().flatten().map(|entry| entry.path());
        files.filter(|path| path.extension().is_some_and(|end| end == "json")).flat_map(|path| Self::read(&path))
    }

    fn read(path: &Path) -> io::Result<Self> {
        let record: Self = serde_json::from_slice(&fs::read(path)?)?;
        if record.version != VERSION {
            return Err(io::Error::other(format!("{} has format {}, not {VERSION}", path.display(), record.version)));
        }
        Ok(record)
    }

    /// Replaces the file in one step, so that a reader or a crash never meets half of it.
    pub fn save(&self, paths: &Paths) -> io::Result<()> {
        let path = paths.record(&self.owner);
        let draft = path.with_extension("new");
        let bytes = serde_json::to_vec(self)?;
        let written = fs::create_dir_all(paths.records()).and_then(|()| fs::write(&draft, bytes));
        written.and_then(|()| fs::rename(&draft, &path)).map_err(|error| {
            let _ = fs::remove_file(&draft);
            let cure = "see that its directory has room and can be written";
            io::Error::new(error.kind(), format!("cannot write {}: {error}; {cure}", path.display()))
        })
    }

    pub fn container(&self, id: &str) -> Option<&Container> {
        self.containers.iter().find(|container| container.id == id)
    }

    /// Why the filters of its containers cannot keep a seal, as seen from the one with this ID. One process that
    /// escapes them is enough, since it can be passed any other's socket.
    pub fn unsealed(&self, id: &str) -> Option<Unsealed> {
        let keeps = |container: &Container| container.unsupervised.is_none() && container.traps.seal;
        match self.container(id).filter(|own| !keeps(own)) {
            Some(own) => own.unsealed.or(Some(Unsealed::OldFilter)),
            None if self.container(&self.owner).is_some() && self.containers.iter().all(keeps) => None,
            None => Some(Unsealed::Member),
        }
    }

    /// Whether one of its networks adds the pin to the seal.
    pub fn always_pins(&self) -> bool {
        self.attachments.iter().any(|attachment| attachment.network.options.pin == Pin::Always)
    }

    /// The highest mode among its networks.
    pub fn mode(&self) -> Mode {
        self.attachments.iter().map(|attachment| attachment.network.options.mode).max().unwrap_or(Mode::Off)
    }
}
