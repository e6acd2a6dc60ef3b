//! Connections between containers on one host.

pub mod sockmap;
