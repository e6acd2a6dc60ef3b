//! Serving the plugin, the hook and the port helper.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use tokio::io::Interest;

use super::Daemon;
use crate::protocol::{Answer, Channel, Request};
use crate::supervisor::Order;
use crate::sys::reactor;

const PATIENCE: Duration = Duration::from_secs(10);

pub async fn serve(daemon: Daemon, connection: OwnedFd) {
    let Ok(channel) = reactor::register(Channel::from(connection)) else { return };
    let Ok(received) = tokio::time::timeout(PATIENCE, channel.async_io(Interest::READABLE, Channel::receive)).await
    else {
        return;
    };
    let channel = channel.into_inner();
    match received.and_then(|(request, fds)| act(&daemon, request, fds, &channel)) {
        Err(error) if !matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe) => {
            daemon.complain(format_args!("refused a request from Podman: {error}"));
            let _ = channel.send(&Answer::Error(error.to_string()), &[]);
        }
        _ => {}
    }
}

fn act(daemon: &Daemon, request: Request, fds: Vec<OwnedFd>, channel: &Channel) -> io::Result<()> {
    let mut registry = daemon.registry();
    match request {
        Request::Attach(attach) => {
            let owner = attach.owner.clone();
            registry.attach(*attach, fds.try_into().map_err(|_| io::Error::other("it lacks its two namespaces"))?)?;
            channel.send(&Answer::Done, &[])?;
            registry.note_latecomer(&owner)
        }
        Request::Detach { owner, network_id, cut } => registry.detach(&owner, network_id, cut, channel),
        Request::Announce(announce) => channel.send(&registry.announce(announce)?, &[]),
        Request::Networks { directory } => {
            registry.settings.change(|values| values.network_directories.extend([directory]))?;
            registry.changed.send_replace(());
            channel.send(&Answer::Done, &[])
        }
        // With no namespace to take its ports, the helper relays, and asks again later.
        Request::Publish { owner } => {
            registry.namespaces.get(&owner).map_or(Ok(()), |found| found.order(Order::Helper, &[channel.as_fd()]))
        }
    }
}
