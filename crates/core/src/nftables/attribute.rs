//! Attribute numbers from `linux/netfilter/nf_tables.h`, and how their values are written.

use crate::netlink::Attributes;

pub(crate) const GENERATION_ID: u16 = 1;

/// The table's name has this number in chains, rules, sets and lists of elements alike.
pub(crate) const TABLE: u16 = 1;

pub(crate) const CHAIN_NAME: u16 = 3;
pub(crate) const CHAIN_HOOK: u16 = 4;
pub(crate) const CHAIN_POLICY: u16 = 5;
pub(crate) const CHAIN_TYPE: u16 = 7;
pub(crate) const HOOK_NUMBER: u16 = 1;
pub(crate) const HOOK_PRIORITY: u16 = 2;

pub(crate) const RULE_CHAIN: u16 = 2;
pub(crate) const RULE_EXPRESSIONS: u16 = 4;
pub(crate) const LIST_ELEMENT: u16 = 1;
pub(crate) const EXPRESSION_NAME: u16 = 1;
pub(crate) const EXPRESSION_DATA: u16 = 2;

pub(crate) const SET_NAME: u16 = 2;
pub(crate) const SET_FLAGS: u16 = 3;
pub(crate) const SET_KEY_LENGTH: u16 = 5;
pub(crate) const ELEMENTS: u16 = 3;
pub(crate) const ELEMENT_KEY: u16 = 1;
pub(crate) const ELEMENT_DATA: u16 = 2;
pub(crate) const ELEMENT_FLAGS: u16 = 3;
pub(crate) const ELEMENT_EXPIRATION: u16 = 5;
pub(crate) const ELEMENT_EXPRESSION: u16 = 7;
pub(crate) const ELEMENT_KEY_END: u16 = 10;
pub(crate) const ELEMENT_EXPRESSIONS: u16 = 11;

pub(crate) const DATA_VALUE: u16 = 1;
pub(crate) const DATA_VERDICT: u16 = 2;
pub(crate) const VERDICT_CODE: u16 = 1;
pub(crate) const VERDICT_CHAIN: u16 = 2;

/// The register that `payload`, `meta`, `ct`, `fib` and `immediate` write.
pub(crate) const DESTINATION: u16 = 1;
/// The register that `bitwise`, `cmp` and `range` read.
pub(crate) const SOURCE: u16 = 1;
/// What `meta` or `ct` reads or writes.
pub(crate) const KEY: u16 = 2;
/// How `cmp` or `range` compares.
pub(crate) const OPERATOR: u16 = 2;

pub(crate) const IMMEDIATE_DATA: u16 = 2;
pub(crate) const PAYLOAD_BASE: u16 = 2;
pub(crate) const PAYLOAD_OFFSET: u16 = 3;
pub(crate) const PAYLOAD_LENGTH: u16 = 4;
pub(crate) const FIB_RESULT: u16 = 2;
pub(crate) const FIB_FLAGS: u16 = 3;
pub(crate) const BITWISE_DESTINATION: u16 = 2;
pub(crate) const BITWISE_MASK: u16 = 4;
pub(crate) const BITWISE_XOR: u16 = 5;
pub(crate) const COMPARE_DATA: u16 = 3;
pub(crate) const RANGE_FROM: u16 = 3;
pub(crate) const RANGE_TO: u16 = 4;
pub(crate) const LOOKUP_SET: u16 = 1;
pub(crate) const LOOKUP_SOURCE: u16 = 2;
pub(crate) const LOOKUP_DESTINATION: u16 = 3;
pub(crate) const LOOKUP_FLAGS: u16 = 5;
pub(crate) const DYNSET_SET: u16 = 1;
pub(crate) const META_SOURCE: u16 = 3;
pub(crate) const NAT_TYPE: u16 = 1;
pub(crate) const NAT_FAMILY: u16 = 2;
pub(crate) const NAT_ADDRESS: u16 = 3;
pub(crate) const NAT_PORT: u16 = 5;
pub(crate) const BITWISE_LENGTH: u16 = 3;
pub(crate) const CT_SOURCE: u16 = 4;
pub(crate) const REJECT_TYPE: u16 = 1;
pub(crate) const REJECT_CODE: u16 = 2;
pub(crate) const QUEUE_NUMBER: u16 = 1;
pub(crate) const QUEUE_FLAGS: u16 = 3;
pub(crate) const SOCKET_KEY: u16 = 1;
pub(crate) const SOCKET_DESTINATION: u16 = 2;
pub(crate) const OBJECT_TYPE: u16 = 1;
pub(crate) const XTABLES_NAME: u16 = 1;
pub(crate) const XTABLES_REVISION: u16 = 2;
pub(crate) const XTABLES_INFO: u16 = 3;

pub(crate) fn number(attributes: Attributes<'_>, kind: u16) -> Option<i32> {
    attributes.word(kind).map(i32::from_be_bytes)
}

/// The bytes of a constant.
pub(crate) fn value(attributes: Attributes<'_>, kind: u16) -> Option<&[u8]> {
    attributes.nested(kind).get(DATA_VALUE)
}

/// The family in a message's `struct nfgenmsg`, and the attributes that follow it.
pub(crate) fn split(body: &[u8]) -> (i32, Attributes<'_>) {
    (body.first().copied().unwrap_or_default().into(), Attributes::after(body, 4))
}
