//! Networks that span hosts: Consul, and the port between nodes. `docs/multinode.md` describes both.
//!
//! All of it runs on the main thread, but for each node port's own thread and for [`route_to`].

mod calls;
mod catalog;
mod claim;
mod clusters;
mod consul;
mod fault;
pub mod ledger;
mod liveness;
mod member;
pub mod names;
mod port;
mod replay;
mod resident;
pub mod saved;
mod session;
mod status;
mod survey;

use std::time::Duration;

use bypassd_ipc::Paths;

use crate::shared::inbox::Directory;
use crate::shared::peers::Id;
use crate::shared::peers::table::Tables;

pub use clusters::{Clusters, recall};
pub use port::stored_for;
pub use status::{ClusterStatus, EndpointInfo, NodeInfo};

/// Where the clusters keep their notes, and through which they reach the rest of the daemon.
#[derive(Clone)]
pub struct Handles {
    pub paths: Paths,
    pub inboxes: Directory,
    pub tables: Tables,
    pub status: ClusterStatus,
}

/// From half of `usual` to one and a half, so that nodes do not act in unison.
fn jitter(usual: Duration) -> Duration {
    usual / 2 + usual * u32::from(Id::random().0 as u8) / 256
}
