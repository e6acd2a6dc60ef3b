//! Keeps a relay running for each network with `host_ports` that has a container.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bypassd_ipc::protocol::{Channel, HostPorts};
use bypassd_sys::{lock, reactor};
use tracing::warn;

use super::{Helpers, await_turn, blocking, process};
use crate::net::view;

impl Helpers {
    /// What the network's relay has to do, and the namespaces of one of its containers.
    fn host_ports(&self, network_id: &str) -> Option<(HostPorts, Arc<[OwnedFd; 2]>)> {
        self.registry.lock().namespaces().find_map(|namespace| {
            let attachment = namespace.record().attachments.iter().find(|found| found.network.id == network_id)?;
            let ports = Some(attachment.network.options.host_ports.clone()).filter(|ports| !ports.is_empty())?;
            let ((inode, fds), bridge) = (namespace.podman_netns()?, attachment.network.bridge.clone());
            let socket = self.paths.helper_socket(&format!("{network_id:.12}-{inode}"));
            Some((HostPorts { socket, bridge, address: view::host_alias(attachment)?, ports }, fds))
        })
    }

    /// Gives a connection that closes when the relay ends, unless there is no need for one or a task has one.
    async fn connect_to_relay(&self, network_id: &str) -> io::Result<Option<(HostPorts, Channel)>> {
        // Most networks have no such option, and must not wait for the lock.
        if self.host_ports(network_id).is_none() {
            return Ok(None);
        }
        let mut launches = self.launches.lock().await;
        let unwatched = self.host_ports(network_id).filter(|(given, _)| !lock(&self.watched).contains(&given.socket));
        let Some((given, fds)) = unwatched else { return Ok(None) };
        if process::is_gone(&given.socket) {
            await_turn(&mut launches, &given.socket).await;
            let given = given.clone();
            blocking(move || process::start(&process::own_program()?, HostPorts::ARGUMENT, &given, [&fds[1]])).await?;
        }
        let channel = Channel::connect(&given.socket)?;
        lock(&self.watched).insert(given.socket.clone());
        Ok(Some((given, channel)))
    }

    async fn try_relay(&self, network_id: &str) -> Option<(HostPorts, Channel)> {
        let connected = self.connect_to_relay(network_id).await;
        connected
            .inspect_err(|error| warn!("the host_ports of network {network_id:.12} are not relayed: {error}"))
            .ok()?
    }

    /// Returns once the relay is ready, if the network needs one.
    pub(crate) async fn serve_host_ports(self: &Arc<Self>, network_id: &str) {
        let (mut next, helpers, network_id) =
            (self.try_relay(network_id).await, Arc::clone(self), network_id.to_owned());
        tokio::spawn(async move {
            while let Some((given, channel)) = next {
                if let Ok(channel) = reactor::register(channel) {
                    let _ = channel.readable().await;
                }
                lock(&helpers.watched).remove(&given.socket);
                next = helpers.try_relay(&network_id).await;
            }
        });
    }
}
