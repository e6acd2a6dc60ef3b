//! Serving the plugin, the hook and the port helper.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bypassd_ipc::protocol::{Answer, Channel, Request};
use bypassd_sys::reactor;
use tokio::io::Interest;

use super::Daemon;
use crate::cluster::Clusters;
use crate::supervisor::Order;

const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn serve(daemon: Daemon, clusters: Arc<Clusters>, connection: OwnedFd) {
    let Ok(channel) = reactor::register(Channel::from(connection)) else { return };
    let Ok(received) = tokio::time::timeout(TIMEOUT, channel.async_io(Interest::READABLE, Channel::receive)).await
    else {
        return;
    };
    let channel = channel.into_inner();
    match async { act(&daemon, &clusters, received?, &channel).await }.await {
        Err(error) if !matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe) => {
            daemon.warnings().log(format_args!("refused a request from Podman: {error}"));
            let _ = channel.send(&Answer::Error(error.to_string()), &[]);
        }
        _ => {}
    }
}

async fn act(
    daemon: &Daemon,
    clusters: &Clusters,
    (request, fds): (Request, Vec<OwnedFd>),
    channel: &Channel,
) -> io::Result<()> {
    match request {
        Request::Attach(attach) => {
            let (owner, network) = (attach.owner.clone(), attach.attachment.network.clone());
            let namespaces = fds.try_into().map_err(|_| io::Error::other("it lacks its two namespaces"))?;
            let attached = daemon.registry().attach(*attach, namespaces);
            if attached.is_ok() && !network.options.cluster_subnet.is_empty() && !clusters.welcome(&network.id) {
                daemon.warnings().log(format_args!(
                    "network {} reaches no other host: its saved state is gone; remove it and create it again",
                    network.name
                ));
            }
            let answered = attached.and_then(|()| channel.send(&Answer::Done, &[]));
            match answered {
                Ok(()) => daemon.registry().note_latecomer(&owner),
                Err(_) => daemon.registry().note_unanswered_plugin(&owner),
            }
            answered
        }
        Request::Detach { owner, network_id, cut } => daemon.registry().detach(&owner, network_id, cut, channel),
        Request::Announce(announce) => {
            let (owner, id, mut registry) = (announce.owner.clone(), announce.id.clone(), daemon.registry());
            let answered = registry.announce(announce).and_then(|answer| channel.send(&answer, &[]));
            answered.inspect_err(|_| registry.note_unanswered_hook(&owner, &id))
        }
        Request::Networks { directory } => {
            let mut registry = daemon.registry();
            registry.settings.change(|values| values.network_directories.extend([directory]))?;
            registry.changed.send_replace(());
            channel.send(&Answer::Done, &[])
        }
        Request::Join(join) => {
            channel.send(&Answer::Leased(clusters.join(*join).await.map_err(io::Error::other)?), &[])
        }
        // With no namespace to take its ports, the helper relays, and asks again later.
        Request::Publish { owner } => {
            let registry = daemon.registry();
            let found = registry.namespaces.get(&owner).filter(|found| found.descriptors.is_some());
            found.map_or(Ok(()), |found| found.order(Order::Helper, &[channel.as_fd()]))
        }
    }
}
