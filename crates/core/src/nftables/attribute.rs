//! Attribute numbers from `linux/netfilter/nf_tables.h`, and how their values are written.

use crate::netlink::Attributes;

pub const GENERATION_ID: u16 = 1;

/// The table's name has this number in chains, rules, sets and lists of elements alike.
pub const TABLE: u16 = 1;

pub const CHAIN_NAME: u16 = 3;
pub const CHAIN_HOOK: u16 = 4;
pub const CHAIN_POLICY: u16 = 5;
pub const CHAIN_TYPE: u16 = 7;
pub const HOOK_NUMBER: u16 = 1;
pub const HOOK_PRIORITY: u16 = 2;

pub const RULE_CHAIN: u16 = 2;
pub const RULE_EXPRESSIONS: u16 = 4;
pub const EXPRESSION_NAME: u16 = 1;
pub const EXPRESSION_DATA: u16 = 2;

pub const SET_NAME: u16 = 2;
pub const SET_FLAGS: u16 = 3;
pub const SET_KEY_LENGTH: u16 = 5;
pub const ELEMENTS: u16 = 3;
pub const ELEMENT_KEY: u16 = 1;
pub const ELEMENT_DATA: u16 = 2;
pub const ELEMENT_FLAGS: u16 = 3;
pub const ELEMENT_EXPIRATION: u16 = 5;
pub const ELEMENT_EXPRESSION: u16 = 7;
pub const ELEMENT_KEY_END: u16 = 10;
pub const ELEMENT_EXPRESSIONS: u16 = 11;

pub const DATA_VALUE: u16 = 1;
pub const DATA_VERDICT: u16 = 2;
pub const VERDICT_CODE: u16 = 1;
pub const VERDICT_CHAIN: u16 = 2;

/// The register that `payload`, `meta`, `ct`, `fib` and `immediate` write.
pub const DESTINATION: u16 = 1;
/// The register that `bitwise`, `cmp` and `range` read.
pub const SOURCE: u16 = 1;
/// What `meta` or `ct` reads or writes.
pub const KEY: u16 = 2;
/// How `cmp` or `range` compares.
pub const OPERATOR: u16 = 2;

pub const IMMEDIATE_DATA: u16 = 2;
pub const PAYLOAD_BASE: u16 = 2;
pub const PAYLOAD_OFFSET: u16 = 3;
pub const PAYLOAD_LENGTH: u16 = 4;
pub const FIB_RESULT: u16 = 2;
pub const FIB_FLAGS: u16 = 3;
pub const BITWISE_DESTINATION: u16 = 2;
pub const BITWISE_MASK: u16 = 4;
pub const BITWISE_XOR: u16 = 5;
pub const COMPARE_DATA: u16 = 3;
pub const RANGE_FROM: u16 = 3;
pub const RANGE_TO: u16 = 4;
pub const LOOKUP_SET: u16 = 1;
pub const LOOKUP_SOURCE: u16 = 2;
pub const LOOKUP_DESTINATION: u16 = 3;
pub const LOOKUP_FLAGS: u16 = 5;
pub const DYNSET_SET: u16 = 1;
pub const NAT_TYPE: u16 = 1;
pub const OBJECT_TYPE: u16 = 1;
pub const XTABLES_NAME: u16 = 1;
pub const XTABLES_REVISION: u16 = 2;
pub const XTABLES_INFO: u16 = 3;

pub fn number(attributes: Attributes<'_>, kind: u16) -> Option<i32> {
    attributes.word(kind).map(i32::from_be_bytes)
}

/// The bytes of a constant.
pub fn value(attributes: Attributes<'_>, kind: u16) -> Option<&[u8]> {
    attributes.nested(kind).get(DATA_VALUE)
}

/// The family in a message's `struct nfgenmsg`, and the attributes that follow it.
pub fn split(body: &[u8]) -> (i32, Attributes<'_>) {
    (body.first().copied().unwrap_or_default().into(), Attributes::after(body, 4))
}
