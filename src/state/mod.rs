//! What outlives the daemon: files in the runtime directory, and descriptors in systemd's store.

pub mod journal;
mod paths;
mod record;
pub mod settings;
pub mod store;

pub use journal::{Journal, Outcome};
pub use paths::Paths;
pub use record::{Attachment, Container, Network, Record, Traps, is_id};
