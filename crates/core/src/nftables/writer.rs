//! Writes a whole table of our own, as the netlink messages of one nftables transaction.

use super::attribute::*;
use crate::netlink::push_attribute;

/// The name of each table of ours starts with this.
pub(super) const PREFIX: &str = "bypassd_";

const REGISTER: u32 = libc::NFT_REG_1 as u32;

/// A list of attributes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Body(Vec<u8>);

impl Body {
    fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        push_attribute(&mut self.0, kind, value);
        self
    }

    fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, format!("{value}\0").as_bytes())
    }

    fn nest(self, kind: u16, inner: Self) -> Self {
        self.bytes(kind | libc::NLA_F_NESTED as u16, &inner.0)
    }

    fn constant(self, kind: u16, value: &[u8]) -> Self {
        self.nest(kind, Self::default().bytes(DATA_VALUE, value))
    }
}

/// A rule, built from left to right as `nft` prints it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct NewRule(Body);

impl NewRule {
    fn push(self, name: &str, data: Body) -> Self {
        Self(self.0.nest(LIST_ELEMENT, Body::default().text(EXPRESSION_NAME, name).nest(EXPRESSION_DATA, data)))
    }

    fn equals(self, value: &[u8]) -> Self {
        let compared = Body::default().number(SOURCE, REGISTER).number(OPERATOR, libc::NFT_CMP_EQ as u32);
        self.push("cmp", compared.constant(COMPARE_DATA, value))
    }

    fn load(self, value: &[u8]) -> Self {
        self.push("immediate", Body::default().number(DESTINATION, REGISTER).constant(IMMEDIATE_DATA, value))
    }

    fn meta(self, key: i32) -> Self {
        self.push("meta", Body::default().number(KEY, key as u32).number(DESTINATION, REGISTER))
    }

    /// `socket transparent 1`
    pub(super) fn for_transparent_socket(self) -> Self {
        self.push("socket", Body::default().number(SOCKET_KEY, 0).number(SOCKET_DESTINATION, REGISTER)).equals(&[1])
    }

    /// `ip daddr ADDRESS`
    pub(super) fn for_ipv4(self, address: [u8; 4]) -> Self {
        let place =
            Body::default().number(DESTINATION, REGISTER).number(PAYLOAD_BASE, libc::NFT_PAYLOAD_NETWORK_HEADER as u32);
        let ipv4 = self.meta(libc::NFT_META_NFPROTO).equals(&[libc::NFPROTO_IPV4 as u8]);
        ipv4.push("payload", place.number(PAYLOAD_OFFSET, 16).number(PAYLOAD_LENGTH, 4)).equals(&address)
    }

    /// `meta mark set MARK`
    pub(super) fn set_mark(self, mark: u32) -> Self {
        let setting = Body::default().number(KEY, libc::NFT_META_MARK as u32).number(META_SOURCE, REGISTER);
        self.load(&mark.to_ne_bytes()).push("meta", setting)
    }

    /// `notrack`
    pub(super) fn untrack(self) -> Self {
        self.push("notrack", Body::default())
    }

    /// `dnat ip to ADDRESS`
    pub(super) fn translate_to(self, address: [u8; 4]) -> Self {
        let kind = Body::default().number(NAT_TYPE, libc::NFT_NAT_DNAT as u32);
        self.load(&address)
            .push("nat", kind.number(NAT_FAMILY, libc::NFPROTO_IPV4 as u32).number(NAT_ADDRESS, REGISTER))
    }
}

/// A message's type, flags and body.
pub type Message = (u16, u16, Vec<u8>);

fn message(kind: i32, body: Body) -> Message {
    let flags = if kind == libc::NFT_MSG_DELTABLE { 0 } else { libc::NLM_F_CREATE | libc::NLM_F_APPEND };
    let header = [libc::NFPROTO_INET as u8, 0, 0, 0];
    ((libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, flags as u16, [&header[..], &body.0].concat())
}

/// A table of the family `inet`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewTable {
    name: String,
    contents: Vec<Message>,
}

impl NewTable {
    pub(super) fn named(suffix: &str) -> Self {
        Self { name: format!("{PREFIX}{suffix}"), contents: Vec::new() }
    }

    fn own(&self) -> Body {
        Body::default().text(TABLE, &self.name)
    }

    /// Adds a base chain, whose policy is to accept.
    pub(super) fn chain(mut self, name: &str, (kind, hook, priority): (&str, i32, i32), rules: Vec<NewRule>) -> Self {
        let hook = Body::default().number(HOOK_NUMBER, hook as u32).number(HOOK_PRIORITY, priority as u32);
        let chain = self.own().text(CHAIN_NAME, name).nest(CHAIN_HOOK, hook).text(CHAIN_TYPE, kind);
        self.contents.push(message(libc::NFT_MSG_NEWCHAIN, chain));
        for NewRule(expressions) in rules {
            let rule = self.own().text(RULE_CHAIN, name).nest(RULE_EXPRESSIONS, expressions);
            self.contents.push(message(libc::NFT_MSG_NEWRULE, rule));
        }
        self
    }

    /// The request that asks whether it is there.
    pub fn query(&self) -> Message {
        message(libc::NFT_MSG_GETTABLE, self.own())
    }

    /// Deletes any table of its name. Making that first keeps the deletion from failing.
    pub fn removal(&self) -> Vec<Message> {
        [libc::NFT_MSG_NEWTABLE, libc::NFT_MSG_DELTABLE].map(|kind| message(kind, self.own())).into()
    }

    /// Makes it, in the place of any table of its name.
    pub fn replacement(&self) -> Vec<Message> {
        [self.removal(), vec![message(libc::NFT_MSG_NEWTABLE, self.own())], self.contents.clone()].concat()
    }
}
