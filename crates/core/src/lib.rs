//! What bypassd decides, and the values that it decides on. Nothing here does I/O or reads a clock, so all of it is
//! tested without a kernel. `clippy.toml` holds the crate to that.
#![forbid(unsafe_code)]

pub mod access;
pub mod bucket;
pub mod bytes;
pub mod lease;
pub mod log;
pub mod netlink;
pub mod nftables;
pub mod policy;
pub mod ports;
pub mod proxy;
pub mod record;
pub mod stand_in;
pub mod text;
