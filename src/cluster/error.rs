//! Errors in joining a cluster or in talking to Consul.

use std::{fmt, io};

/// Each message names the cause and what to do, and none contains a token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    Unreachable(String),
    /// Refused by Consul's ACLs, or by a proxy.
    Denied(String),
    /// Another node has leased this node's subnet.
    LeaseConflict(String),
    Other(String),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Unreachable(text) | Self::Denied(text) | Self::LeaseConflict(text) | Self::Other(text)) = self;
        f.write_str(text)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Other(error.to_string())
    }
}
