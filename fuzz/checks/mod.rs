//! What must hold for any input of each parser. Each check panics if that fails, and tells whether the input was taken.
//!
//! The fuzz targets run these, and so does `tests/parsing.rs`, on damaged copies of the seeds.

mod cluster;
mod daemon;
mod podman;

pub use cluster::*;
pub use daemon::*;
pub use podman::*;
