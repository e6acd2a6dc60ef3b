//! What Podman runs: the netavark plugin, the precreate hook and the port helper.

pub mod driver;
pub mod hook;
pub mod podman;
pub mod port_helper;
