//! The other nodes of multinode networks, as a supervisor needs them to `connect` to a container on another host.
//! The tasks in `cluster` keep them current.

mod id;
pub mod node;
mod peer;
pub mod table;
pub mod ticket;

pub use id::Id;
pub use peer::{Peer, RecentAddresses};
