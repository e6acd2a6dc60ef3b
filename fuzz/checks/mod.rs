//! Properties that must hold for any input of each parser. A check panics if one fails, and returns whether the parser
//! accepted the input.
//!
//! The fuzz targets run these, and so does `tests/parsing.rs`, on damaged copies of the seeds.

mod cluster;
mod daemon;
mod interception;
mod podman;
mod policy;

pub use cluster::*;
pub use daemon::*;
pub use interception::*;
pub use podman::*;
pub use policy::*;
