//! The other nodes of multinode networks, as a supervisor needs them to `connect` to a container on another host.
//! The tasks in `cluster` keep them current.

mod id;
pub mod node;
mod peer;
pub(crate) mod table;
pub mod ticket;

pub(crate) use id::Id;
pub(crate) use peer::{Peer, RecentAddresses};
