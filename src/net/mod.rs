//! The daemon's work on the kernel's network: reading routes and rules, preparing host sockets, and connecting pairs.

pub(crate) mod pair_namespace;
pub(crate) mod sockmap;
pub mod switched;
pub mod view;
