//! Hearing from supervisors, and writing the log for them.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use bypassd_core::policy::Reason;
use bypassd_sys::heap;
use tracing::{info, warn};

use super::Daemon;
use crate::cluster::Clusters;
use crate::registry::{Link, Registry};
use crate::shared::journal::Outcome;
use crate::supervisor::Report;

pub(super) async fn follow(daemon: Daemon, clusters: Arc<Clusters>, (owner, link): (String, Arc<Link>)) {
    let is_current =
        |registry: &Registry| registry.namespaces.get(&owner).is_some_and(|found| Arc::ptr_eq(&found.link, &link));
    while let Some((report, fds)) = link.report().await {
        if let (Report::SealPort { port }, Some(holder)) = (&report, fds.first()) {
            info!("net.ipv4.ip_local_port_range has changed, so the seal moves to port {port}");
            super::seal::keep(*port, holder.as_fd());
        }
        let mut registry = daemon.registry();
        if is_current(&registry)
            && let Err(error) = act(&mut registry, &clusters, &owner, report)
        {
            warn!("container {owner:.12}: {error}");
        }
    }
    if is_current(&daemon.registry()) {
        daemon.lost_supervisor(&owner);
    }
    heap::trim();
}

fn act(registry: &mut Registry, clusters: &Clusters, owner: &str, report: Report) -> io::Result<()> {
    match report {
        Report::Closed { serial } => registry.remove_listener(owner, serial),
        Report::Trouble(text) => return Err(io::Error::other(text)),
        Report::SealPort { .. } => {}
        Report::Listening => clusters.stir(owner),
        Report::Counted => registry.counted.notify_one(),
        Report::Ports => {
            registry.changed.send_replace(());
            registry.remove_if_unused(owner);
        }
        Report::First { row, outcome } => {
            let name = registry.namespaces[owner].label(row);
            match outcome {
                Outcome::SwitchedOut
                | Outcome::SwitchedIn
                | Outcome::RemoteOut
                | Outcome::RemoteIn
                | Outcome::Paired
                | Outcome::Joined
                | Outcome::PairedIn
                | Outcome::JoinedIn
                | Outcome::Left(Reason::Loopback | Reason::PodmanNetwork) => {}
                Outcome::Left(why) => info!("{name}: a connection stays on the bridge: {}", why.text()),
                Outcome::Relayed(why) => info!("{name}: a client is relayed: {}", why.text()),
                Outcome::Refused(why) => info!("{name}: a connection is refused: {}", why.text()),
            }
        }
    }
    Ok(())
}
