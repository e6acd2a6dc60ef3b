//! All clusters of this daemon: joining one for `podman network create`, and leaving it when the network has gone.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, io};

use bypassd_core::lease;
use bypassd_ipc::protocol::{JOIN_TIMEOUT, Join};
use bypassd_sys::lock;
use ipnet::IpNet;
use serde_json::Value;
use tokio::sync::{Notify, mpsc};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::fault::{Fault, Result};
use super::ledger::ConsulStore;
use super::member::{self, Member};
use super::resident::ContainerRecord;
use super::saved::Membership;
use super::{Handles, calls, catalog, claim, jitter, names, port, session, survey};
use crate::registry::SharedRegistry;
use crate::registry::definitions::Watcher;
use crate::shared::peers::Id;
use crate::shared::peers::ticket::Ticket;

/// Each has a name in systemd's store.
const MAX_CLUSTERS: usize = 64;
/// How long Podman may take from the plugin's answer until it has stored the network.
const STORING: Duration = Duration::from_secs(10);
/// How long a `network create` waits for earlier leases to be given back.
const LEAVING: Duration = Duration::from_secs(5);

struct Running {
    member: Arc<Member>,
    since: Instant,
    /// They end when this is dropped.
    _tasks: JoinSet<()>,
}

pub struct Clusters {
    registry: SharedRegistry,
    handles: Handles,
    /// By network ID.
    running: Mutex<BTreeMap<String, Running>>,
    /// With the network's name.
    leaving: Mutex<Vec<(String, JoinHandle<()>)>>,
    joining: tokio::sync::Mutex<()>,
    joined: Notify,
}

/// Whether Podman has the network. `None` if that cannot be told, as while it rewrites the file.
fn is_stored(saved: &Membership) -> Option<bool> {
    match fs::read(&saved.definition) {
        Ok(json) => Some(serde_json::from_slice::<Value>(&json).ok()?["id"].as_str()? == saved.network_id),
        Err(error) => (error.kind() == io::ErrorKind::NotFound).then_some(false),
    }
}

/// Tries until Consul has answered, which may be under a later daemon.
async fn give_back(mut saved: Membership) {
    let started = Instant::now();
    while saved.generation.is_some() {
        let released = async {
            saved.access.refresh().map_err(Fault::Other)?;
            claim::release(&saved, &ConsulStore::open(saved.access.clone(), &saved.network)?).await
        };
        match released.await {
            Ok(()) => break,
            Err(Fault::Unreachable(_)) => {}
            Err(fault) => {
                let (network, id) = (&saved.network, saved.id);
                warn!(
                    "network {network}: {fault}. Free its lease with `consul kv delete bypassd/{network}/nodes/{id}`"
                );
                break;
            }
        }
        sleep(jitter((started.elapsed() / 20).clamp(Duration::from_secs(1), Duration::from_secs(300)))).await;
    }
    saved.erase();
}

/// The memberships that an earlier daemon has left.
#[derive(Default)]
pub struct Recalled {
    members: Vec<(Arc<Member>, mpsc::Receiver<Ticket>)>,
    ended: Vec<Membership>,
}

/// Puts their tables in place. That must come before any supervisor starts: a `connect` may be waiting for it.
pub fn recall(handles: &Handles) -> Recalled {
    let mut recalled = Recalled::default();
    for saved in Membership::all() {
        let removed = saved.confirmed && is_stored(&saved) == Some(false);
        // With no generation, its `network create` has not got as far as a lease.
        if saved.leaving || removed || saved.generation.is_none() {
            recalled.ended.push(saved);
            continue;
        }
        let network = saved.network.clone();
        match Member::new(saved, handles) {
            Ok((member, notices)) => {
                member.tolerate(member.state().saved.save());
                member.spread(&member.state());
                recalled.members.push((member, notices));
            }
            Err(error) => warn!("network {network} reaches no other host until the daemon is restarted: {error}"),
        }
    }
    recalled
}

impl Clusters {
    /// Goes on where an earlier daemon has left off, with the node ports that it has stored.
    pub fn start(
        registry: SharedRegistry,
        handles: Handles,
        recalled: Recalled,
        mut ports: BTreeMap<Id, OwnedFd>,
    ) -> Arc<Self> {
        let (running, leaving, joining, joined) = Default::default();
        let clusters = Arc::new(Self { registry, handles, running, leaving, joining, joined });
        recalled.ended.into_iter().for_each(|saved| clusters.leave(saved));
        for (member, notices) in recalled.members {
            clusters.run(Arc::clone(&member), notices);
            // If this fails, the session tries again and says why.
            let _ = member.open_port(ports.remove(&member.id).map(Into::into));
            member.spread(&member.state());
        }
        ports.into_iter().for_each(|(id, listener)| port::close(id, &listener.into()));
        tokio::spawn(Arc::clone(&clusters).follow_registry());
        tokio::spawn(Arc::clone(&clusters).follow_definitions());
        clusters
    }

    fn run(&self, member: Arc<Member>, notices: mpsc::Receiver<Ticket>) {
        self.house(&member);
        let mut tasks = JoinSet::new();
        tasks.spawn(session::run(Arc::clone(&member)));
        tasks.spawn(survey::follow(Arc::clone(&member)));
        tasks.spawn(names::follow(Arc::clone(&member)));
        tasks.spawn(calls::exchange_notices(Arc::clone(&member), notices));
        let running = Running { member, since: Instant::now(), _tasks: tasks };
        lock(&self.running).insert(running.member.network_id.clone(), running);
    }

    fn members(&self) -> Vec<Arc<Member>> {
        lock(&self.running).values().map(|running| Arc::clone(&running.member)).collect()
    }

    fn leave(&self, mut saved: Membership) {
        saved.leaving = true;
        // Unsaved, it is found out again from the missing definition.
        let _ = saved.save();
        let _ = fs::remove_dir_all(member::notes(&self.handles.paths, saved.id));
        let mut leaving = lock(&self.leaving);
        leaving.retain(|(_, task)| !task.is_finished());
        leaving.push((saved.network.clone(), tokio::spawn(give_back(saved))));
    }

    fn retire(&self, member: &Member) {
        lock(&self.running).remove(&member.network_id);
        member.retire();
        self.leave(member.state().saved.clone());
    }

    /// Leaves the clusters whose networks have gone. `overdue` says whether one that was never seen counts as gone.
    fn review(&self, overdue: impl Fn(&Running) -> bool) {
        let all: Vec<_> =
            lock(&self.running).values().map(|found| (Arc::clone(&found.member), overdue(found))).collect();
        for (member, overdue) in all {
            let mut state = member.state();
            match is_stored(&state.saved) {
                Some(true) => member.tolerate(member.amend(&mut state, |saved| saved.confirmed = true)),
                Some(false) if state.saved.confirmed || overdue => {
                    info!("network {} is gone: giving back {}", member.network, lease::list(&state.saved.subnets));
                    drop(state);
                    self.retire(&member);
                }
                _ => {}
            }
        }
    }

    /// Gives this node's subnets.
    pub async fn join(&self, join: Join) -> Result<Vec<IpNet>> {
        let _alone = self.joining.lock().await;
        // Podman creates one network at a time, so an earlier one of this name that it has not stored has failed.
        self.review(|earlier| earlier.member.network == join.network);
        let earlier: Vec<_> = lock(&self.leaving).extract_if(.., |(network, _)| *network == join.network).collect();
        let _ = timeout(LEAVING, async {
            for (_, task) in earlier {
                let _ = task.await;
            }
        })
        .await;
        if lock(&self.running).len() >= MAX_CLUSTERS {
            return Err(Fault::Other(format!("this user has {MAX_CLUSTERS} multinode networks already; remove one")));
        }
        let (member, notices) = Member::new(Membership::new(join), &self.handles)?;
        let steps = async {
            let ledger = member.ledger()?;
            member.open_port(None)?;
            session::begin(&member, &ledger).await?;
            catalog::try_out(&member, &ledger).await
        };
        let late = |_| Fault::Unreachable("Consul is too slow to give a lease; see its log, and try again".into());
        let outcome = timeout(JOIN_TIMEOUT - 2 * LEAVING, steps).await.map_err(late).and_then(|outcome| outcome);
        outcome.inspect_err(|_| self.retire(&member))?;
        member.stand(Ok(()));
        let Membership { subnets, address, .. } = member.state().saved.clone();
        info!("network {}: leased {}; other nodes connect to {address}", member.network, lease::list(&subnets));
        self.run(member, notices);
        self.joined.notify_one();
        Ok(subnets)
    }

    /// Lets a network's new container resolve names from its first moment. Gives `false` if this is not a member.
    pub fn welcome(&self, network_id: &str) -> bool {
        let member = self.members().into_iter().find(|member| member.network_id == network_id);
        member.inspect(|member| self.house(member)).map(|member| names::refresh(&member)).is_some()
    }

    /// A program in this namespace is about to listen.
    pub fn stir(&self, owner: &str) {
        self.members().iter().for_each(|member| member.stir(owner));
    }

    /// Callers wait in the node ports' backlogs for the next daemon.
    pub fn pause(&self) {
        std::mem::take(&mut *lock(&self.running)).values().for_each(|running| running.member.pause_port());
    }

    fn house(&self, member: &Member) {
        let registry = self.registry.lock();
        let found = registry.attached().filter_map(|(record, namespace)| {
            let attachment = record.attachments.iter().find(|found| found.network.id == member.network_id)?;
            Some((ContainerRecord::new(record, attachment), namespace))
        });
        member.house(found.collect());
    }

    async fn follow_registry(self: Arc<Self>) {
        let mut changes = self.registry.lock().subscribe();
        loop {
            self.members().iter().for_each(|member| self.house(member));
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    /// Podman tells a plugin nothing when it removes a network.
    async fn follow_definitions(self: Arc<Self>) {
        loop {
            while lock(&self.running).is_empty() {
                self.joined.notified().await;
            }
            let mut watcher = Watcher::new();
            while !lock(&self.running).is_empty() {
                let directory = |member: &Arc<Member>| Some(member.state().saved.definition.parent()?.to_owned());
                watcher.read(self.members().iter().filter_map(directory).collect());
                self.review(|running| running.since.elapsed() >= STORING);
                tokio::select! {
                    () = watcher.changed() => {}
                    () = self.joined.notified() => {}
                    // Also for a user who has run out of inotify instances.
                    () = sleep(STORING / 2) => {}
                }
            }
        }
    }
}
