//! What goes wrong between a node and its cluster.

use std::{fmt, io};

/// Each text names the cause and the cure, and none holds a token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    Unreachable(String),
    /// By Consul's ACLs.
    Denied(String),
    /// Another node has this one's subnet.
    Displaced(String),
    Other(String),
}

pub type Result<T> = std::result::Result<T, Fault>;

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Unreachable(text) | Self::Denied(text) | Self::Displaced(text) | Self::Other(text)) = self;
        f.write_str(text)
    }
}

impl std::error::Error for Fault {}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Other(error.to_string())
    }
}
