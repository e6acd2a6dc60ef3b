//! The other nodes of multinode networks, as supervisors need them for a `connect`. The cluster's tasks keep them current.

mod id;
pub mod node;
pub mod table;
pub mod ticket;

pub use id::Id;
