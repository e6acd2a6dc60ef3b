//! The state that both servers show, and the tasks that keep it current. None wakes while nothing happens.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bypassd_dbus::{Container, Error, Network, Status};
use bypassd_ipc::files::usual_network_directory;
use bypassd_sys::lock;
use tokio::sync::{Notify, watch};

use super::status::{self, Memory};
use super::traffic::Meter;
use super::{cluster, names, sockmap};
use crate::cluster::ClusterStatus;
use crate::registry::SharedRegistry;
use crate::registry::definitions::{Definitions, Watcher};
use crate::supervisor;

/// How often counts that keep moving are published.
const PACE: Duration = Duration::from_secs(1);
/// Describing takes time for each container, so changes are gathered for this long for each.
const CONTAINER_PACE: Duration = Duration::from_millis(2);
/// How often a cluster that keeps changing is.
const CLUSTER_PACE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Known {
    pub definitions: Definitions,
    /// Why the sockmap helper would join nothing, when it was last asked.
    pub sockmap_lack: Option<String>,
    /// By container ID.
    names: HashMap<String, String>,
    /// Counts the changes of all clusters.
    revision: u64,
    memory: Memory,
}

pub struct Model {
    pub registry: SharedRegistry,
    pub clusters: ClusterStatus,
    pub supervisors: Arc<supervisor::Context>,
    pub meter: tokio::sync::Mutex<Meter>,
    /// There is news, or somebody is watching.
    pub stirred: Notify,
    known: Mutex<Known>,
    published: watch::Sender<Arc<Status>>,
}

impl Model {
    pub fn start(registry: SharedRegistry, clusters: ClusterStatus) -> Arc<Self> {
        let (meter, stirred, known, published) = Default::default();
        let supervisors = Arc::clone(&registry.lock().supervisors);
        let model = Arc::new(Self { registry, clusters, supervisors, meter, stirred, known, published });
        let mut watcher = Watcher::new();
        model.read_definitions(&mut watcher);
        let mut lists = Watcher::new();
        model.read_names(&mut lists);
        model.restore_modes();
        model.publish();
        tokio::spawn(Arc::clone(&model).follow_changes(watcher, lists));
        tokio::spawn(Arc::clone(&model).follow_counts());
        tokio::spawn(Arc::clone(&model).follow_clusters());
        tokio::spawn(Arc::clone(&model).follow_sockmap_helper());
        model
    }

    /// Taken after the registry's lock, if both are needed.
    pub fn known(&self) -> MutexGuard<'_, Known> {
        lock(&self.known)
    }

    /// As of this moment, and so perhaps ahead of what subscribers have been told.
    pub fn status(&self) -> Status {
        let registry = self.registry.lock();
        let known = &mut *self.known();
        let mut status = status::describe(&registry, &known.definitions, &known.names, &mut known.memory);
        drop(registry);
        cluster::describe(&mut status, &self.clusters, known.revision);
        sockmap::describe(&mut status, known.sockmap_lack.as_deref());
        status
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Status>> {
        self.published.subscribe()
    }

    /// Gives whether there was news.
    pub fn publish(&self) -> bool {
        let status = Arc::new(self.status());
        let news = self.published.send_if_modified(|old| std::mem::replace(old, Arc::clone(&status)) != status);
        if news {
            self.stirred.notify_one();
        }
        news
    }

    pub fn network(&self, name: &str) -> Result<Network, Error> {
        find(self.status().networks, "bypass network", name, |network| [&network.name, &network.id])?.ok_or_else(|| {
            Error::NoSuchNetwork(format!("{name:?} is not a bypass network; `bypassctl status` lists them"))
        })
    }

    pub fn container(&self, name: &str) -> Result<Container, Error> {
        find(self.status().containers, "container", name, |container| [&container.name, &container.id])?
            .ok_or_else(|| no_such_container(name))
    }

    fn read_definitions(&self, watcher: &mut Watcher) {
        let directories = self.registry.lock().settings.values().network_directories.clone();
        let definitions = watcher.read(directories);
        self.known().definitions = definitions;
        self.forget_removed_networks();
    }

    fn read_names(&self, lists: &mut Watcher) {
        let networks = self.registry.lock().settings.values().network_directories.clone();
        let networks = networks.into_iter().chain(usual_network_directory()).collect::<Vec<_>>();
        let directories = networks.iter().flat_map(|directory| names::directories(directory));
        lists.watch_only(directories.clone().collect());
        self.known().names = names::read(directories);
    }

    async fn follow_changes(self: Arc<Self>, mut watcher: Watcher, mut lists: Watcher) {
        let mut changes = self.registry.lock().changed.subscribe();
        loop {
            if !watcher.covers(&self.registry.lock().settings.values().network_directories) {
                self.read_definitions(&mut watcher);
                self.read_names(&mut lists);
            }
            // The last report may have been lost with its supervisor.
            self.supervisors.report_next_count();
            self.publish();
            let containers = self.published.borrow().containers.len() as u32;
            tokio::time::sleep((CONTAINER_PACE * containers).min(PACE)).await;
            let due = self.known().memory.next_verdict();
            tokio::select! {
                _ = changes.changed() => {}
                () = watcher.changed() => self.read_definitions(&mut watcher),
                () = lists.changed() => self.read_names(&mut lists),
                () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now).into()), if due.is_some() => {}
            }
        }
    }

    async fn follow_clusters(self: Arc<Self>) {
        let mut changes = self.clusters.changes();
        loop {
            self.known().revision += 1;
            self.publish();
            tokio::time::sleep(CLUSTER_PACE).await;
            changes.changed().await;
        }
    }

    async fn follow_counts(self: Arc<Self>) {
        let counted = Arc::clone(&self.registry.lock().counted);
        loop {
            counted.notified().await;
            // A count that races with the request for a report is caught by the look that follows it.
            let mut moving = true;
            while moving {
                self.supervisors.report_next_count();
                self.publish();
                tokio::time::sleep(PACE).await;
                moving = self.publish();
            }
        }
    }
}

pub fn no_such_container(name: &str) -> Error {
    Error::NoSuchContainer(format!(
        "no container {name:?} is running on a bypass network; `bypassctl status` lists them"
    ))
}

/// As in Podman, a name wins over the start of an ID. `keys` gives an item's name and ID.
fn find<T>(items: Vec<T>, kind: &str, wanted: &str, keys: fn(&T) -> [&String; 2]) -> Result<Option<T>, Error> {
    let (named, others): (Vec<_>, Vec<_>) = items.into_iter().partition(|item| keys(item)[0] == wanted);
    let mut found = match named.is_empty() {
        true => others.into_iter().filter(|item| keys(item)[1].starts_with(wanted)).collect(),
        false => named,
    };
    match found.len() {
        _ if wanted.is_empty() => Ok(None),
        0 | 1 => Ok(found.pop()),
        count => Err(Error::InvalidArgument(format!("{wanted:?} fits {count} {kind}s; give more of the ID"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_wins_and_a_prefix_must_be_unique() {
        let items = [["ab", "cd12"], ["web", "ab34"], ["db", "cd56"]].map(|keys| keys.map(String::from));
        let id = |wanted| find(items.to_vec(), "thing", wanted, <[_; 2]>::each_ref).map(|item| item.map(|[_, id]| id));
        assert_eq!(
            [id("ab"), id("ab3"), id("x"), id("")].map(Result::unwrap),
            [Some("cd12".into()), Some("ab34".into()), None, None]
        );
        assert!(matches!(id("cd"), Err(Error::InvalidArgument(_))));
    }
}
