//! Switched sockets, which replace a container's own: their options, guards and labels, and finding them again.

mod guard;
mod label;
mod scan;
pub mod seal;
mod settings;
mod spares;

pub use guard::{Guard, is_pinned};
pub use label::{Label, Labels, PathKind};
pub use scan::{Connection, SwitchedSocket, scan_sockets};
pub use seal::Seal;
pub use settings::{Defaults, Purpose, Settings};
pub use spares::Spares;
