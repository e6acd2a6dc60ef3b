//! Keeping this node and Consul in step, for as long as Consul answers, and starting over when it returns.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use tracing::warn;

use super::consul::{Pair, kv};
use super::fault::Result;
use super::ledger::{self, ConsulStore, LEFT, Snapshot};
use super::member::{Member, State};
use super::saved::Known;
use super::{catalog, claim, jitter, liveness};
use crate::shared::peers::Id;
use crate::shared::peers::node::{Health, Node};
use crate::shared::peers::table::Peer;

/// The cluster's, and earlier ones.
const MAX_SECRETS: usize = 4;
/// Between two tries to reach Consul. In a small cluster, jitter makes it 10 to 30 s.
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
/// A session that lasts this long ends a row of faults. An overloaded Consul lets a node begin, and refuses it next.
const STEADY: Duration = Duration::from_secs(5);

fn take_peer(member: &Member, state: &mut State, id: Id, pair: &Pair, generation: Id) {
    let (index, old) = (pair.modify_index, state.peers.get(&id));
    if old.is_some_and(|old| (old.generation, old.index) == (generation, index)) {
        return;
    }
    let peer = ledger::health(pair).and_then(|health| match Node::parse(&pair.value, &state.saved.ranges) {
        Ok(node) => Some(Arc::new(Peer::new(id, node, health))),
        Err(why) => {
            warn!("network {}: passing over Consul's key {}: {why}", member.network, pair.key);
            None
        }
    });
    if peer.is_some() || old.is_some() {
        member.learn(state, id, peer.map(|peer| Known { peer, generation, index }));
    }
}

/// Takes in the nodes whose IDs start with one of `starts`. Gives `false` if Consul has lost this node or its data.
fn take(member: &Member, snapshot: &Snapshot, starts: &[String]) -> bool {
    let state = &mut *member.state();
    let covers = |id: Id| starts.iter().any(|start| id.to_string().starts_with(start));
    let own = snapshot.nodes.get(&member.id).filter(|pair| pair.flags != LEFT);
    let Some(generation) = snapshot.generation().filter(|&found| Some(found) == state.saved.generation) else {
        return false;
    };
    if own.is_none() && covers(member.id) {
        return false;
    }
    if let Some(own) = own.filter(|own| own.modify_index > state.stored.0) {
        let node =
            Node::parse(&own.value, &state.saved.ranges).ok().filter(|_| ledger::health(own) == Some(Health::Up));
        state.stored = (own.modify_index, node);
        member.outdated.send_replace(());
    }
    let gone = state.peers.keys().copied().filter(|&id| !snapshot.nodes.contains_key(&id) && covers(id));
    for id in gone.collect::<Vec<_>>() {
        member.learn(state, id, None);
    }
    for (&id, pair) in snapshot.nodes.iter().filter(|(id, _)| **id != member.id) {
        take_peer(member, state, id, pair, generation);
    }
    member.spread(state);
    true
}

/// Makes sure of this node's lease, and takes in all that Consul holds.
pub async fn begin(member: &Member, ledger: &ConsulStore) -> Result<Snapshot> {
    let snapshot = claim::establish(member, ledger).await?;
    let mut state = member.state();
    state.stored = (0, None);
    let first = state.peers.is_empty();
    member.tolerate(member.amend(&mut state, |saved| {
        saved.generation = snapshot.generation();
        // Consul's secret wins. The old one stays in use with the nodes that have not heard yet.
        if let Some((secret, _)) = &snapshot.secret {
            saved.secrets.retain(|old| old != secret && !first);
            saved.secrets.insert(0, secret.clone());
            saved.secrets.truncate(MAX_SECRETS);
        }
    }));
    drop(state);
    take(member, &snapshot, &[String::new()]);
    Ok(snapshot)
}

/// Reads the nodes that the news name. Like the next two, it returns when it is time to start over.
async fn follow(member: &Member, ledger: &ConsulStore, first: Snapshot) -> Result<()> {
    let indexes = |snapshot: Snapshot| -> BTreeMap<_, _> {
        snapshot.news.into_iter().map(|(digit, (_, index))| (digit, index)).collect()
    };
    let (mut seen, mut after) = (indexes(first), None);
    loop {
        let latest = ledger.read("news/", after).await?;
        if seen.iter().any(|(digit, old)| latest.news.get(digit).is_none_or(|(_, index)| index < old)) {
            return Ok(());
        }
        let mut starts = Vec::new();
        for (digit, (news, index)) in &latest.news {
            let old = seen.get(digit).copied().unwrap_or(0);
            if *index != old {
                starts.push(news.node.filter(|_| news.after == old).map_or_else(|| digit.clone(), String::from));
            }
        }
        if starts.is_empty() && after.is_some() {
            // A proxy that does not block must not make this spin.
            sleep(Duration::from_millis(50)).await;
        } else if !starts.is_empty() && !take(member, &ledger.read_nodes(&starts).await?, &starts) {
            return Ok(());
        }
        (after, seen) = (Some(latest.index), indexes(latest));
    }
}

async fn follow_secret(ledger: &ConsulStore, known: Option<u64>) -> Result<()> {
    let mut after = known;
    loop {
        let latest = ledger.read("secret", after).await?;
        if latest.secret.map(|(_, index)| index) != known {
            return Ok(());
        }
        after = Some(latest.index);
        sleep(Duration::from_secs(1)).await;
    }
}

/// Writes this node's key whenever it differs from what it should be. That is also how it objects to being flagged.
async fn publish(member: &Member, ledger: &ConsulStore) -> Result<()> {
    let mut outdated = member.outdated.subscribe();
    loop {
        outdated.mark_unchanged();
        let (own, index, current, nodes) = {
            let state = member.state();
            let current = state.stored.1.as_ref().map(|stored| *stored == state.own.node);
            (Arc::clone(&state.own), state.stored.0, current, state.peers.len())
        };
        if current == Some(true) {
            let _ = outdated.changed().await;
            continue;
        }
        let write = kv::set(&ledger.node_key(member.id), &own.node.to_json(), 0, Some(index));
        match ledger.change(member.id, &[write]).await? {
            Ok(index) => {
                let stored = &mut member.state().stored;
                if index > stored.0 {
                    *stored = (index, Some(own.node.clone()));
                }
            }
            Err(_) => {
                let starts = [member.id.to_string()];
                let snapshot = ledger.read_nodes(&starts).await?;
                if !take(member, &snapshot, &starts) || member.state().stored.0 == index {
                    return Ok(());
                }
            }
        }
        if current.is_none() {
            member.recheck.notify_one();
        }
        // Every node reads each change, so in a large cluster one node's changes go out in fewer, larger steps.
        sleep(Duration::from_millis(10 + nodes as u64 + own.endpoints as u64 / 200)).await;
    }
}

/// `faults` counts the sessions in a row that have failed.
async fn session(member: &Member, faults: &mut u32) -> Result<()> {
    member.open_port(None)?;
    let ledger = member.ledger()?;
    let snapshot = begin(member, &ledger).await?;
    member.stand(Ok(()));
    let secret = snapshot.secret.as_ref().map(|(_, index)| *index);
    let snapshot = Snapshot { news: snapshot.news, ..Snapshot::default() };
    let begun = Instant::now();
    let ended = tokio::select! {
        ended = publish(member, &ledger) => ended,
        ended = follow(member, &ledger, snapshot) => ended,
        ended = follow_secret(&ledger, secret) => ended,
        ended = liveness::watch(member, &ledger) => ended,
        ended = catalog::mirror(member, &ledger) => ended,
    };
    if ended.is_ok() || begun.elapsed() >= STEADY {
        *faults = 0;
    }
    ended
}

/// Doubles with each fault in a row. It grows with the cluster, whose nodes start over at once and each read everything.
fn pause(faults: u32, nodes: usize) -> Duration {
    let own = match faults.checked_sub(1) {
        None => Duration::from_millis(100),
        Some(earlier) => Duration::from_secs(2_u64.saturating_pow(earlier)),
    };
    own.min(LONGEST_PAUSE) + Duration::from_millis(20 * nodes as u64)
}

pub async fn run(member: Arc<Member>) {
    let mut faults = 0;
    loop {
        if let Err(fault) = session(&member, &mut faults).await {
            member.stand(Err(fault));
            faults = faults.saturating_add(1);
        }
        let nodes = member.state().peers.len();
        sleep(jitter(pause(faults, nodes))).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_up_to_a_limit_and_grows_with_the_cluster() {
        let pauses = [0, 1, 2, 3, 5, 6, u32::MAX].map(|faults| pause(faults, 0).as_millis());
        assert_eq!(pauses, [100, 1000, 2000, 4000, 16_000, 20_000, 20_000]);
        assert_eq!(pause(1, 1000), Duration::from_secs(21));
    }
}
