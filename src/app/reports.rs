//! The main thread's task for each supervisor: it applies the supervisor's reports to the registry, and logs them.

use std::os::fd::AsFd;
use std::sync::Arc;

use bypassd_core::policy::Reason;
use bypassd_sys::heap;
use tracing::{info, warn};

use super::{Daemon, seal};
use crate::registry::{Link, Namespace, Registry};
use crate::shared::journal::Outcome;
use crate::supervisor::Report;

/// Returns when the supervisor has ended: with its namespace's owner, if the registry still has that namespace.
pub(super) async fn follow(daemon: Daemon, link: Arc<Link>) -> Option<String> {
    let owner = link.owner();
    // A container that is started again has a new supervisor under the same owner.
    let is_current = |registry: &Registry| registry.get(owner).is_some_and(|found| Arc::ptr_eq(found.link(), &link));
    while let Some((report, fds)) = link.report().await {
        let mut registry = daemon.registry.lock();
        match report {
            Report::SealPort { port } => fds.iter().take(1).for_each(|holder| seal::moved(port, holder.as_fd())),
            _ if !is_current(&registry) => {}
            Report::Closed { serial } => registry.remove_listener(owner, serial),
            Report::Trouble(text) => warn!("container {owner:.12}: {text}"),
            Report::Listening => daemon.clusters.note_listen(owner),
            Report::Counted => registry.counted().notify_one(),
            Report::Ports => {
                registry.note_ports_changed(owner);
                if !registry.get(owner).is_some_and(Namespace::has_ports) {
                    daemon.helpers.replace_if_killed(owner);
                }
            }
            Report::Announcements => {
                let account = Arc::clone(registry.get(owner)?.account());
                fds.into_iter().for_each(|source| registry.meter().add_source(&account, source));
            }
            Report::NeedsHelper => daemon.helpers.provide(owner),
            Report::First { row, outcome } => log_first(registry.get(owner)?.state().name(row), outcome),
        }
    }
    heap::trim();
    is_current(&daemon.registry.lock()).then(|| owner.to_owned())
}

/// Logs a container's first connection with this outcome, if a user might have expected it to be switched.
fn log_first(name: &str, outcome: Outcome) {
    match outcome {
        Outcome::Left(Reason::Loopback | Reason::PodmanNetwork) | Outcome::Relayed(Reason::Udp) => {}
        Outcome::Left(why) => info!("{name}: a connection stays on the bridge: {}", why.text()),
        Outcome::Relayed(why) => info!("{name}: a client is relayed: {}", why.text()),
        Outcome::Refused(why) => info!("{name}: a connection is refused: {}", why.text()),
        _ => {}
    }
}
