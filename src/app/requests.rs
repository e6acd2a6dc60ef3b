//! Serving one connection from a program that Podman runs: the netavark plugin, the OCI hook or the port helper.
//! Interceptors and `bypassctl capture` come here too.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use bypassd_intercept::secrets::Secrets;
use bypassd_ipc::protocol::{Answer, Channel, Request};
use bypassd_sys::reactor;
use tokio::io::Interest;

use super::{Daemon, interception};

/// How long a client may take to send its request.
const TIMEOUT: Duration = Duration::from_secs(10);
/// In a container's start, the hook nearly always follows the plugin within this time.
const HOOK_DELAY: Duration = Duration::from_millis(500);

pub(super) async fn serve(daemon: Daemon, connection: OwnedFd) {
    let Ok(channel) = reactor::register(Channel::from(connection)) else { return };
    let receiving = channel.async_io(Interest::READABLE, Channel::receive);
    let Ok(received) = tokio::time::timeout(TIMEOUT, receiving).await else { return };
    let channel = channel.into_inner();
    match async { answer(&daemon, received?, &channel).await }.await {
        Err(error) if !matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe) => {
            daemon.warnings.log(format_args!("refused a request from Podman: {error}"));
            let _ = channel.send(&Answer::Error(error.to_string()), &[]);
        }
        _ => {}
    }
}

async fn answer(daemon: &Daemon, (request, mut fds): (Request, Vec<OwnedFd>), channel: &Channel) -> io::Result<()> {
    let Daemon { registry, clusters, helpers, warnings } = daemon;
    let reply = |answer: Answer| channel.send(&answer, &[]);
    match request {
        Request::Attach(attach) | Request::AttachWithPolicy(attach) => {
            let (owner, network) = (attach.owner.clone(), attach.attachment.network.clone());
            let netns_fds = fds.try_into().map_err(|_| io::Error::other("it lacks its two namespaces"))?;
            let attached = registry.lock().attach(*attach, netns_fds);
            if attached.is_ok() && !network.options.cluster_subnet.is_empty() && !clusters.prepare(&network.id).await {
                warnings.log(format_args!(
                    "network {} reaches no other host: its saved state is gone; remove it and create it again",
                    network.name
                ));
            }
            helpers.serve_host_ports(&network.id).await;
            if network.has_policy {
                helpers.reload_rules(&owner).await;
            }
            attached
                .and_then(|()| reply(Answer::Done))
                .inspect_err(|_| registry.lock().note_unanswered_plugin(&owner))?;
            let registry = registry.clone();
            tokio::spawn(async move {
                tokio::time::sleep(HOOK_DELAY).await;
                registry.lock().check_hook(&owner);
            });
            Ok(())
        }
        Request::Detach { owner, network_id, reset } => registry.lock().detach(&owner, network_id, reset, channel),
        Request::Announce(announce) => {
            let (owner, id, has_rules) = (announce.owner.clone(), announce.id.clone(), !announce.rules.is_empty());
            if owner == id {
                helpers.forget_killed(&owner);
            }
            let answer = registry.lock().announce(announce);
            if has_rules {
                helpers.reload_rules(&owner).await;
            }
            answer.and_then(reply).inspect_err(|_| registry.lock().note_unanswered_hook(&owner, &id))
        }
        Request::Networks { directory } => {
            registry.lock().add_network_directory(directory).and_then(|()| reply(Answer::Done))
        }
        Request::Join(join) => reply(Answer::Leased(clusters.join(*join).await.map_err(io::Error::other)?)),
        Request::Prepare { network, credentials } => {
            interception::prepare(registry, *network, credentials).and_then(|()| reply(Answer::Done))
        }
        Request::Authority { network_id } => reply(Answer::Certificate(Secrets::load(&network_id)?.certificate)),
        Request::Monitor(network) => {
            let namespace = fds.pop().ok_or(io::ErrorKind::InvalidInput)?;
            interception::attach_monitor(registry, &network, namespace).await.and_then(|()| reply(Answer::Done))
        }
        Request::Capture { owner } => {
            let socket = fds.pop().ok_or(io::ErrorKind::InvalidInput)?;
            interception::capture(registry, owner, socket).await.and_then(|()| reply(Answer::Done))
        }
        Request::Intercepted(job, news) => reply(interception::hear(registry, &job, news)),
        Request::Publish { owner } => registry.lock().publish_ports(&owner, channel),
    }
}
