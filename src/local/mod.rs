//! Connections between containers on one host.

mod room;
pub mod sockmap;

pub use room::{MOMENT, Room};
