//! The daemon's work on the kernel's network: reading routes and rules, making host sockets, and pairs' namespaces.

pub mod pair_namespace;
pub mod sockmap;
pub mod switched;
pub mod view;
