//! Picking up where an earlier daemon left off.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::namespace::Namespace;
use super::registry::Registry;
use crate::state::Record;
use crate::state::store::Stored;
use crate::supervisor::Order;

#[derive(Default)]
struct Remains {
    journal: Option<OwnedFd>,
    namespaces: [Option<OwnedFd>; 2],
    listeners: Vec<(u64, String, OwnedFd)>,
}

/// Gives the runtimes' connections whose listeners are yet to be read, with their serial numbers.
pub fn recover(registry: &mut Registry, stored: Vec<(Stored, OwnedFd)>) -> Vec<(OwnedFd, u64)> {
    let (mut owners, mut handshakes) = (BTreeMap::<String, Remains>::new(), Vec::new());
    for (name, fd) in stored {
        match name {
            Stored::Handshake { serial } => handshakes.push((fd, serial)),
            Stored::Listener { owner, container, serial } => {
                owners.entry(owner).or_default().listeners.push((serial, container, fd))
            }
            Stored::Journal { owner } => owners.entry(owner).or_default().journal = Some(fd),
            Stored::OwnNamespace { owner } => owners.entry(owner).or_default().namespaces[0] = Some(fd),
            Stored::PodmanNamespace { owner } => owners.entry(owner).or_default().namespaces[1] = Some(fd),
        }
    }
    // A record without descriptors is of no use, and its inode number may be another namespace's by now.
    for record in Record::all(&registry.paths).filter(|record| !owners.contains_key(&record.owner)) {
        let _ = std::fs::remove_file(registry.paths.record(&record.owner));
    }
    for (owner, remains) in owners {
        if let Err(error) = resume(registry, &owner, remains) {
            tracing::error!(
                "container {owner:.12} cannot be served, and its socket calls will hang; restart it: {error}"
            );
        }
    }
    handshakes
}

fn resume(registry: &mut Registry, owner: &str, remains: Remains) -> io::Result<()> {
    let record = Record::load(&registry.paths, owner).unwrap_or_else(|error| {
        tracing::warn!(
            "container {owner:.12} runs unswitched until it is restarted: its record cannot be read: {error}"
        );
        Record::new(owner)
    });
    let namespace = registry.insert(Namespace::start(record, remains.journal)?);
    match remains.namespaces {
        [Some(own), Some(podman)] => namespace.descriptors = Some(Arc::new([own, podman])),
        _ => namespace.stored_namespaces().iter().for_each(Stored::forget),
    }
    namespace.brief()?;
    for (serial, container, listener) in remains.listeners {
        namespace.listeners.insert(serial, container.clone());
        namespace.order(&Order::Listener { serial, container }, &[listener.as_fd()])?;
    }
    namespace.order(&Order::Start { recovering: true }, &[])
}
