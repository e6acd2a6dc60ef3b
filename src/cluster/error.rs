//! Errors in joining a cluster or in talking to Consul.

use std::io;

/// Each message names the cause and what to do, and none contains a token.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub enum Error {
    Unreachable(String),
    /// Refused by Consul's ACLs, or by a proxy.
    Denied(String),
    /// Another node has leased this node's subnet.
    LeaseConflict(String),
    Other(String),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Other(error.to_string())
    }
}
