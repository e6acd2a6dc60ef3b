//! The messages between the daemon and its helpers: each container's port helper, and each network's relay for
//! `host_ports`.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use bypassd_core::policy::Reason;
use bypassd_core::ports::{Mapping, PublishedPort, Transport};
use bypassd_core::record::Record;
use serde::{Deserialize, Serialize};

/// What a port helper has to know of its container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site {
    pub owner: String,
    /// For its clients' stand-in addresses.
    pub key: String,
    /// The file of Podman's rootless namespace. Podman can put another namespace there at a reload.
    pub podman_netns: PathBuf,
}

impl Site {
    /// `directory` is Podman's for networks at run time. The key is a network's ID, which is random, outlives the
    /// container, and is not shown to it.
    pub fn new<'a>(owner: &str, network_ids: impl Iterator<Item = &'a String>, directory: &Path) -> Self {
        let key = network_ids.min().map_or(owner, String::as_str).to_owned();
        Self { owner: owner.to_owned(), key, podman_netns: directory.join("rootless-netns/rootless-netns") }
    }

    /// `None` while the container is on no bypass network.
    pub fn of(record: &Record) -> Option<Self> {
        let directory = record.attachments.first()?.resolver.parent()?;
        Some(Self::new(&record.owner, record.attachments.iter().map(|attachment| &attachment.network.id), directory))
    }
}

/// The first message to a port helper that the daemon starts. It comes with the container's network namespace and a
/// pidfd of its first process, and the answer is a [`HelperAnswer`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub site: Site,
    /// With `accept=direct`, the container's own listeners may hold its ports.
    pub shares_ports: bool,
}

impl Launch {
    /// The port helper's argument, with which it reads this from its standard input.
    pub const ARGUMENT: &str = "--launch";
}

/// The same for a network's relay for `host_ports`. It comes with Podman's network namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostPorts {
    /// Where it is to take connections, by which the daemon sees that it lives.
    pub socket: PathBuf,
    pub bridge: String,
    /// That of `host.containers.internal`.
    pub address: IpAddr,
    pub ports: Vec<u16>,
}

impl HostPorts {
    pub const ARGUMENT: &str = "--host-ports";
}

/// One relayed client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flow {
    /// The cookie of the socket that leads into the container.
    pub id: u64,
    pub transport: Transport,
    pub reason: Reason,
    pub peer: SocketAddr,
    /// The client as the server sees it.
    pub shown: SocketAddr,
    pub server: SocketAddr,
    /// When it began and when it ended, in microseconds since the epoch.
    pub began: u64,
    pub ended: Option<u64>,
    /// What the server has sent, and what it has received.
    pub bytes: [u64; 2],
}

/// The first message on a connection to [`crate::Paths::helper_socket`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HelperRequest {
    /// With mappings as `-p` takes them. The answer is [`HelperAnswer::Ports`], with those that are new.
    Publish(Vec<String>),
    /// The answer lists those that have gone.
    Unpublish(Vec<String>),
    Flows,
    Bytes,
    /// Read the rules for clients again. The answer is [`HelperAnswer::Flows`].
    ReloadRules,
    /// End the flows with these IDs.
    Reset(Vec<u64>),
}

/// It is sent with [`super::Channel::send_large`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HelperAnswer {
    Ready,
    Ports(Vec<PublishedPort>),
    Flows(Vec<Flow>),
    /// All that the container has sent to and received from clients that did not cross its bridge.
    Bytes([u64; 2]),
    Error(String),
}

/// From a port helper to its container's supervisor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromHelper {
    /// The container's address. Only helpers of the first release send it.
    Target(Option<IpAddr>),
    /// A TCP port, with its listener on the host: non-blocking, and at first `AF_INET6` wherever the host has IPv6.
    Tcp(Mapping),
    /// A UDP port. It is sent only for the status, since the port helper forwards UDP by itself.
    Udp(Mapping),
    /// A port is no longer published.
    Closed(PublishedPort),
    /// All ports, or all changes to them, are sent. The answer is [`ToHelper::Taken`].
    Ready,
    /// The helper has dropped this many more clients at one of its limits.
    Refused(u64),
    /// It has relayed this many more clients that the daemon has not seen.
    Relayed(Reason, u64),
    /// Flows that have begun or ended, after [`ToHelper::Log`], and how many more did not fit.
    Flows(Vec<Flow>, u64),
    /// Clients that a policy refuses or would refuse, each with the container's port, and how many more did not fit.
    Denied(Vec<(Transport, SocketAddr, u16)>, u64),
}

/// The two addresses of a connection between containers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ends {
    /// `None` for a client on this host.
    pub peer: Option<SocketAddr>,
    pub local: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToHelper {
    /// The daemon accepts on the TCP ports for as long as this connection lasts.
    Taken,
    /// A client to relay. Its socket is attached, followed by the connection into the container if there is one.
    Relay {
        container_port: u16,
        /// Set unless it is a client of a published port.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        ends: Option<Ends>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<Reason>,
    },
    /// The attached listener replaces another. A second attached listener is for the same mapping, and is added.
    Reopened {
        /// For helpers of the first release: the index of the old listener's [`FromHelper::Tcp`] message, from 0.
        #[serde(rename = "place")]
        position: usize,
        /// The old listener's cookie.
        #[serde(default)]
        cookie: Option<u64>,
    },
    /// Whether to send [`FromHelper::Flows`].
    Log(bool),
}
