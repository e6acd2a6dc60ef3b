//! What bypassd's programs share: their messages to each other, and the files that more than one of them reads.

pub mod client_rules;
pub mod consul;
pub mod containers_conf;
pub mod files;
pub mod journald;
mod paths;
pub mod protocol;
pub mod records;
pub mod resolver;
pub mod rule_files;
pub mod sockmap;

pub use paths::Paths;
