//! What the main thread and a supervisor say to each other. Their descriptor tables differ, so they use a socket.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard};

use bypassd_core::ports::{PublishedPort, Transport};
use bypassd_core::record::Record;
use bypassd_sys::lock;
use serde::{Deserialize, Serialize};

use crate::shared::journal::Outcome;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// The namespace's record has changed. Comes with the container's and Podman's network namespaces, once known.
    Record(Box<Record>),
    /// A container or a `podman exec` has started. Comes with its seccomp listener.
    Listener { serial: u64, container: String },
    /// All that an earlier daemon left has been sent: answer its calls, and take new ones.
    Start { recovering: bool },
    /// The port helper offers the published ports. Comes with its connection.
    Helper,
    /// A network is going, perhaps only for a reload.
    AwaitReload { network_id: String },
    /// A user has changed the routes or rules of Podman's namespace.
    PodmanChanged,
    /// The rules that hold for the namespace or for its neighbours have changed.
    PolicyChanged,
    /// A network has gone for good. Comes with the plugin's connection, to be answered after the re-check.
    ResetDetached,
    /// Leave waiting clients to the next daemon, and end.
    Stop,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// The last process under this listener has ended.
    Closed {
        serial: u64,
    },
    First {
        row: usize,
        outcome: Outcome,
    },
    /// A counter has moved since [`super::Context::report_next_count`].
    Counted,
    /// A program is about to listen, in a container on a multinode network.
    Listening,
    /// [`Published`] has changed.
    Ports,
    /// A client has to be relayed, and no port helper is connected.
    NeedsHelper,
    /// The seal has moved to another port. Comes with the socket that holds it.
    SealPort {
        port: u16,
    },
    /// Comes with the announcements of closed sockets in a pair's namespace, or in the container's.
    Announcements,
    Trouble(String),
}

/// The ports that the helper holds, for the status.
#[derive(Debug, Default)]
pub(crate) struct Published(Mutex<Vec<PublishedPort>>);

impl Published {
    fn ports(&self) -> MutexGuard<'_, Vec<PublishedPort>> {
        lock(&self.0)
    }

    pub(crate) fn list(&self) -> Vec<PublishedPort> {
        self.ports().clone()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ports().is_empty()
    }

    /// The container's TCP port that a port of the host's leads to.
    pub(super) fn container_port(&self, host_port: u16) -> Option<u16> {
        let ports = self.ports();
        ports
            .iter()
            .find(|port| port.transport == Transport::Tcp && port.mapping.host.port() == host_port)
            .map(|port| port.mapping.container_port)
    }

    /// Applies a batch of changes. A mapping may have a listener for each family, and is to be listed once.
    pub(super) fn change(&self, opened: Vec<PublishedPort>, closed: HashSet<PublishedPort>) {
        let (mut ports, mut seen) = (self.ports(), HashSet::new());
        ports.retain(|port| !closed.contains(port));
        ports.extend(opened);
        ports.retain(|port| seen.insert(*port));
    }

    pub(super) fn clear(&self) {
        self.ports().clear();
    }
}
