//! The messages of a network's interceptor. It outlives an upgrade, so they only gain variants and optional fields.

use std::net::SocketAddr;
use std::path::PathBuf;

use bypassd_core::record::Network;
use serde::{Deserialize, Serialize};

/// On the standard input of a new interceptor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    pub socket: PathBuf,
    pub network: Network,
}

impl Start {
    pub const ARGUMENT: &str = "--intercept";
}

/// The one message on a connection to the interceptor's socket. The answer is a large one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// With two connected sockets: to the client, and to the server. There is no answer.
    Carry(Box<Job>),
    /// The answer is a list of [`Carried`].
    List,
    /// With a socket, on which each [`Frame`] is a message. After its `shutdown`, the waiting ones still come.
    Capture { owner: String },
    /// With the monitor's network namespace. The answer is a `Result`.
    Monitor,
}

/// One diverted connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: u64,
    pub owner: String,
    /// The container's row of counters.
    pub row: usize,
    /// The process, and its name.
    pub program: Option<(u32, [u8; 16])>,
    pub began_usec: u64,
    /// The container's address, and the one that it has connected to.
    pub ends: [SocketAddr; 2],
    pub name: Option<String>,
    pub way: Way,
    /// The daemon wants to hear of its start and its end.
    pub logged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Way {
    /// Its plain text is shown to captures and to the monitor.
    Inspect,
    /// Its bytes are passed on unseen.
    Relay,
    ProxyRelay,
}

impl Way {
    pub fn name(self) -> &'static str {
        ["inspect", "relay", "proxy-relay"][self as usize]
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Carried {
    pub job: Job,
    /// Sent and received.
    pub bytes: [u64; 2],
}

/// What the interceptor tells the daemon of a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum News {
    /// The job's name is now that of the ClientHello. The answer is [`super::Answer::Way`].
    Hello,
    Opened,
    Closed {
        bytes: [u64; 2],
        at_usec: u64,
    },
    /// With the cause and the cure.
    Failed(String),
}

/// One packet of a capture.
pub struct Frame<'a> {
    /// The bytes of plain text that have been left out since the last frame.
    pub missed: u64,
    pub time_usec: u64,
    /// From the IP header on. The last frame has none.
    pub packet: &'a [u8],
}

impl<'a> Frame<'a> {
    pub const MAX_SIZE: usize = 64 << 10;

    pub fn encode(&self) -> Vec<u8> {
        [&self.missed.to_le_bytes(), &self.time_usec.to_le_bytes(), self.packet].concat()
    }

    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (missed, rest) = bytes.split_first_chunk()?;
        let (time, packet) = rest.split_first_chunk()?;
        Some(Self { missed: u64::from_le_bytes(*missed), time_usec: u64::from_le_bytes(*time), packet })
    }
}
