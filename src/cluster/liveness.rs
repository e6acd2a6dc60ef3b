//! Finding dead nodes. Each node pings the next few in the order of their IDs, so this asks nothing of Consul.
//!
//! A silent node is flagged as suspect in Consul, and as down if it does not object there. So a node that is cut off
//! from only one of the two stays in use, and nothing is flagged while Consul is away.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};
use tracing::warn;

use super::calls::{TIMEOUT, call};
use super::catalog;
use super::consul::kv;
use super::fault::Result;
use super::ledger::{self, ConsulStore};
use super::member::{Member, State};
use super::saved::Known;
use crate::shared::peers::Id;
use crate::shared::peers::node::Health;
use crate::shared::peers::table::{NOWHERE, NodeRoute};
use crate::shared::peers::ticket::Purpose;

/// These count rounds, each as long as a ping may take.
const UNTIL_SUSPECT: u32 = 3;
const UNTIL_DOWN: u32 = 2;
const BETWEEN_CHORES: u32 = 10;

const MAX_PINGS: usize = 256;

#[derive(Clone, Copy, Default)]
struct Silence {
    rounds: u32,
    /// The index at which it is flagged as suspect, and for how many rounds it has been.
    suspected: Option<(u64, u32)>,
    logged: bool,
}

impl Silence {
    /// After one more round with no answer, gives the flag to set.
    fn extend(&mut self, health: Health, index: u64) -> Option<Health> {
        self.rounds += 1;
        let before = self.suspected.take();
        if health == Health::Suspect {
            let rounds = before.filter(|&(flagged, _)| flagged == index).map_or(1, |(_, rounds)| rounds + 1);
            self.suspected = Some((index, rounds));
            // The first of those rounds may have ended just after the flag was set.
            return (rounds > UNTIL_DOWN && self.rounds >= UNTIL_SUSPECT).then_some(Health::Down);
        }
        if before.is_some() {
            self.rounds = 0;
        }
        (self.rounds >= UNTIL_SUSPECT).then_some(Health::Suspect)
    }
}

fn ring(state: &State) -> impl Iterator<Item = &Known> {
    let own = state.saved.id;
    state.peers.range(own..).chain(state.peers.range(..own)).map(|(_, known)| known)
}

async fn flag(member: &Member, ledger: &ConsulStore, known: &Known, health: Health) -> Result<()> {
    let (id, key) = (known.peer.id, ledger.node_key(known.peer.id));
    // The value is passed on as it is, with any fields that only a newer bypassd knows.
    let snapshot = ledger.read_nodes(&[id.to_string()]).await?;
    let Some(pair) = snapshot.nodes.get(&id) else { return forget(member, ledger, known).await };
    // A suspect that has written its key since has objected, and so has any node that is busy writing.
    let write = kv::set(&key, &pair.value, ledger::flags(health), Some(known.index));
    if health == Health::Down {
        let name = catalog::node_name(&member.network, &known.peer.node.name, id);
        let check = catalog::declare_dead(&name, &member.own().node.name);
        // This fails if the catalog has no such node, and then there is no check to change.
        match ledger.change(id, &[write.clone(), check]).await? {
            Err(rollback) if rollback.op_index == 1 => {}
            _ => return Ok(()),
        }
    }
    ledger.change(id, &[write]).await.map(drop)
}

/// A key that is deleted by hand makes no news, so the node before it in the ring makes them.
async fn forget(member: &Member, ledger: &ConsulStore, known: &Known) -> Result<()> {
    let id = known.peer.id;
    let snapshot = ledger.read_nodes(&[id.to_string()]).await?;
    if snapshot.generation() == Some(known.generation) && snapshot.nodes.is_empty() {
        ledger.change(id, &[]).await.map(drop)?;
        catalog::remove_node(ledger, &catalog::node_name(&member.network, &known.peer.node.name, id)).await?;
    }
    Ok(())
}

/// Drops earlier secrets once no live node has gone by one for a while: its last tickets are then used up.
fn retire_secrets(member: &Member, unused_before: bool) -> bool {
    let state = &mut *member.state();
    let live = state.peers.values().map(|known| &known.peer).filter(|peer| peer.health != Health::Down);
    let unused = live.map(|peer| peer.node.key).all(|key| key == state.signer.keys[0].id);
    if unused && unused_before {
        member.tolerate(member.amend(state, |saved| saved.secrets.truncate(1)));
    }
    unused
}

/// Gives those that have not answered. It reaches further for each that was silent before, since whole racks fail.
async fn ping(member: &Member, silent_before: usize) -> Vec<Id> {
    let mut pings = JoinSet::new();
    {
        let state = member.state();
        let live = ring(&state).map(|known| Arc::clone(&known.peer)).filter(|peer| peer.health != Health::Down);
        for peer in live.take((2 + 8 * silent_before).min(MAX_PINGS)) {
            let answered = call(NodeRoute::new(&state.signer, &peer, NOWHERE, None), Purpose::Ping);
            pings.spawn(async move { (!answered.await).then_some(peer.id) });
        }
    }
    pings.join_all().await.into_iter().flatten().collect()
}

pub async fn watch(member: &Member, ledger: &ConsulStore) -> Result<()> {
    let (mut silent, mut secrets_unused) = (BTreeMap::<Id, Silence>::new(), false);
    let mut rounds = interval(TIMEOUT);
    rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for round in (1..=BETWEEN_CHORES).cycle() {
        rounds.tick().await;
        let earlier = std::mem::take(&mut silent);
        for id in ping(member, earlier.len()).await {
            let Some(known) = member.state().peers.get(&id).cloned() else { continue };
            let silence = silent.entry(id).or_insert(earlier.get(&id).copied().unwrap_or_default());
            let (peer, was_suspected) = (&known.peer, silence.suspected.is_some());
            let verdict = silence.extend(peer.health, known.index).filter(|_| peer.health != Health::Down);
            if was_suspected && peer.health == Health::Up && !std::mem::replace(&mut silence.logged, true) {
                warn!(
                    "network {}: node {} is alive but does not answer at {}; let that port through its firewall, or \
                     create its network with -o advertise",
                    member.network, peer.node.name, peer.node.address
                );
            }
            if let Some(health) = verdict {
                flag(member, ledger, &known, health).await?;
            }
        }
        if round == BETWEEN_CHORES {
            secrets_unused = retire_secrets(member, secrets_unused);
            let dead: Vec<_> =
                ring(&member.state()).take_while(|next| next.peer.health == Health::Down).cloned().collect();
            for known in dead {
                forget(member, ledger, &known).await?;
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
        let mut silence = Silence::default();
        seen.map(|(health, index)| silence.extend(health, index))
    }

    #[test]
    fn a_silent_node_is_suspected_and_then_down() {
        let seen = [(Up, 1), (Up, 1), (Up, 1), (Suspect, 2), (Suspect, 2), (Suspect, 2)];
        assert_eq!(verdicts(seen), [None, None, Some(Suspect), None, None, Some(Down)]);
    }

    #[test]
    fn a_node_that_objects_is_never_down() {
        let seen = [(Up, 1), (Up, 1), (Up, 1), (Suspect, 2), (Suspect, 4), (Suspect, 4), (Up, 5), (Up, 5)];
        assert_eq!(verdicts(seen), [None, None, Some(Suspect), None, None, None, None, None]);
    }
}
