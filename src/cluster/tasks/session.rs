//! A session with Consul: takes the lease, then writes this node's record and follows the other nodes' until something
//! fails or Consul has lost data. Then a new session starts over.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bypassd_sys::lock;
use tokio::sync::Notify;
use tokio::time::sleep;
use tracing::warn;

use super::{catalog, lease, liveness};
use crate::cluster::consul::store::{self, ChangeMarker, ConsulStore, LEFT, Snapshot};
use crate::cluster::consul::{Entry, kv};
use crate::cluster::error::Result;
use crate::cluster::jitter;
use crate::cluster::member::{Member, State};
use crate::cluster::saved::KnownPeer;
use crate::shared::peers::node::{Health, Node};
use crate::shared::peers::{Id, Peer};

/// The cluster's secret and earlier ones together.
const MAX_SECRETS: usize = 4;
/// The longest pause between two sessions. In a small cluster, jitter makes it 10 to 30 s.
const MAX_BACKOFF: Duration = Duration::from_secs(20);
/// Only a session that lasts this long resets the backoff: an overloaded Consul lets one start, and then refuses it.
const STABLE_AFTER: Duration = Duration::from_secs(5);

/// This node's key in Consul, as last read or written.
#[derive(Default)]
struct OwnKey {
    index: u64,
    /// `None` if another node has flagged the key, or if it is damaged.
    node: Option<Node>,
}

pub(crate) struct Session<'a> {
    member: &'a Member,
    store: &'a ConsulStore,
    own_key: Mutex<OwnKey>,
    /// A node that has flagged this one may have changed its check in the catalog too.
    reread_catalog: Notify,
}

fn apply_peer(state: &mut State, id: Id, entry: &Entry, generation: Id) {
    let (index, old, membership) = (entry.modify_index, state.peers().get(&id), state.membership());
    if old.is_some_and(|old| (old.generation, old.index) == (generation, index)) {
        return;
    }
    let peer = store::health(entry).and_then(|health| {
        let warn =
            |why: &String| warn!("network {}: passing over Consul's key {}: {why}", membership.network, entry.key);
        let check = |node: Node| match membership.encrypt && node.keys.is_none() {
            true => Err("its node cannot encrypt; upgrade bypassd there".into()),
            false => Ok(node),
        };
        Some(Arc::new(Peer::new(
            id,
            Node::parse(&entry.value, &membership.ranges).and_then(check).inspect_err(warn).ok()?,
            health,
        )))
    });
    if peer.is_some() || old.is_some() {
        state.set_peer(id, peer.map(|peer| KnownPeer { peer, generation, index }));
    }
}

impl<'a> Session<'a> {
    /// Makes sure of this node's lease, and applies all that Consul holds. Also gives those keys.
    pub(crate) async fn start(member: &'a Member, store: &'a ConsulStore) -> Result<(Self, Snapshot)> {
        let snapshot = lease::establish(member, store).await?;
        let alone = member.state().peers().is_empty();
        member.state().update(|membership| {
            membership.generation = snapshot.generation();
            // Consul's secret goes first. Earlier ones stay in use with the nodes that have not read it yet.
            if let Some((secret, _)) = &snapshot.secret {
                membership.secrets.retain(|old| old != secret && !alone);
                membership.secrets.insert(0, secret.clone());
                membership.secrets.truncate(MAX_SECRETS);
            }
        });
        let session = Self { member, store, own_key: Mutex::default(), reread_catalog: Notify::new() };
        session.apply(&snapshot, &[String::new()]);
        Ok((session, snapshot))
    }

    /// Applies a read of the nodes with these ID prefixes. Gives `false` if Consul has lost this node or all its data.
    fn apply(&self, snapshot: &Snapshot, prefixes: &[String]) -> bool {
        let (own_id, state, own_key) = (self.member.id, &mut *self.member.state(), &mut *lock(&self.own_key));
        let was_read = |id: Id| prefixes.iter().any(|prefix| id.to_string().starts_with(prefix));
        let own = snapshot.nodes.get(&own_id).filter(|entry| entry.flags != LEFT);
        let generation = snapshot.generation().filter(|&found| Some(found) == state.membership().generation);
        let Some(generation) = generation.filter(|_| own.is_some() || !was_read(own_id)) else { return false };
        if let Some(own) = own.filter(|own| own.modify_index > own_key.index) {
            let node = Node::parse(&own.value, &state.membership().ranges).ok();
            if store::health(own) != Some(Health::Up) {
                state.reach().note_own_flag(Instant::now());
            }
            *own_key =
                OwnKey { index: own.modify_index, node: node.filter(|_| store::health(own) == Some(Health::Up)) };
            self.member.signals.own_record.send_replace(());
        }
        let gone = state.peers().keys().copied().filter(|&id| !snapshot.nodes.contains_key(&id) && was_read(id));
        for id in gone.collect::<Vec<_>>() {
            state.set_peer(id, None);
        }
        for (&id, entry) in snapshot.nodes.iter().filter(|(id, _)| **id != own_id) {
            apply_peer(state, id, entry, generation);
        }
        state.publish();
        true
    }

    async fn read_nodes(&self, prefixes: &[String]) -> Result<bool> {
        Ok(self.apply(&self.store.read_nodes(prefixes).await?, prefixes))
    }

    /// Watches the change markers, and reads the nodes that they name. Returns if Consul has lost data.
    async fn follow_nodes(&self, mut seen: BTreeMap<String, (ChangeMarker, u64)>) -> Result<()> {
        let mut after = None;
        loop {
            let latest = self.store.read("news/", after).await?;
            if seen.iter().any(|(digit, (_, old))| latest.markers.get(digit).is_none_or(|(_, index)| index < old)) {
                return Ok(());
            }
            let mut changed = Vec::new();
            for (digit, (marker, index)) in &latest.markers {
                let old = seen.get(digit).map_or(0, |(_, old)| *old);
                if *index != old {
                    changed
                        .push(marker.node.filter(|_| marker.after == old).map_or_else(|| digit.clone(), String::from));
                }
            }
            if changed.is_empty() && after.is_some() {
                // A proxy that does not block must not make this spin.
                sleep(Duration::from_millis(50)).await;
            } else if !changed.is_empty() && !self.read_nodes(&changed).await? {
                return Ok(());
            }
            (after, seen) = (Some(latest.index), latest.markers);
        }
    }

    /// Returns when the secret's index is no longer `known`.
    async fn follow_secret(&self, known: Option<u64>) -> Result<()> {
        let mut after = known;
        loop {
            let latest = self.store.read("secret", after).await?;
            if latest.secret.map(|(_, index)| index) != known {
                return Ok(());
            }
            after = Some(latest.index);
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Writes this node's key whenever it is out of date, which also clears a flag. Returns if Consul has lost data.
    async fn write_own_key(&self) -> Result<()> {
        let (id, mut changes) = (self.member.id, self.member.signals.own_record.subscribe());
        loop {
            changes.mark_unchanged();
            let (own, index) = (self.member.state().own(), lock(&self.own_key).index);
            let current = lock(&self.own_key).node.as_ref().map(|stored| *stored == own.node);
            if current == Some(true) {
                self.member.state().note_keys_known();
                let _ = changes.changed().await;
                continue;
            }
            let nodes = self.member.state().peers().len();
            let write = kv::set(&self.store.node_key(id), &own.node.to_json(), 0, Some(index));
            if let Ok(index) = self.store.change_node(id, &[write]).await? {
                let own_key = &mut *lock(&self.own_key);
                if index > own_key.index {
                    *own_key = OwnKey { index, node: Some(own.node.clone()) };
                }
            } else if !self.read_nodes(&[id.to_string()]).await? || lock(&self.own_key).index == index {
                return Ok(());
            }
            if current.is_none() {
                self.reread_catalog.notify_one();
            }
            // Every node reads each change, so in a large cluster one node's changes go out in fewer, larger steps.
            sleep(Duration::from_millis(10 + nodes as u64 + own.endpoints as u64 / 200)).await;
        }
    }
}

/// `failures` counts the sessions in a row that have failed.
async fn run_once(member: &Member, failures: &mut u32) -> Result<()> {
    member.state().open_port(None)?;
    let store = member.state().open_store()?;
    let (session, Snapshot { markers, secret, .. }) = Session::start(member, &store).await?;
    member.state().set_session_result(Ok(()));
    let started = Instant::now();
    let ended = tokio::select! {
        ended = session.write_own_key() => ended,
        ended = session.follow_nodes(markers) => ended,
        ended = session.follow_secret(secret.map(|(_, index)| index)) => ended,
        ended = liveness::run(member, &store) => ended,
        ended = catalog::run(member, &store, &session.reread_catalog) => ended,
    };
    if ended.is_ok() || started.elapsed() >= STABLE_AFTER {
        *failures = 0;
    }
    ended
}

/// Doubles with each failure in a row. It also grows with the cluster, whose nodes all start over and read every key.
fn backoff(failures: u32, nodes: usize) -> Duration {
    let own = match failures.checked_sub(1) {
        None => Duration::from_millis(100),
        Some(earlier) => Duration::from_secs(2_u64.saturating_pow(earlier)),
    };
    own.min(MAX_BACKOFF) + Duration::from_millis(20 * nodes as u64)
}

pub(crate) async fn run(member: Arc<Member>) {
    let mut failures = 0;
    loop {
        if let Err(error) = run_once(&member, &mut failures).await {
            member.state().set_session_result(Err(error));
            failures = failures.saturating_add(1);
        }
        let nodes = member.state().peers().len();
        sleep(jitter(backoff(failures, nodes))).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_backoff_doubles_up_to_a_limit_and_grows_with_the_cluster() {
        let pauses = [0, 1, 2, 3, 5, 6, u32::MAX].map(|failures| backoff(failures, 0).as_millis());
        assert_eq!(pauses, [100, 1000, 2000, 4000, 16_000, 20_000, 20_000]);
        assert_eq!(backoff(1, 1000), Duration::from_secs(21));
    }
}
