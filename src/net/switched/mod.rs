//! Switched sockets, which replace a container's own: their options, guards and labels, and finding them again.

mod guard;
mod label;
pub(crate) mod listener;
mod scan;
pub(crate) mod seal;
mod settings;

pub(crate) use guard::{Guard, is_pinned};
pub use label::Labels;
pub(crate) use label::{Label, PathKind};
pub(crate) use scan::{Connection, SwitchedSocket, scan_all, scan_sockets};
pub(crate) use seal::Seal;
pub(crate) use settings::{Defaults, DefaultsCache, Purpose, Settings};
