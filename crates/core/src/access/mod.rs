//! A network's policy: allow and deny lists for where its containers connect, and for who connects to them.
//!
//! `rule` has the grammar, and `lists` the decision. `bindings` remembers which names gave an address, `dns` reads the
//! messages that tell, and `packet` those packets that need a decision.

mod bindings;
mod definition;
pub mod dns;
mod lists;
pub mod packet;
mod rule;
#[cfg(test)]
mod tests;

pub use bindings::Bindings;
pub use definition::store;
pub use lists::{Kind, MAX_RULES, Peer, PeerName, Policy, Selection, Stored, Verdict, annotations};
pub(crate) use rule::parse_addresses;
pub use rule::{Host, Rule, is_private, parse_rules};
