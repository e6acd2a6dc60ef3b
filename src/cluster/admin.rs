//! What a user asks of a cluster: checking it now, replacing this node's keys, and removing a node that is gone for good.

use super::consul::kv;
use super::consul::store::ConsulStore;
use super::error::{Error, Result};
use super::member::Member;
use super::saved::random_secret;
use super::tasks::{catalog, liveness};
use crate::shared::peers::Id;

/// Pings the live nodes, or only one, so that the status shows which answer now.
pub(crate) async fn ping(member: &Member, only: Option<Id>) {
    let pings = liveness::ping(member, |_, id| only.is_none_or(|only| only == id)).await;
    member.state().note_pings(pings);
}

/// Whether Consul gives the cluster's secret to a container, which has no token.
pub(crate) async fn is_secret_readable(member: &Member) -> bool {
    let access = member.state().membership().access.for_a_container();
    let Some(Ok(store)) = access.map(|access| ConsulStore::open(access, &member.network)) else { return false };
    store.read("secret", None).await.is_ok_and(|found| found.secret.is_some())
}

/// Frees a dead node's lease, and takes it out of the catalog.
pub(crate) async fn remove_node(member: &Member, id: Id) -> Result<()> {
    let Some(known) = member.state().peers().get(&id).cloned() else { return Ok(()) };
    let (store, name) = (member.state().open_store()?, &known.peer.node.name);
    let key = store.node_key(id);
    let changed = |_| Error::Other(format!("node {name} has just written to Consul, so it is not dead"));
    store.change_node(id, &[kv::check_index(&key, known.index), kv::on_key("delete", &key)]).await?.map_err(changed)?;
    member.state().set_peer(id, None);
    member.state().publish();
    catalog::remove_node(&store, &catalog::node_name(&member.network, name, id)).await
}

/// Gives this node new keys. Other nodes learn of them through Consul alone.
pub(crate) fn replace_keys(member: &Member) -> Result<()> {
    let mut state = member.state();
    if !state.has_session() {
        return Err(Error::Other("other nodes could not learn of a new key; try again once Consul answers".into()));
    }
    Ok(state.try_update(|membership| membership.seed = random_secret())?)
}
