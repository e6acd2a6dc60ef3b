//! Filling the registry after a restart, from the records on disk and the descriptors in systemd's store.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::time::Duration;

use bypassd_core::policy::Unsupervised;
use bypassd_core::record::{Container, Record};
use bypassd_ipc::{Paths, records};
use tracing::{error, info, warn};

use super::namespace::StoredFds;
use super::{SharedRegistry, new_record, processes};
use crate::shared::store::{Stored, short};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const MAX_RETRY: Duration = Duration::from_secs(5);

/// Gives the runtimes' connections whose listeners are yet to be read, with their serial numbers.
pub(crate) fn recover(registry: &SharedRegistry, paths: &Paths, stored: Vec<(Stored, OwnedFd)>) -> Vec<(OwnedFd, u64)> {
    let (mut owners, mut handshakes) = (BTreeMap::<String, StoredFds>::new(), Vec::new());
    for (name, fd) in stored {
        match name {
            Stored::Handshake { serial } => handshakes.push((fd, serial)),
            Stored::Seal { .. } | Stored::NodePort { .. } | Stored::Connections | Stored::Announcements => {}
            Stored::Filter { .. } => registry.lock().enforcer().keep_stored(name, fd),
            Stored::Listener { owner, container, serial } => {
                owners.entry(owner).or_default().listeners.push((serial, container, fd))
            }
            Stored::Journal { owner } => owners.entry(owner).or_default().journal = Some(fd),
            Stored::CrashStore { owner } => owners.entry(owner).or_default().crash_store = Some(fd),
            Stored::OwnNamespace { owner } => owners.entry(owner).or_default().netns[0] = Some(fd),
            Stored::PodmanNamespace { owner } => owners.entry(owner).or_default().netns[1] = Some(fd),
        }
    }
    let mut records: BTreeMap<_, _> =
        records::all(paths).map(|record| (short(&record.owner).to_owned(), record)).collect();
    for (owner, record) in &mut records {
        let has_netns = owners.get(owner).is_some_and(|stored| stored.netns.iter().all(Option::is_some));
        if !has_netns && mark_lost_listeners(record, owners.get(owner)) {
            owners.entry(owner.clone()).or_default();
            if let Err(error) = records::save(paths, record) {
                warn!("container {owner}: {error}");
            }
        }
    }
    let full_ids = remove_stale_files(paths, &owners);
    let mut resumed = Vec::new();
    for (owner, mut stored) in owners {
        let record = records.remove(&owner).unwrap_or_else(|| {
            warn!("container {owner} runs unswitched until it is restarted: its record cannot be read");
            // With the full ID, the unreadable file is removed when the container ends.
            new_record(full_ids.get(&owner).unwrap_or(&owner))
        });
        resumed.push((registry.lock().resume(&record, &mut stored), record, stored));
    }
    registry.lock().end_recovery();
    for (result, record, mut stored) in resumed {
        if let Err(error) = result.and_then(|()| registry.lock().release(&record.owner, &mut stored)) {
            error!("container {:.12} cannot be served yet, and its socket calls wait: {error}", record.owner);
            tokio::spawn(retry(registry.clone(), record, stored));
        }
    }
    handshakes
}

/// For a record whose network namespaces are not in the store, which means that the store has been emptied. Marks
/// the containers that still run but have lost their listeners that way, and gives whether there are any.
fn mark_lost_listeners(record: &mut Record, stored: Option<&StoredFds>) -> bool {
    let listeners = || stored.iter().flat_map(|stored| &stored.listeners);
    let is_lost = |container: &Container| {
        let is_missing = container.unsupervised.is_none() && listeners().all(|(_, id, _)| id != short(&container.id));
        (is_missing || container.has_lost_listener()) && processes::is_running(record, &container.id)
    };
    // Podman gives each namespace a new file. Without the old one, the container has been started again since.
    let lost: Vec<_> = record.containers.iter().map(|one| record.netns_path.exists() && is_lost(one)).collect();
    for (container, _) in record.containers.iter_mut().zip(&lost).filter(|(_, lost)| **lost) {
        container.unsupervised = Some(Unsupervised::LostListener);
        let name = if container.name.is_empty() { short(&container.id) } else { &container.name };
        error!("{name} has no network: {}", Unsupervised::LostListener.text());
    }
    lost.contains(&true)
}

/// Removes half-written records, and those of other `owners`, whose inode numbers may be other namespaces' by now.
/// Gives the full IDs of the records that stay, by short ID.
fn remove_stale_files(paths: &Paths, owners: &BTreeMap<String, StoredFds>) -> BTreeMap<String, String> {
    let mut full_ids = BTreeMap::new();
    for file in std::fs::read_dir(paths.records()).into_iter().flatten().flatten() {
        let name = file.file_name();
        match name.to_str().and_then(|name| name.strip_suffix(".json")).filter(|id| owners.contains_key(short(id))) {
            Some(id) => _ = full_ids.insert(short(id).to_owned(), id.to_owned()),
            None => _ = std::fs::remove_file(file.path()),
        }
    }
    full_ids
}

/// Never gives up: resuming fails only for want of descriptors, memory or threads, which passes.
async fn retry(registry: SharedRegistry, record: Record, mut stored: StoredFds) {
    let mut pause = FIRST_RETRY;
    loop {
        tokio::time::sleep(pause).await;
        let mut registry = registry.lock();
        let resumed = registry.resume(&record, &mut stored).map(|()| registry.reload_policies());
        if resumed.and_then(|()| registry.release(&record.owner, &mut stored)).is_ok() {
            return info!("container {:.12} is served again", record.owner);
        }
        pause = MAX_RETRY.min(2 * pause);
    }
}
