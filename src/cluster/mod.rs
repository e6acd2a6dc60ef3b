//! Networks that span hosts: Consul, and the port between nodes. `docs/multinode.md` describes both.
//!
//! All of it runs on the main thread, but for each node port's own thread and for [`way_to`].

mod calls;
mod catalog;
mod claim;
mod clusters;
mod consul;
mod fault;
mod id;
pub mod lease;
pub mod ledger;
mod liveness;
mod member;
pub mod names;
pub mod node;
mod port;
mod replay;
mod resident;
pub mod saved;
mod session;
mod status;
mod survey;
mod table;
pub mod ticket;

use std::time::Duration;

pub use clusters::{Clusters, recall};
pub use consul::Access;
pub use id::Id;
pub use node::Health;
pub use port::stored_for;
pub use status::{Changes, EndpointInfo, MembershipInfo, NodeInfo, changes, endpoints, memberships, nodes};
pub use table::{Way, way_to};
pub use ticket::{Probed, Purpose};

/// From half of `usual` to one and a half, so that nodes do not act in unison.
fn jitter(usual: Duration) -> Duration {
    usual / 2 + usual * u32::from(Id::random().0 as u8) / 256
}
