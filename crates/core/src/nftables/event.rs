//! Judges the kernel's announcements of changes to a ruleset, so that a container's start needs no dump of it.

use super::generation;
use super::reader::{Owner, filters};

/// What one announcement means for a ruleset in which nothing [filters](crate::policy::Rules::filters).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Still nothing does.
    Harmless,
    /// The end of a transaction, with the ruleset's new generation.
    Committed(u32),
    /// The ruleset has to be read again.
    Unknown,
}

impl Event {
    /// `kind` is the netlink message's type.
    pub fn parse(kind: u16, body: &[u8], owner: &mut Owner<'_>) -> Self {
        match i32::from(kind & 0xff) {
            libc::NFT_MSG_NEWGEN => generation(body).map_or(Self::Unknown, Self::Committed),
            kind if filters(kind, body, owner) => Self::Unknown,
            _ => Self::Harmless,
        }
    }
}
