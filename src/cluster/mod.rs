//! Networks that span hosts: Consul, and the port between nodes. `docs/multinode.md` describes both.

mod id;
pub mod node;
pub mod status;
pub mod table;
pub mod ticket;

pub use id::Id;
pub use node::Health;
pub use status::{Changes, EndpointInfo, MembershipInfo, NodeInfo, changes, endpoints, memberships, nodes};
pub use table::{Way, way_to};
pub use ticket::{Probed, Purpose};
