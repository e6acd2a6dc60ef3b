//! The status that the D-Bus and varlink servers show, and the tasks that keep it current. None of the tasks wakes
//! while nothing happens.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bypassd_core::policy::Local;
use bypassd_dbus::{Container, Error, Network, Status};
use bypassd_ipc::files::usual_network_directory;
use bypassd_ipc::sockmap;
use bypassd_sys::lock;
use tokio::sync::{Notify, watch};

use super::phases::Phases;
use super::{cluster, names, status};
use crate::cluster::Clusters;
use crate::registry::definitions::{Definitions, Watcher};
use crate::registry::helpers::Helpers;
use crate::registry::{Registry, SharedRegistry};

/// How often counters that keep moving are published, and the longest that a change waits.
const INTERVAL: Duration = Duration::from_secs(1);
/// Building the status takes time for each container, so changes are gathered for this long for each.
const INTERVAL_PER_CONTAINER: Duration = Duration::from_millis(10);
/// How often a cluster that keeps changing is published.
const CLUSTER_INTERVAL: Duration = Duration::from_millis(250);
const SOCKMAP_INTERVAL: Duration = Duration::from_secs(2);

/// What the status needs besides the registry and the clusters.
#[derive(Default)]
struct Cache {
    definitions: Definitions,
    /// Why the sockmap helper would join nothing, when it was last asked.
    sockmap_problem: Option<String>,
    /// By container ID.
    names: HashMap<String, String>,
    /// Counts the changes of all clusters.
    revision: u64,
    phases: Phases,
}

pub(crate) struct Model {
    registry: SharedRegistry,
    helpers: Arc<Helpers>,
    clusters: Arc<Clusters>,
    activity: Notify,
    cache: Mutex<Cache>,
    published: watch::Sender<Arc<Status>>,
}

impl Model {
    pub(crate) fn start(registry: SharedRegistry, helpers: Arc<Helpers>, clusters: Arc<Clusters>) -> Arc<Self> {
        let (activity, cache, published) = Default::default();
        let model = Arc::new(Self { registry, helpers, clusters, activity, cache, published });
        let (mut network_watcher, mut name_watcher) = (Watcher::new(), Watcher::new());
        model.read_definitions(&mut network_watcher);
        model.read_names(&mut name_watcher);
        model.registry().restore_modes(&model.cache().definitions);
        model.publish();
        tokio::spawn(Arc::clone(&model).follow_changes(network_watcher, name_watcher));
        tokio::spawn(Arc::clone(&model).follow_counts());
        tokio::spawn(Arc::clone(&model).follow_clusters());
        tokio::spawn(Arc::clone(&model).follow_sockmap_helper());
        model
    }

    /// Drop the guard before calling another method: most of them take this lock.
    pub(crate) fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock()
    }

    pub(crate) fn helpers(&self) -> &Helpers {
        &self.helpers
    }

    pub(crate) fn clusters(&self) -> &Clusters {
        &self.clusters
    }

    /// The status has changed, or a client is watching traffic. Only then is the sockmap helper asked.
    pub(crate) fn note_activity(&self) {
        self.activity.notify_one();
    }

    /// The status at this moment, which may be ahead of what subscribers have been told.
    pub(crate) fn status(&self) -> Status {
        let (registry, cache) = (self.registry(), &mut *self.cache());
        let mut status = status::describe(&registry, &cache.definitions, &cache.names, &mut cache.phases);
        drop(registry);
        cluster::describe(&mut status, &self.clusters.status().reports(), cache.revision);
        cache.sockmap_problem.as_ref().inspect(|why| status::describe_sockmap_fallback(&mut status, why));
        status
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Arc<Status>> {
        self.published.subscribe()
    }

    /// Sends the status to subscribers if it has changed, and gives whether it has.
    pub(crate) fn publish(&self) -> bool {
        let status = Arc::new(self.status());
        let changed = self.published.send_if_modified(|old| std::mem::replace(old, Arc::clone(&status)) != status);
        if changed {
            self.note_activity();
        }
        changed
    }

    pub(crate) fn network(&self, name: &str) -> Result<Network, Error> {
        find(self.status().networks, "bypass network", name, |network| [&network.name, &network.id])?.ok_or_else(|| {
            Error::NoSuchNetwork(format!("{name:?} is not a bypass network; `bypassctl status` lists them"))
        })
    }

    /// The networks as Podman has stored them.
    pub(crate) fn stored_networks(&self) -> Vec<bypassd_core::record::Network> {
        self.cache().definitions.networks.iter().map(|found| found.network.clone()).collect()
    }

    pub(crate) fn container(&self, name: &str) -> Result<Container, Error> {
        find(self.status().containers, "container", name, |container| [&container.name, &container.id])?
            .ok_or_else(|| no_such_container(name))
    }

    /// Finds out whether `local=sockmap` is in effect. Nothing announces that the helper has come or gone.
    pub(crate) async fn check_sockmap_helper(&self) {
        if !self.cache().definitions.networks.iter().any(|found| found.network.options.local == Local::Sockmap) {
            return;
        }
        let Ok(answer) = tokio::task::spawn_blocking(sockmap::check).await else { return };
        let problem = answer.err().map(|error| error.to_string());
        let before = std::mem::replace(&mut self.cache().sockmap_problem, problem.clone());
        if before != problem {
            self.publish();
        }
    }

    /// Locked after the registry, if both are needed.
    fn cache(&self) -> MutexGuard<'_, Cache> {
        lock(&self.cache)
    }

    fn read_definitions(&self, network_watcher: &mut Watcher) {
        let directories = self.registry().settings().network_directories.clone();
        let definitions = network_watcher.read(directories);
        self.registry().forget_removed_networks(&definitions);
        self.registry().reload_policies();
        self.cache().definitions = definitions;
    }

    fn read_names(&self, name_watcher: &mut Watcher) {
        let networks = self.registry().settings().network_directories.clone();
        let networks = networks.into_iter().chain(usual_network_directory()).collect::<Vec<_>>();
        let directories = networks.iter().flat_map(|directory| names::directories(directory));
        name_watcher.watch_only(directories.clone().collect());
        self.cache().names = names::read(directories);
    }

    async fn follow_changes(self: Arc<Self>, mut network_watcher: Watcher, mut name_watcher: Watcher) {
        let mut changes = self.registry().subscribe();
        loop {
            if !network_watcher.covers(&self.registry().settings().network_directories) {
                self.read_definitions(&mut network_watcher);
                self.read_names(&mut name_watcher);
            }
            // Ask again, since the supervisor that took the last request may have ended without its report.
            self.registry().supervisors().report_next_count();
            self.publish();
            let containers = self.published.borrow().containers.len() as u32;
            tokio::time::sleep((INTERVAL_PER_CONTAINER * containers).min(INTERVAL)).await;
            let due = self.cache().phases.deadline();
            tokio::select! {
                _ = changes.changed() => {}
                () = network_watcher.changed() => self.read_definitions(&mut network_watcher),
                () = name_watcher.changed() => self.read_names(&mut name_watcher),
                () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now).into()), if due.is_some() => {}
            }
        }
    }

    async fn follow_clusters(self: Arc<Self>) {
        let mut changes = self.clusters.status().subscribe();
        loop {
            self.cache().revision += 1;
            self.publish();
            tokio::time::sleep(CLUSTER_INTERVAL).await;
            let _ = changes.changed().await;
        }
    }

    async fn follow_counts(self: Arc<Self>) {
        let counted = Arc::clone(self.registry().counted());
        loop {
            counted.notified().await;
            // A counter that moves just before the request for a report is seen by the `publish` after it.
            let mut moving = true;
            while moving {
                self.registry().supervisors().report_next_count();
                self.publish();
                tokio::time::sleep(INTERVAL).await;
                moving = self.publish();
            }
        }
    }

    /// An idle daemon asks nothing, so that the helper can sleep.
    async fn follow_sockmap_helper(self: Arc<Self>) {
        loop {
            self.activity.notified().await;
            self.check_sockmap_helper().await;
            tokio::time::sleep(SOCKMAP_INTERVAL).await;
        }
    }
}

pub(crate) fn no_such_container(name: &str) -> Error {
    Error::NoSuchContainer(format!(
        "no container {name:?} is running on a bypass network; `bypassctl status` lists them"
    ))
}

/// As in Podman, a name wins over the start of an ID. `keys` gives an item's name and ID.
pub(super) fn find<T>(
    items: Vec<T>,
    kind: &str,
    wanted: &str,
    keys: fn(&T) -> [&String; 2],
) -> Result<Option<T>, Error> {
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
