//! Reading a namespace's nftables ruleset, which also holds the rules of `iptables-nft`.
//!
//! We never apply the rules to traffic. We only evaluate whether they may stop a connection, and where a rule
//! depends on something that we cannot know, both of its outcomes count. `own` and `policy` have the tables that we write.

mod attribute;
mod event;
mod expression;
mod names;
mod netavark;
mod new_rule;
pub mod own;
mod packet;
pub mod policy;
mod reader;
mod rule;
mod ruleset;
mod set;
#[cfg(test)]
pub(crate) mod tests;
mod writer;
mod xtables;

use std::io;
use std::ops::ControlFlow;

pub use event::Event;
pub use reader::{Owner, Snapshot, read};
pub(crate) use ruleset::Ruleset;
pub use writer::{Message, NewTable};

/// `struct nfgenmsg`, for all families.
pub const EVERY_FAMILY: [u8; 4] = [0; 4];

/// Where a ruleset comes from.
pub trait Dumps {
    /// Calls `each` with every message of the dump `NFT_MSG_GET...`, until it breaks. Returns whether the dump was
    /// complete. On a kernel without nftables, it is empty.
    fn dump(&mut self, kind: i32, request: &[u8], each: &mut dyn FnMut(&[u8]) -> ControlFlow<()>) -> io::Result<bool>;
}

/// The number in the answer to `NFT_MSG_GETGEN`, which changes with the ruleset.
pub fn generation(body: &[u8]) -> Option<u32> {
    attribute::number(attribute::split(body).1, attribute::GENERATION_ID).map(|id| id as u32)
}
