//! The stored record of a container's network namespace. The daemon writes it; the hook and the port helper read it.

use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::access::Stored;
use crate::policy::{GUARDED_OPTIONS, LISTENER_OPTIONS, Local, Log, Mode, Options, Pin, Unsealed, Unsupervised};

/// The option that holds a stored network's format version. It is no label, since netavark hides those from plugins.
pub const FORMAT: &str = "io.bypassd.format";
pub const NEWEST_FORMAT: u32 = 2;

/// A plugin that reads only format 1 would ignore a policy, a proxy, inspection or encryption, so it has to refuse such a network.
pub fn format_for(has_policy: bool) -> String {
    if has_policy { NEWEST_FORMAT } else { 1 }.to_string()
}

/// Whether this can be a container's or a network's ID, and so a part of a file name.
pub fn is_id(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    pub id: String,
    pub name: String,
    pub options: Options,
    /// The bridge has no route to the outside: `--internal`, a VLAN, or a bridge that netavark does not manage.
    pub internal: bool,
    /// The bridge's name in Podman's rootless namespace.
    pub bridge: String,
    /// Its definition has a policy. If that cannot be read, nothing is allowed.
    #[serde(default)]
    pub has_policy: bool,
}

impl Network {
    /// Whether the daemon has to decide on all that its containers send.
    pub fn is_filtered(&self) -> bool {
        self.has_policy || self.options.intercepts()
    }

    /// Whether nothing on this network can be switched, whatever its mode.
    pub fn is_closed(&self) -> bool {
        self.internal && self.options.local == Local::Bridge
    }
}

/// One interface of a container, on one bypass network.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub network: Network,
    /// The interface's name inside the container.
    pub interface: String,
    pub addresses: Vec<IpNet>,
    pub gateways: Vec<IpAddr>,
    /// The container's other names on this network.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// The directory of aardvark-dns.
    #[serde(default)]
    pub resolver: PathBuf,
    /// The name servers that a policy's resolver asks for this container. If there are none, the gateways.
    #[serde(default)]
    pub name_servers: Vec<IpAddr>,
    /// The user has named those with `--dns`, so their answers may lead to private addresses.
    #[serde(default)]
    pub trusts_name_servers: bool,
    /// The index of the interface's other end, on the bridge. It is looked up once a policy needs it.
    #[serde(default)]
    pub bridge_port: Option<u32>,
}

impl Attachment {
    pub fn is_on_link(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|own| own.contains(&address))
    }
}

/// What a container's seccomp filter traps, beyond the calls that every supervised container's does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traps {
    /// `accept`, `accept4` and `getpeername`, for clients that the daemon hands over.
    pub accept: bool,
    /// Only a fatal signal interrupts a call that the daemon has received. Never set with `accept`, which may block.
    #[serde(default)]
    pub killable: bool,
    /// `splice`, `shutdown` and reads with `MSG_WAITALL`, without which no connection is joined by sockmap.
    #[serde(default)]
    pub stream: bool,
    /// The socket options that could undo a seal. The daemon then also makes the container's `bind` calls.
    #[serde(default)]
    pub seal: bool,
    /// The socket options that could undo the guards of a host listener. Set with `seal`, and in place of `accept`.
    #[serde(default)]
    pub direct: bool,
    /// `getpeername`, also without `accept`: for sockets that go elsewhere than the program believes.
    #[serde(default)]
    pub peer_name: bool,
}

impl Traps {
    pub fn has_peer_name(self) -> bool {
        self.accept || self.peer_name
    }

    /// The level and the name of each option for which `setsockopt` is trapped, if it is.
    pub fn options(self) -> impl Iterator<Item = (i32, i32)> + Clone {
        GUARDED_OPTIONS.into_iter().chain(LISTENER_OPTIONS.into_iter().filter(move |_| self.direct))
    }
}

/// A container that the hook has seen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub unsupervised: Option<Unsupervised>,
    pub traps: Traps,
    /// Why its filter lacks [`Traps::seal`].
    #[serde(default)]
    pub unsealed: Option<Unsealed>,
    /// The SELinux label of its processes, and so of its sockets.
    #[serde(default)]
    pub selinux_label: Option<String>,
    /// Whether it may change its own network.
    pub net_admin: bool,
    /// Its own mode, which limits that of its networks.
    pub mode: Option<Mode>,
    /// The value of its annotation `io.bypassd.mode`, if that is no mode.
    #[serde(default)]
    pub mistyped: Option<String>,
    /// The lists among its annotations.
    #[serde(default)]
    pub rules: Stored,
    /// Its row of counters in the daemon's journal. That of [`Record::owner`] is 0.
    #[serde(default)]
    pub row: usize,
}

impl Container {
    /// Why it runs unswitched, for people.
    pub fn unsupervised_text(&self) -> Option<String> {
        let typo = self.mistyped.as_ref().and_then(|typed| typed.parse::<Mode>().err());
        let typo = typo.map(|why| format!("in its annotation io.bypassd.mode, {why}, so it counts as off"));
        self.unsupervised.map(|why| typo.unwrap_or_else(|| why.text().into()))
    }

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
    /// Every address that the namespace has had. The labels of switched sockets index this list, so it only grows.
    pub addresses: Vec<IpAddr>,
    /// Signs the labels of switched sockets. Namespaces from before labels were signed have none.
    pub label_key: Option<[u64; 2]>,
    pub containers: Vec<Container>,
    /// The lists among the owner's annotations, as the plugin has found them.
    pub rules: Stored,
}

impl Record {
    /// The format of the file. New fields get a default, so that it stays the same.
    pub const VERSION: u32 = 1;

    /// `label_key` must be random.
    pub fn new(owner: &str, label_key: [u64; 2]) -> Self {
        Self { version: Self::VERSION, owner: owner.to_owned(), label_key: Some(label_key), ..Self::default() }
    }

    pub fn container(&self, id: &str) -> Option<&Container> {
        self.containers.iter().find(|container| container.id == id)
    }

    /// Why the sockets of the container with this ID cannot be sealed, if they cannot. Every container in the
    /// namespace needs [`Traps::seal`], since one without it could be passed another's socket and undo the seal.
    pub fn unsealed(&self, id: &str) -> Option<Unsealed> {
        let keeps = |container: &Container| container.unsupervised.is_none() && container.traps.seal;
        match self.container(id).filter(|own| !keeps(own)) {
            Some(own) => own.unsealed.or(Some(Unsealed::OldFilter)),
            None if self.container(&self.owner).is_some() && self.containers.iter().all(keeps) => None,
            None => Some(Unsealed::Member),
        }
    }

    /// Whether one of its networks has `pin=always`, which pins even sealed sockets.
    pub fn always_pins(&self) -> bool {
        self.attachments.iter().any(|attachment| attachment.network.options.pin == Pin::Always)
    }

    /// The lists of its containers' annotations. Each narrows the policy of the whole namespace.
    pub fn narrowing(&self) -> impl Iterator<Item = &Stored> {
        self.containers.iter().map(|container| &container.rules).chain([&self.rules]).filter(|rules| !rules.is_empty())
    }

    /// The highest level of the log among its networks, if it has any.
    pub fn log(&self) -> Option<Log> {
        self.attachments.iter().map(|attachment| attachment.network.options.log).max()
    }

    /// The highest mode among its networks.
    pub fn mode(&self) -> Mode {
        self.attachments.iter().map(|attachment| attachment.network.options.mode).max().unwrap_or(Mode::Off)
    }
}
