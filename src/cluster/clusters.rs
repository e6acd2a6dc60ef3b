//! All clusters of this daemon: joining one for `podman network create`, and leaving it when the network has gone.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, io};

use bypassd_core::lease::list;
use bypassd_core::policy::Mode;
use bypassd_ipc::protocol::{JOIN_TIMEOUT, Join};
use bypassd_sys::lock;
use ipnet::IpNet;
use serde_json::Value;
use tokio::sync::Notify;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::consul::store::ConsulStore;
use super::error::{Error, Result};
use super::member::{ContainerRecord, Member, State};
use super::port::{self, replay};
use super::saved::Membership;
use super::tasks::session::Session;
use super::tasks::{self, catalog, lease, names};
use super::tunnel::{self, Site};
use super::{ClusterStatus, Handles, jitter};
use crate::registry::SharedRegistry;
use crate::registry::definitions::Watcher;
use crate::shared::peers::Id;

/// Each cluster's node port takes an entry in systemd's descriptor store.
const MAX_CLUSTERS: usize = 64;
/// How long Podman may take from the plugin's answer until it has stored the network.
const STORE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a `network create` waits for earlier leases to be given back.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

struct Running {
    member: Arc<Member>,
    since: Instant,
    _tasks: JoinSet<()>,
}

pub(crate) struct Clusters {
    registry: SharedRegistry,
    handles: Handles,
    /// By network ID.
    running: Mutex<BTreeMap<String, Running>>,
    /// The tasks that are releasing a lease, each with its network's name.
    leaving: Mutex<Vec<(String, JoinHandle<()>)>>,
    joining: tokio::sync::Mutex<()>,
    joined: Notify,
}

/// Whether Podman has the network. `None` if that cannot be told, as while it rewrites the file.
fn is_stored(membership: &Membership) -> Option<bool> {
    match fs::read(&membership.definition) {
        Ok(json) => Some(serde_json::from_slice::<Value>(&json).ok()?["id"].as_str()? == membership.network_id),
        Err(error) => (error.kind() == io::ErrorKind::NotFound).then_some(false),
    }
}

/// Retries until Consul answers. The saved membership is deleted only then, so a later daemon can take over.
async fn release_lease(mut membership: Membership) {
    let started = Instant::now();
    while membership.generation.is_some() {
        let released = async {
            membership.access.refresh().map_err(Error::Other)?;
            lease::release(&membership, &ConsulStore::open(membership.access.clone(), &membership.network)?).await
        };
        match released.await {
            Ok(()) => break,
            Err(Error::Unreachable(_)) => {}
            Err(error) => {
                let (network, id) = (&membership.network, membership.id);
                warn!(
                    "network {network}: {error}. Free its lease with `consul kv delete bypassd/{network}/nodes/{id}`"
                );
                break;
            }
        }
        sleep(jitter((started.elapsed() / 20).clamp(Duration::from_secs(1), Duration::from_secs(300)))).await;
    }
    membership.delete();
}

/// The memberships that an earlier daemon has saved.
#[derive(Default)]
pub(crate) struct Restored {
    members: Vec<Arc<Member>>,
    ended: Vec<Membership>,
}

/// Loads the saved memberships and installs their tables. Call it before any supervisor starts: a trapped `connect`
/// may already be waiting.
pub(crate) fn restore(handles: &Handles) -> Restored {
    let mut restored = Restored::default();
    for membership in Membership::load_all() {
        let removed = membership.confirmed && is_stored(&membership) == Some(false);
        // With no generation, its `network create` has not got as far as a lease.
        if membership.leaving || removed || membership.generation.is_none() {
            restored.ended.push(membership);
            continue;
        }
        let network = membership.network.clone();
        match Member::new(membership, handles) {
            Ok(member) => {
                let state = member.state();
                state.warn_if_unsaved(state.membership().save());
                state.publish();
                restored.members.push(Arc::clone(&member));
            }
            Err(error) => warn!("network {network} reaches no other host until the daemon is restarted: {error}"),
        }
    }
    restored
}

impl Clusters {
    /// Resumes the memberships of an earlier daemon, with the node ports that it has left with systemd.
    pub(crate) fn start(
        registry: SharedRegistry,
        handles: Handles,
        restored: Restored,
        mut ports: BTreeMap<Id, OwnedFd>,
    ) -> Arc<Self> {
        let (running, leaving, joining, joined) = Default::default();
        let clusters = Arc::new(Self { registry, handles, running, leaving, joining, joined });
        restored.ended.into_iter().for_each(|membership| clusters.leave(membership));
        for member in restored.members {
            clusters.run(Arc::clone(&member));
            // If this fails, the session tries again and says why.
            let _ = member.state().open_port(ports.remove(&member.id).map(Into::into));
            member.state().publish();
        }
        ports.into_iter().for_each(|(id, listener)| port::close(id, &listener.into()));
        tokio::spawn(Arc::clone(&clusters).follow_registry());
        tokio::spawn(Arc::clone(&clusters).follow_definitions());
        clusters
    }

    fn run(&self, member: Arc<Member>) {
        self.sync_containers(&member);
        let running = Running { _tasks: tasks::spawn(&member), member, since: Instant::now() };
        lock(&self.running).insert(running.member.network_id.clone(), running);
    }

    pub(crate) fn member(&self, network_id: &str) -> Option<Arc<Member>> {
        lock(&self.running).get(network_id).map(|running| Arc::clone(&running.member))
    }

    pub(crate) fn status(&self) -> &ClusterStatus {
        &self.handles.status
    }

    pub(crate) fn members(&self) -> Vec<Arc<Member>> {
        lock(&self.running).values().map(|running| Arc::clone(&running.member)).collect()
    }

    fn leave(&self, mut membership: Membership) {
        membership.leaving = true;
        // If this fails, the next daemon sees that Podman's network file is missing, and leaves again.
        let _ = membership.save();
        let _ = fs::remove_dir_all(replay::directory(&self.handles.paths, membership.id));
        let mut leaving = lock(&self.leaving);
        leaving.retain(|(_, task)| !task.is_finished());
        leaving.push((membership.network.clone(), tokio::spawn(release_lease(membership))));
    }

    fn stop_and_leave(&self, state: &mut State) {
        lock(&self.running).remove(&state.membership().network_id).inspect(|running| running.member.tunnel.rest());
        state.close();
        self.leave(state.membership().clone());
    }

    /// Leaves the clusters whose networks have gone. `overdue` says whether one that Podman never stored counts too.
    fn leave_removed(&self, overdue: impl Fn(&Running) -> bool) {
        let all: Vec<_> =
            lock(&self.running).values().map(|found| (Arc::clone(&found.member), overdue(found))).collect();
        for (member, overdue) in all {
            let state = &mut *member.state();
            match is_stored(state.membership()) {
                Some(true) => state.update(|membership| membership.confirmed = true),
                Some(false) if state.membership().confirmed || overdue => {
                    info!("network {} is gone: giving back {}", member.network, list(&state.membership().subnets));
                    self.stop_and_leave(state);
                }
                _ => {}
            }
        }
    }

    /// Joins or founds the cluster of a new network, and gives this node's subnets.
    pub(crate) async fn join(&self, join: Join) -> Result<Vec<IpNet>> {
        let _one_at_a_time = self.joining.lock().await;
        // Podman creates one network at a time, so an earlier one of this name that it has not stored has failed.
        self.leave_removed(|earlier| earlier.member.network == join.network);
        let earlier: Vec<_> = lock(&self.leaving).extract_if(.., |(network, _)| *network == join.network).collect();
        let _ = timeout(RELEASE_TIMEOUT, async {
            for (_, task) in earlier {
                let _ = task.await;
            }
        })
        .await;
        if lock(&self.running).len() >= MAX_CLUSTERS {
            return Err(Error::Other(format!("this user has {MAX_CLUSTERS} multinode networks already; remove one")));
        }
        let member = Member::new(Membership::new(join), &self.handles)?;
        let steps = async {
            let store = member.state().open_store()?;
            member.state().open_port(None)?;
            Session::start(&member, &store).await?;
            catalog::check_permissions(&member, &store).await
        };
        let late = |_| Err(Error::Unreachable("Consul is too slow to give a lease; see its log, and try again".into()));
        let outcome = timeout(JOIN_TIMEOUT - 2 * RELEASE_TIMEOUT, steps).await.unwrap_or_else(late);
        outcome.inspect_err(|_| self.stop_and_leave(&mut member.state()))?;
        member.state().set_session_result(Ok(()));
        let Membership { subnets, address, .. } = member.state().membership().clone();
        info!("network {}: leased {}; other nodes connect to {address}", member.network, list(&subnets));
        self.run(member);
        self.joined.notify_one();
        Ok(subnets)
    }

    /// Lets a new container resolve other nodes' names and use the tunnel before it starts. Gives `false` if the network
    /// has no lease.
    pub(crate) async fn prepare(&self, network_id: &str) -> bool {
        let Some(member) = self.member(network_id) else { return false };
        self.sync_containers(&member);
        names::refresh(&member);
        // The tunnel's own task reports a failure, and tries again.
        let _ = tunnel::refresh(&member).await;
        true
    }

    /// A program in the namespace of `owner` is about to listen.
    pub(crate) fn note_listen(&self, owner: &str) {
        self.members().iter().for_each(|member| member.state().note_listen(owner));
    }

    /// Stops all tasks and node ports. Clients wait in the ports' backlogs for the next daemon.
    pub(crate) fn pause(&self) {
        std::mem::take(&mut *lock(&self.running)).values().for_each(|running| running.member.state().pause_port());
    }

    fn sync_containers(&self, member: &Member) {
        let registry = self.registry.lock();
        let (host_seals, mut site) = (registry.supervisors().seal().problem().is_none(), None);
        let lacks_routes = std::mem::take(&mut member.state().lacks_routes);
        let found = registry.namespaces().filter_map(|namespace| {
            let (record, [own_netns, _]) = (namespace.record(), &**namespace.netns_fds()?);
            let attachment = record.attachments.iter().find(|found| found.network.id == member.network_id)?;
            if lacks_routes && let Err(error) = tunnel::add_routes(own_netns, attachment) {
                warn!("only switched TCP of {} reaches other hosts until it is restarted: {error}", record.name);
            }
            if attachment.network.options.mode == Mode::Multinode {
                site = Some(Site { bridge: attachment.network.bridge.clone(), podman: namespace.podman_netns()? });
            }
            Some((ContainerRecord::new(record, attachment, host_seals), own_netns))
        });
        member.state().set_containers(found.collect());
        if member.tunnel.set_site(site) {
            member.signals.tunnel.notify_one();
        }
    }

    async fn follow_registry(self: Arc<Self>) {
        let mut changes = self.registry.lock().subscribe();
        loop {
            self.members().iter().for_each(|member| self.sync_containers(member));
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    /// Watches Podman's network files, because Podman does not call a plugin when it removes a network.
    async fn follow_definitions(self: Arc<Self>) {
        loop {
            while lock(&self.running).is_empty() {
                self.joined.notified().await;
            }
            let mut watcher = Watcher::new();
            while !lock(&self.running).is_empty() {
                let directory =
                    |member: &Arc<Member>| Some(member.state().membership().definition.parent()?.to_owned());
                watcher.read(self.members().iter().filter_map(directory).collect());
                self.leave_removed(|running| running.since.elapsed() >= STORE_TIMEOUT);
                tokio::select! {
                    () = watcher.changed() => {}
                    () = self.joined.notified() => {}
                    // Poll too, in case the user has run out of inotify instances.
                    () = sleep(STORE_TIMEOUT / 2) => {}
                }
            }
        }
    }
}
