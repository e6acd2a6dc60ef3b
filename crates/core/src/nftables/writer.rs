//! Writes a whole table of our own, as the netlink messages of one nftables transaction.

use super::attribute::*;
use super::new_rule::{Body, NewRule};

/// The name of each table of ours starts with this.
pub(super) const PREFIX: &str = "bypassd_";

/// A message's type, flags and body.
pub type Message = (u16, u16, Vec<u8>);

/// A table, of the family `inet` unless it is made for bridges.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewTable {
    name: String,
    family: i32,
    contents: Vec<Message>,
}

impl NewTable {
    pub(super) fn named(suffix: &str) -> Self {
        Self { name: format!("{PREFIX}{suffix}"), family: libc::NFPROTO_INET, contents: Vec::new() }
    }

    pub(super) fn for_bridges(suffix: &str) -> Self {
        Self { family: libc::NFPROTO_BRIDGE, ..Self::named(suffix) }
    }

    fn message(&self, kind: i32, body: Body) -> Message {
        let deletes = matches!(kind, libc::NFT_MSG_DELTABLE | libc::NFT_MSG_DELRULE);
        let flags = if deletes { 0 } else { libc::NLM_F_CREATE | libc::NLM_F_APPEND };
        let header = [self.family as u8, 0, 0, 0];
        ((libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, flags as u16, [&header[..], &body.0].concat())
    }

    fn own(&self) -> Body {
        Body::default().text(TABLE, &self.name)
    }

    /// Adds a base chain, whose policy is to accept.
    pub(super) fn chain(mut self, name: &str, (kind, hook, priority): (&str, i32, i32), rules: Vec<NewRule>) -> Self {
        let hook = Body::default().number(HOOK_NUMBER, hook as u32).number(HOOK_PRIORITY, priority as u32);
        let chain = self.own().text(CHAIN_NAME, name).nest(CHAIN_HOOK, hook).text(CHAIN_TYPE, kind);
        self.contents.push(self.message(libc::NFT_MSG_NEWCHAIN, chain));
        for NewRule(expressions) in rules {
            let rule = self.own().text(RULE_CHAIN, name).nest(RULE_EXPRESSIONS, expressions);
            self.contents.push(self.message(libc::NFT_MSG_NEWRULE, rule));
        }
        self
    }

    /// The request that asks whether it is there.
    pub fn query(&self) -> Message {
        self.message(libc::NFT_MSG_GETTABLE, self.own())
    }

    /// Deletes any table of its name. Making that first keeps the deletion from failing.
    pub fn removal(&self) -> Vec<Message> {
        [libc::NFT_MSG_NEWTABLE, libc::NFT_MSG_DELTABLE].map(|kind| self.message(kind, self.own())).into()
    }

    /// Makes it, or gives it these rules in place of its old ones. Deleting a chain would drop all queued packets.
    pub fn update(&self) -> Vec<Message> {
        let emptied = [libc::NFT_MSG_NEWTABLE, libc::NFT_MSG_DELRULE].map(|kind| self.message(kind, self.own()));
        [&emptied[..], &self.contents].concat()
    }

    /// Makes it, or adds to it.
    pub fn addition(&self) -> Vec<Message> {
        [&[self.message(libc::NFT_MSG_NEWTABLE, self.own())][..], &self.contents].concat()
    }

    /// Makes it, in the place of any table of its name.
    pub fn replacement(&self) -> Vec<Message> {
        [self.removal(), self.addition()].concat()
    }
}
