//! What the main thread and a supervisor say to each other. Their descriptor tables differ, so it goes by socket.

use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use crate::protocol::Mapping;
use crate::state::{Outcome, Record};

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// The first time that it has attachments, with the container's and Podman's network namespaces.
    Record(Box<Record>),
    /// With a seccomp listener.
    Listener { serial: u64, container: String },
    /// All that an earlier daemon left has been sent: answer its calls, and take new ones.
    Start { recovering: bool },
    /// With the port helper's connection.
    Helper,
    /// A network is going, perhaps only for a reload.
    Away { network_id: String },
    /// A network has gone for good. With the plugin's connection, which is answered once its connections are cut.
    Cut,
    /// Pass waiting clients to the relay, and end.
    Stop,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The last process under this listener has ended.
    Closed {
        serial: u64,
    },
    First {
        row: usize,
        outcome: Outcome,
    },
    /// A counter has moved since [`super::report_next_count`].
    Counted,
    /// A program is about to listen, in a container on a multinode network.
    Listening,
    /// [`Published`] has changed.
    Ports,
    Trouble(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublishedPort {
    pub mapping: Mapping,
    pub udp: bool,
}

/// The ports that the helper holds, for the status.
pub type Published = Mutex<Vec<PublishedPort>>;
