//! Detects dead nodes. Each node pings the next few in the order of their IDs, which puts no load on Consul.
//!
//! A silent node is flagged as suspect in Consul, and as down unless it clears that flag. So a node stays in use
//! while it reaches either its peers or Consul, and nothing is flagged while Consul is down.

use std::collections::BTreeMap;

use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};

use super::catalog;
use super::notices::{TIMEOUT, send};
use crate::cluster::consul::kv;
use crate::cluster::consul::store::ConsulStore;
use crate::cluster::error::Result;
use crate::cluster::member::{Member, State};
use crate::cluster::saved::KnownPeer;
use crate::shared::peers::Id;
use crate::shared::peers::node::Health;
use crate::shared::peers::ticket::{NO_ADDRESS, Purpose};

/// A round lasts as long as one ping may take.
const ROUNDS_UNTIL_SUSPECT: u32 = 3;
const ROUNDS_UNTIL_DOWN: u32 = 2;
const ROUNDS_PER_CLEANUP: u32 = 10;

const MAX_PINGS: usize = 256;

#[derive(Clone, Copy, Default)]
struct MissedPings {
    rounds: u32,
    /// The Consul index at which the node was flagged as suspect, and for how many rounds it has been.
    suspected: Option<(u64, u32)>,
}

impl MissedPings {
    /// After one more round with no answer, gives the flag to set.
    fn record_miss(&mut self, health: Health, index: u64) -> Option<Health> {
        self.rounds += 1;
        let before = self.suspected.take();
        if health == Health::Suspect {
            let rounds = before.filter(|&(flagged, _)| flagged == index).map_or(1, |(_, rounds)| rounds + 1);
            self.suspected = Some((index, rounds));
            // The first of those rounds may have ended just after the flag was set.
            return (rounds > ROUNDS_UNTIL_DOWN && self.rounds >= ROUNDS_UNTIL_SUSPECT).then_some(Health::Down);
        }
        if before.is_some() {
            self.rounds = 0;
        }
        (self.rounds >= ROUNDS_UNTIL_SUSPECT).then_some(Health::Suspect)
    }
}

/// All other nodes in the order of their IDs, starting after this node's and wrapping around.
fn successors(state: &State) -> impl Iterator<Item = &KnownPeer> {
    let own = state.membership().id;
    state.peers().range(own..).chain(state.peers().range(..own)).map(|(_, known)| known)
}

async fn set_health(member: &Member, store: &ConsulStore, known: &KnownPeer, health: Health) -> Result<()> {
    let (id, key) = (known.peer.id, store.node_key(known.peer.id));
    // The value is passed on as it is, with any fields that only a newer bypassd knows.
    let snapshot = store.read_nodes(&[id.to_string()]).await?;
    let Some(entry) = snapshot.nodes.get(&id) else { return announce_if_deleted(member, store, known).await };
    // The check-and-set fails if the node has written its key since we read it, which shows that it is alive.
    let write = kv::set(&key, &entry.value, health as u64, Some(known.index));
    if health == Health::Down {
        let name = catalog::node_name(&member.network, &known.peer.node.name, id);
        let check = catalog::mark_dead(&name, &member.state().own().node.name);
        // This fails if the catalog has no such node, and then there is no check to change.
        match store.change_node(id, &[write.clone(), check]).await? {
            Err(rollback) if rollback.op_index == 1 => {}
            _ => return Ok(()),
        }
    }
    store.change_node(id, &[write]).await.map(drop)
}

/// Deleting a node's key by hand writes no change marker, so the node that precedes it writes one.
async fn announce_if_deleted(member: &Member, store: &ConsulStore, known: &KnownPeer) -> Result<()> {
    let id = known.peer.id;
    let snapshot = store.read_nodes(&[id.to_string()]).await?;
    if snapshot.generation() == Some(known.generation) && snapshot.nodes.is_empty() {
        store.change_node(id, &[]).await.map(drop)?;
        catalog::remove_node(store, &catalog::node_name(&member.network, &known.peer.node.name, id)).await?;
    }
    Ok(())
}

/// Drops earlier secrets once no live node has used one at two cleanups in a row: by then their last tickets have
/// arrived. Gives `unused_before` for the next cleanup.
fn drop_old_secrets(member: &Member, unused_before: bool) -> bool {
    let state = &mut *member.state();
    let unused = state.live_peers().all(|peer| peer.node.key == state.own().node.key);
    if unused && unused_before {
        state.update(|membership| membership.secrets.truncate(1));
    }
    unused
}

/// Pings the live nodes that are `wanted`, by their position after this one. Gives whether each has answered.
pub(crate) async fn ping(member: &Member, wanted: impl Fn(usize, Id) -> bool) -> Vec<(Id, bool)> {
    let pings: JoinSet<_> = {
        let state = member.state();
        let live = successors(&state).map(|known| &known.peer).filter(|peer| peer.is_live());
        let targets = live.enumerate().filter(|(position, peer)| wanted(*position, peer.id)).take(MAX_PINGS);
        let routes = targets.map(|(_, peer)| (peer.id, state.route_to(peer, NO_ADDRESS, None)));
        routes.map(|(id, route)| async move { (id, send(route, Purpose::Ping).await) }).collect()
    };
    pings.join_all().await
}

pub(crate) async fn run(member: &Member, store: &ConsulStore) -> Result<()> {
    let (mut silent, mut secrets_unused) = (BTreeMap::<Id, MissedPings>::new(), false);
    let mut rounds = interval(TIMEOUT);
    rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for round in (1..=ROUNDS_PER_CLEANUP).cycle() {
        rounds.tick().await;
        let earlier = std::mem::take(&mut silent);
        let unreachable = member.state().reach().silent().clone();
        // It pings more for each that was silent before, since whole racks fail.
        let pings = ping(member, |position, id| position < 2 + 8 * earlier.len() || unreachable.contains(&id)).await;
        let mut known_results: Vec<_> = pings.iter().copied().filter(|(_, answered)| *answered).collect();
        for (id, _) in pings.into_iter().filter(|(_, answered)| !answered) {
            let Some(known) = member.state().peers().get(&id).cloned() else { continue };
            let (peer, before) = (&known.peer, earlier.get(&id).copied().unwrap_or_default());
            // It has been flagged, and has cleared the flag.
            if peer.health == Health::Up && before.rounds >= ROUNDS_UNTIL_SUSPECT {
                known_results.push((id, false));
            }
            let verdict = silent.entry(id).or_insert(before).record_miss(peer.health, known.index);
            let verdict = verdict.filter(|_| peer.is_live());
            if let Some(health) = verdict {
                set_health(member, store, &known, health).await?;
            }
        }
        member.state().note_pings(known_results);
        if round == ROUNDS_PER_CLEANUP {
            secrets_unused = drop_old_secrets(member, secrets_unused);
            let dead: Vec<_> = successors(&member.state()).take_while(|next| !next.peer.is_live()).cloned().collect();
            for known in dead {
                announce_if_deleted(member, store, &known).await?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::Health::{Down, Suspect, Up};
    use super::*;

    fn verdicts<const N: usize>(seen: [(Health, u64); N]) -> [Option<Health>; N] {
        let mut missed = MissedPings::default();
        seen.map(|(health, index)| missed.record_miss(health, index))
    }

    #[test]
    fn a_silent_node_is_suspected_and_then_down() {
        let seen = [(Up, 1), (Up, 1), (Up, 1), (Suspect, 2), (Suspect, 2), (Suspect, 2)];
        assert_eq!(verdicts(seen), [None, None, Some(Suspect), None, None, Some(Down)]);
    }

    #[test]
    fn a_node_that_clears_its_flag_is_never_down() {
        let seen = [(Up, 1), (Up, 1), (Up, 1), (Suspect, 2), (Suspect, 4), (Suspect, 4), (Up, 5), (Up, 5)];
        assert_eq!(verdicts(seen), [None, None, Some(Suspect), None, None, None, None, None]);
    }
}
