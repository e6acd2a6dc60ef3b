//! Host-speed TCP for rootless Podman containers. `docs/architecture.md` is the map.

pub mod policy;
pub mod ports;
pub mod protocol;
pub mod state;
pub mod sys;
