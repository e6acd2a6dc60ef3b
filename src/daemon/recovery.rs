//! Picking up where an earlier daemon left off.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::namespace::Namespace;
use super::registry::Registry;
use crate::state::Record;
use crate::state::store::{Stored, short};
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
    let mut records: BTreeMap<_, _> =
        Record::all(&registry.paths).map(|record| (short(&record.owner).to_owned(), record)).collect();
    // Any other file is a draft, or a record without descriptors, whose inode number may be another namespace's now.
    for file in std::fs::read_dir(registry.paths.records()).into_iter().flatten().flatten() {
        if !file
            .file_name()
            .to_str()
            .and_then(|name| name.strip_suffix(".json"))
            .is_some_and(|id| owners.contains_key(short(id)))
        {
            let _ = std::fs::remove_file(file.path());
        }
    }
    for (owner, remains) in owners {
        let record = records.remove(&owner).unwrap_or_else(|| {
            tracing::warn!("container {owner} runs unswitched until it is restarted: its record cannot be read");
            Record::new(&owner)
        });
        if let Err(error) = resume(registry, record, remains) {
            tracing::error!(
                "container {owner} cannot be served, and its socket calls hang; restart it or the daemon: {error}"
            );
        }
    }
    handshakes
}

fn resume(registry: &mut Registry, record: Record, remains: Remains) -> io::Result<()> {
    let namespace = registry.insert(Namespace::start(record, remains.journal)?);
    match remains.namespaces {
        [Some(own), Some(podman)] => namespace.descriptors = Some(Arc::new([own, podman])),
        _ => namespace.stored_namespaces().iter().for_each(Stored::forget),
    }
    namespace.brief()?;
    for (serial, container, listener) in remains.listeners {
        let known = namespace.record.containers.iter().find(|known| short(&known.id) == container);
        let container = known.map_or(container, |known| known.id.clone());
        namespace.listeners.insert(serial, container.clone());
        namespace.order(Order::Listener { serial, container }, &[listener.as_fd()])?;
    }
    namespace.order(Order::Start { recovering: true }, &[])
}
