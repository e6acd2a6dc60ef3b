//! The daemon's work on the kernel's network: reading routes and rules, preparing host sockets, and connecting pairs.

pub mod pair_namespace;
mod rtnetlink;
pub mod sockmap;
pub mod switched;
pub mod view;
