//! The tasks that keep one [`Member`] current. `session` runs `lease`, `liveness` and `catalog` while Consul answers.
//! The others need no Consul.

pub(crate) mod catalog;
pub(crate) mod lease;
pub(crate) mod liveness;
pub(crate) mod names;
mod notices;
mod port_scan;
pub(crate) mod session;

use std::sync::Arc;

use tokio::task::JoinSet;

use super::member::Member;

/// The tasks end when the set is dropped.
pub(crate) fn spawn(member: &Arc<Member>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    tasks.spawn(session::run(Arc::clone(member)));
    tasks.spawn(port_scan::run(Arc::clone(member)));
    tasks.spawn(names::run(Arc::clone(member)));
    tasks.spawn(notices::run(Arc::clone(member)));
    tasks.spawn(super::tunnel::run(Arc::clone(member)));
    tasks
}
