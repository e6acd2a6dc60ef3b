//! Picking up where an earlier daemon left off.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bypassd_core::policy::Unsupervised;
use bypassd_core::record::{Container, Record};
use bypassd_ipc::records;

use super::Registry;
use super::namespace::{Namespace, processes_of};
use crate::registry::SharedRegistry;
use crate::shared::store::{Stored, short};
use crate::supervisor::Order;

/// The pause before another try at a namespace doubles from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(5));

#[derive(Default)]
struct Remains {
    journal: Option<OwnedFd>,
    crash_store: Option<OwnedFd>,
    namespaces: [Option<OwnedFd>; 2],
    listeners: Vec<(u64, String, OwnedFd)>,
}

/// Gives the runtimes' connections whose listeners are yet to be read, with their serial numbers.
pub fn recover(shared: &SharedRegistry, stored: Vec<(Stored, OwnedFd)>) -> Vec<(OwnedFd, u64)> {
    let registry = &mut *shared.lock();
    let (mut owners, mut handshakes) = (BTreeMap::<String, Remains>::new(), Vec::new());
    for (name, fd) in stored {
        match name {
            Stored::Handshake { serial } => handshakes.push((fd, serial)),
            Stored::Seal { .. } => {}
            Stored::Listener { owner, container, serial } => {
                owners.entry(owner).or_default().listeners.push((serial, container, fd))
            }
            Stored::Journal { owner } => owners.entry(owner).or_default().journal = Some(fd),
            Stored::CrashStore { owner } => owners.entry(owner).or_default().crash_store = Some(fd),
            Stored::OwnNamespace { owner } => owners.entry(owner).or_default().namespaces[0] = Some(fd),
            Stored::PodmanNamespace { owner } => owners.entry(owner).or_default().namespaces[1] = Some(fd),
        }
    }
    let mut records: BTreeMap<_, _> =
        records::all(&registry.paths).map(|record| (short(&record.owner).to_owned(), record)).collect();
    for (owner, record) in &mut records {
        let is_held = owners.get(owner).is_some_and(|remains| remains.namespaces.iter().all(Option::is_some));
        if !is_held && note_lost_listeners(record, owners.get(owner)) {
            owners.entry(owner.clone()).or_default();
            if let Err(error) = records::save(&registry.paths, record) {
                tracing::warn!("container {owner}: {error}");
            }
        }
    }
    let mut full_ids = BTreeMap::new();
    for file in std::fs::read_dir(registry.paths.records()).into_iter().flatten().flatten() {
        let name = file.file_name();
        match name.to_str().and_then(|name| name.strip_suffix(".json")).filter(|id| owners.contains_key(short(id))) {
            Some(id) => _ = full_ids.insert(short(id).to_owned(), id.to_owned()),
            // A draft, or a record without descriptors, whose inode number may be another namespace's now.
            None => _ = std::fs::remove_file(file.path()),
        }
    }
    for (owner, mut remains) in owners {
        let record = records.remove(&owner).unwrap_or_else(|| {
            tracing::warn!("container {owner} runs unswitched until it is restarted: its record cannot be read");
            // Under its full ID, the file goes when the container does.
            super::new_record(full_ids.get(&owner).unwrap_or(&owner))
        });
        if let Err(error) = resume(registry, &record, &mut remains) {
            tracing::error!("container {owner} cannot be served yet, and its socket calls wait: {error}");
            tokio::spawn(persist(shared.clone(), record, remains));
        }
    }
    handshakes
}

/// For a record whose namespaces have left the store, which has so been emptied. Marks the containers that still run
/// but whose listeners have gone with it, and gives whether there are any.
fn note_lost_listeners(record: &mut Record, remains: Option<&Remains>) -> bool {
    let listeners = || remains.iter().flat_map(|remains| &remains.listeners);
    let is_lost = |container: &Container| {
        let is_unheard = container.unsupervised.is_none() && listeners().all(|(_, id, _)| id != short(&container.id));
        (is_unheard || container.has_lost_listener()) && processes_of(record, &container.id).next().is_some()
    };
    // Podman gives each namespace a new file. Without the old one, the container has been started again since.
    let lost: Vec<_> = record.containers.iter().map(|one| record.netns_path.exists() && is_lost(one)).collect();
    for (container, _) in record.containers.iter_mut().zip(&lost).filter(|(_, lost)| **lost) {
        container.unsupervised = Some(Unsupervised::LostListener);
        let name = if container.name.is_empty() { short(&container.id) } else { &container.name };
        tracing::error!("{name} has no network: {}", Unsupervised::LostListener.text());
    }
    lost.contains(&true)
}

/// What fails is a want of descriptors, memory or threads, which passes.
async fn persist(registry: SharedRegistry, record: Record, mut remains: Remains) {
    let mut pause = PAUSES.0;
    loop {
        tokio::time::sleep(pause).await;
        if resume(&mut registry.lock(), &record, &mut remains).is_ok() {
            return tracing::info!("container {:.12} is served again", record.owner);
        }
        pause = PAUSES.1.min(2 * pause);
    }
}

/// After a failure, another call goes on from where this one stopped.
fn resume(registry: &mut Registry, record: &Record, remains: &mut Remains) -> io::Result<()> {
    if !registry.namespaces.contains_key(&record.owner) {
        let copy = |fd: &Option<OwnedFd>| fd.as_ref().map(OwnedFd::try_clone).transpose();
        registry.insert(Namespace::start(
            record.clone(),
            copy(&remains.journal)?,
            copy(&remains.crash_store)?,
            &registry.supervisors,
        )?);
    }
    let namespace = registry.namespaces.get_mut(&record.owner).ok_or(io::ErrorKind::NotFound)?;
    if namespace.descriptors.is_none() {
        // Between two tries, a `podman exec` may have brought it here with an empty record.
        namespace.record.clone_from(record);
        match std::mem::take(&mut remains.namespaces) {
            [Some(own), Some(podman)] => namespace.descriptors = Some(Arc::new([own, podman])),
            _ => namespace.stored_namespaces().iter().for_each(Stored::forget),
        }
    }
    namespace.brief()?;
    while let Some((serial, container, listener)) = remains.listeners.last() {
        let known = namespace.record.containers.iter().find(|known| short(&known.id) == container);
        let container = known.map_or(container, |known| &known.id).clone();
        namespace.order(Order::Listener { serial: *serial, container: container.clone() }, &[listener.as_fd()])?;
        namespace.listeners.insert(*serial, container);
        remains.listeners.pop();
    }
    namespace.order(Order::Start { recovering: true }, &[])
}
