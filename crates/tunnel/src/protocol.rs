//! The daemon's messages to the tunnel's process. That outlives an upgrade, so they only gain variants and optional fields.

use std::net::SocketAddr;

use bypassd_ipc::consul::Secret;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::keys::PublicKeys;

/// The process is then sent the path of its socket.
pub const ARGUMENT: &str = "--tunnel";

/// The first message on a connection to that socket.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// With Podman's network namespace. A large [`Config`] follows, whose large answer is a `Result`. The connection then
    /// stays open for as long as the process lives.
    Configure,
    /// The node has no container left. There is no answer.
    Rest,
    /// The answer is `()` with a socket whose bytes reach that node's port under TLS, after this ticket.
    Dial { node: u64, ticket: Vec<u8>, ipv6: bool },
    /// With a client of the node port. The answer is its ticket of this length, as it is, with a socket for the rest.
    Accept { ticket_length: usize },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    pub seed: Secret,
    pub port: u16,
    /// The name of the TUN device, and that of the network's bridge.
    pub device: String,
    pub bridge: String,
    /// The inode of Podman's namespace.
    pub podman: u64,
    pub subnets: Vec<IpNet>,
    pub peers: Vec<Peer>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub id: u64,
    pub keys: PublicKeys,
    pub address: SocketAddr,
    pub subnets: Vec<IpNet>,
}
