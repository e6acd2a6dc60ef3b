//! Networks that span hosts. The nodes of one such network form a cluster: they find each other through Consul, and
//! connect to each other's node port. `docs/multinode.md` describes the protocol.
//!
//! `clusters` joins and leaves them, and has one `member` for each. The member holds this node's state, and `tasks`
//! keep that current. All of it runs on the main thread, except that each node `port` has a thread of its own.

pub(crate) mod admin;
mod clusters;
mod consul;
mod error;
mod member;
mod port;
pub mod saved;
pub(crate) mod shared_names;
mod status;
mod tasks;
mod tunnel;

use std::time::Duration;

use bypassd_ipc::Paths;

use crate::shared::inbox::Directory;
use crate::shared::peers::Id;
use crate::shared::peers::table::Tables;

pub(crate) use clusters::{Clusters, restore};
pub use consul::store::Snapshot;
pub(crate) use status::{ClusterStatus, Report, Reports};

/// What the clusters share with the rest of the daemon.
#[derive(Clone)]
pub(crate) struct Handles {
    pub(crate) paths: Paths,
    pub(crate) inboxes: Directory,
    pub(crate) tables: Tables,
    pub(crate) status: ClusterStatus,
}

/// A random time from half of `mean` to one and a half, so that nodes do not all act at once.
fn jitter(mean: Duration) -> Duration {
    mean / 2 + mean * u32::from(Id::random().0 as u8) / 256
}
