//! The messages between the daemon and the programs that Podman runs: the plugin, the hook and the port helper.
//!
//! A port helper outlives an upgrade, so messages only ever gain variants, and fields that have a default.

mod channel;
mod client;
mod helper;
pub mod intercept;

use std::net::SocketAddr;
use std::path::PathBuf;

use bypassd_core::access::Stored;
use bypassd_core::policy::{Mode, Unsealed, Unsupervised};
use bypassd_core::proxy::Credentials;
use bypassd_core::record::{Attachment, Network, Traps};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::consul::Access;

pub use channel::Channel;
pub use client::{JOIN_TIMEOUT, ask, connect};
pub use helper::{Ends, Flow, FromHelper, HelperAnswer, HelperRequest, HostPorts, Launch, Site, ToHelper};

/// The first message on a connection to [`crate::Paths::podman_socket`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// From the plugin, with two descriptors: the container's network namespace, then Podman's rootless one.
    Attach(Box<Attach>),
    /// The same where there is a policy. A daemon that knows of none refuses it.
    AttachWithPolicy(Box<Attach>),
    /// From the plugin. With `reset`, the connections that were switched through this network are reset.
    Detach {
        owner: String,
        network_id: String,
        #[serde(rename = "cut")]
        reset: bool,
    },
    /// From the hook. The answer is [`Answer::Supervise`] or [`Answer::Leave`].
    Announce(Announce),
    /// From the port helper. There is no answer: [`FromHelper`] and [`ToHelper`] messages follow.
    Publish { owner: String },
    /// From the plugin: a network is about to be stored here, which is not the usual place.
    Networks { directory: PathBuf },
    /// From the plugin, for a new multinode network. The answer is [`Answer::Leased`].
    Join(Box<Join>),
    /// From the plugin, for a new network with a proxy or inspection.
    Prepare { network: Box<Network>, credentials: Option<Credentials> },
    /// From the hook, for a network with inspection. The answer is [`Answer::Certificate`].
    Authority { network_id: String },
    /// From the hook, with the network namespace of this network's monitor.
    Monitor(Box<Network>),
    /// From `bypassctl`, with the socket for [`intercept::Order::Capture`].
    Capture { owner: String },
    /// From an interceptor.
    Intercepted(Box<intercept::Job>, intercept::News),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Join {
    pub network_id: String,
    pub network: String,
    /// Where Podman is about to store the network.
    pub directory: PathBuf,
    pub access: Access,
    /// The network's `cluster_subnet`: the ranges that all hosts share.
    pub ranges: Vec<IpNet>,
    /// The parts of those ranges that the user has asked for with `--subnet`.
    pub subnets: Vec<IpNet>,
    pub advertise: Option<SocketAddr>,
    #[serde(default)]
    pub encrypt: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attach {
    pub owner: String,
    pub name: String,
    pub netns_path: PathBuf,
    pub publishes_tcp: bool,
    pub attachment: Attachment,
    /// The lists among the container's annotations.
    #[serde(default)]
    pub rules: Stored,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announce {
    /// The ID of the container that owns the network namespace. The hook also writes it into `listenerMetadata`.
    pub owner: String,
    pub id: String,
    /// The container's name, or empty if the hook cannot tell.
    pub name: String,
    /// From the annotation `io.bypassd.mode`.
    pub mode: Option<Mode>,
    /// That annotation's value, if it is no mode.
    #[serde(default)]
    pub mistyped: Option<String>,
    /// The lists among its annotations.
    #[serde(default)]
    pub rules: Stored,
    /// Why the hook will not add its seccomp rules, whatever the answer.
    pub obstacle: Option<Unsupervised>,
    pub net_admin: bool,
    /// The runtime and the kernel can do [`Traps::killable`].
    #[serde(default)]
    pub killable: bool,
    /// The container's seccomp profile can take [`Traps::stream`].
    #[serde(default)]
    pub stream: bool,
    /// Why the container's profile cannot take [`Traps::seal`], if it cannot.
    #[serde(default = "old_filter")]
    pub unsealed: Option<Unsealed>,
    /// The SELinux label of the container's processes.
    #[serde(default)]
    pub selinux_label: Option<String>,
    /// Set if the plugin is yet to run, as with `--userns=keep-id`.
    pub expected: Option<Expected>,
}

/// A hook that is too old to send `unsealed` cannot add the seal's traps either.
fn old_filter() -> Option<Unsealed> {
    Some(Unsealed::OldFilter)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expected {
    pub networks: Vec<Network>,
    pub publishes_tcp: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Done,
    Supervise(Traps),
    Leave(Unsupervised),
    Leased(Vec<IpNet>),
    /// As PEM.
    Certificate(String),
    /// `None` for a connection that is refused.
    Way(Option<intercept::Way>),
    Error(String),
}
