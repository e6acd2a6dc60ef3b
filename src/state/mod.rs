//! What outlives the daemon: files in the runtime directory, and descriptors in systemd's store.

mod paths;
mod record;

pub use paths::Paths;
pub use record::{Attachment, Container, Network, Record, Traps, is_id};
