//! This node as a member of one cluster: the handle that the cluster's tasks share.

mod containers;
mod reach;
mod state;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use bypassd_sys::lock;
use tokio::sync::{Notify, mpsc, watch};

use super::Handles;
use super::saved::Membership;
use super::tunnel::Tunnel;
use crate::shared::peers::Id;
use crate::shared::peers::ticket::Ticket;

pub(crate) use containers::{ContainerRecord, LocalContainer};
pub(crate) use state::State;

const MAX_NOTICES: usize = 256;

/// How the [`State`] wakes the tasks that follow it.
#[derive(Default)]
pub(crate) struct Signals {
    /// This node's record has changed, here or in Consul.
    pub(crate) own_record: watch::Sender<()>,
    /// A port may have opened or closed in a local container.
    pub(crate) ports: Notify,
    /// Another node's names have changed, or the local containers that may resolve them.
    pub(crate) names: Notify,
    /// What the tunnel goes by may have changed.
    pub(crate) tunnel: Notify,
}

/// It exists only in an `Arc`, so its visible fields never change.
pub(crate) struct Member {
    pub(crate) id: Id,
    /// The network's name.
    pub(crate) network: String,
    pub(crate) network_id: String,
    pub(crate) signals: Arc<Signals>,
    /// Only the main thread locks it, and never across an `await`.
    state: Mutex<State>,
    notices: tokio::sync::Mutex<mpsc::Receiver<Ticket>>,
    pub(crate) tunnel: Tunnel,
}

impl Member {
    pub(crate) fn new(membership: Membership, handles: &Handles) -> io::Result<Arc<Self>> {
        let (id, network, network_id) = (membership.id, membership.network.clone(), membership.network_id.clone());
        let (signals, (sender, notices)) = (Arc::default(), mpsc::channel(MAX_NOTICES));
        let tunnel = Tunnel::new(handles.paths.tunnel_socket(&id.to_string()));
        let state = State::new(membership, handles.clone(), Arc::clone(&signals), sender)?;
        Ok(Arc::new(Self { id, network, network_id, state: state.into(), signals, notices: notices.into(), tunnel }))
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// The next ticket that the node port has passed on to the main thread.
    pub(crate) async fn next_notice(&self) -> Option<Ticket> {
        self.notices.lock().await.recv().await
    }
}
