//! The daemon of bypassd. Each folder imports only those that follow it in the order `app`, `control`, `cluster`,
//! `registry`, `supervisor`, `shared`, `net`. `docs/architecture.md` is the map.

pub mod app;
pub mod cluster;
pub(crate) mod control;
mod filter;
pub mod net;
pub mod registry;
pub mod shared;
pub(crate) mod supervisor;
