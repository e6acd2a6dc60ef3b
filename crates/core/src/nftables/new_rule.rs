//! Builds one rule of our own from nftables expressions.

use std::net::IpAddr;

use ipnet::IpNet;

use super::attribute::*;
use crate::netlink::push_attribute;

const REGISTER: u32 = libc::NFT_REG_1 as u32;

/// A list of attributes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Body(pub(super) Vec<u8>);

impl Body {
    fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        push_attribute(&mut self.0, kind, value);
        self
    }

    pub(super) fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub(super) fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, format!("{value}\0").as_bytes())
    }

    pub(super) fn nest(self, kind: u16, inner: Self) -> Self {
        self.bytes(kind | libc::NLA_F_NESTED as u16, &inner.0)
    }

    fn constant(self, kind: u16, value: &[u8]) -> Self {
        self.nest(kind, Self::default().bytes(DATA_VALUE, value))
    }
}

/// A rule, built from left to right as `nft` prints it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct NewRule(pub(super) Body);

impl NewRule {
    fn push(self, name: &str, data: Body) -> Self {
        Self(self.0.nest(LIST_ELEMENT, Body::default().text(EXPRESSION_NAME, name).nest(EXPRESSION_DATA, data)))
    }

    fn compare(self, operator: i32, value: &[u8]) -> Self {
        let compared = Body::default().number(SOURCE, REGISTER).number(OPERATOR, operator as u32);
        self.push("cmp", compared.constant(COMPARE_DATA, value))
    }

    fn equals(self, value: &[u8]) -> Self {
        self.is(true, value)
    }

    fn is(self, is: bool, value: &[u8]) -> Self {
        self.compare(if is { libc::NFT_CMP_EQ } else { libc::NFT_CMP_NEQ }, value)
    }

    fn bitwise(self, mask: &[u8], xor: &[u8]) -> Self {
        let registers = Body::default().number(SOURCE, REGISTER).number(BITWISE_DESTINATION, REGISTER);
        self.push(
            "bitwise",
            registers.number(BITWISE_LENGTH, mask.len() as u32).constant(BITWISE_MASK, mask).constant(BITWISE_XOR, xor),
        )
    }

    fn masked(self, mask: &[u8]) -> Self {
        self.bitwise(mask, &vec![0; mask.len()])
    }

    fn payload(self, base: i32, offset: u32, length: usize) -> Self {
        let place = Body::default().number(DESTINATION, REGISTER).number(PAYLOAD_BASE, base as u32);
        self.push("payload", place.number(PAYLOAD_OFFSET, offset).number(PAYLOAD_LENGTH, length as u32))
    }

    fn ct(self, key: i32) -> Self {
        self.push("ct", Body::default().number(KEY, key as u32).number(DESTINATION, REGISTER))
    }

    fn verdict(self, code: i32) -> Self {
        let verdict = Body::default().nest(DATA_VERDICT, Body::default().number(VERDICT_CODE, code as u32));
        self.push(
            "immediate",
            Body::default().number(DESTINATION, libc::NFT_REG_VERDICT as u32).nest(IMMEDIATE_DATA, verdict),
        )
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

    /// `meta protocol TYPE`, or `!=`
    pub(super) fn ether_type(self, is: bool, kind: i32) -> Self {
        self.meta(libc::NFT_META_PROTOCOL).is(is, &(kind as u16).to_be_bytes())
    }

    fn address(self, range: IpNet, [ipv4, ipv6]: [u32; 2]) -> Self {
        let (kind, offset) = if range.addr().is_ipv4() { (libc::ETH_P_IP, ipv4) } else { (libc::ETH_P_IPV6, ipv6) };
        let mask = octets(range.netmask());
        let loaded = self.ether_type(true, kind).payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, mask.len());
        let is_whole = range.prefix_len() == range.max_prefix_len();
        if is_whole { loaded } else { loaded.masked(&mask) }.equals(&octets(range.network()))
    }

    /// `ip saddr RANGE`, or `ip6`
    pub(super) fn source(self, range: impl Into<IpNet>) -> Self {
        self.address(range.into(), [12, 8])
    }

    /// `ip daddr RANGE`, or `ip6`
    pub(super) fn destination(self, range: impl Into<IpNet>) -> Self {
        self.address(range.into(), [16, 24])
    }

    /// `iifname NAME`, or `oifname`
    pub(super) fn interface(self, inward: bool, name: &str) -> Self {
        self.meta(if inward { libc::NFT_META_IIFNAME } else { libc::NFT_META_OIFNAME })
            .equals(format!("{name}\0").as_bytes())
    }

    /// `iif INDEX`, or `!=`
    pub(super) fn enters_at(self, is: bool, index: u32) -> Self {
        self.meta(libc::NFT_META_IIF).is(is, &index.to_ne_bytes())
    }

    /// `oif INDEX`
    pub(super) fn leaves_at(self, index: u32) -> Self {
        self.meta(libc::NFT_META_OIF).equals(&index.to_ne_bytes())
    }

    /// `meta l4proto PROTOCOL`
    pub(super) fn protocol(self, protocol: i32) -> Self {
        self.meta(libc::NFT_META_L4PROTO).equals(&[protocol as u8])
    }

    /// `th dport PORT`
    pub(super) fn port(self, port: u16) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2).equals(&port.to_be_bytes())
    }

    /// `tcp flags & ack == ack`
    pub(super) fn tcp_ack(self) -> Self {
        self.protocol(libc::IPPROTO_TCP)
            .payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1)
            .masked(&[0x10])
            .equals(&[0x10])
    }

    /// `icmpv6 type nd-neighbor-solicit-nd-neighbor-advert`
    pub(super) fn neighbour_discovery(self) -> Self {
        let kind = self.protocol(libc::IPPROTO_ICMPV6).payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 1);
        kind.compare(libc::NFT_CMP_GTE, &[135]).compare(libc::NFT_CMP_LTE, &[136])
    }

    /// `fib daddr type TYPE`, or `!=`
    pub(super) fn address_type(self, is: bool, kind: u8) -> Self {
        let lookup = Body::default().number(DESTINATION, REGISTER).number(FIB_RESULT, 3).number(FIB_FLAGS, 2);
        self.push("fib", lookup).is(is, &u32::from(kind).to_ne_bytes())
    }

    /// `meta mark MARK`
    pub(super) fn mark(self, mark: u32) -> Self {
        self.meta(libc::NFT_META_MARK).equals(&mark.to_ne_bytes())
    }

    /// `ct state STATES`
    pub(super) fn state(self, states: u32) -> Self {
        self.ct(libc::NFT_CT_STATE).masked(&states.to_ne_bytes()).is(false, &[0; 4])
    }

    /// `ct direction reply`, or `original`
    pub(super) fn reply(self, is: bool) -> Self {
        self.ct(libc::NFT_CT_DIRECTION).equals(&[is.into()])
    }

    /// `ct mark & MASK == VALUE`
    pub(super) fn connection_mark(self, mask: u32, value: u32) -> Self {
        self.ct(libc::NFT_CT_MARK).masked(&mask.to_ne_bytes()).equals(&value.to_ne_bytes())
    }

    /// `ct mark set ct mark & ~MASK | VALUE`
    pub(super) fn set_connection_mark(self, mask: u32, value: u32) -> Self {
        let changed = self.ct(libc::NFT_CT_MARK).bitwise(&(!mask).to_ne_bytes(), &value.to_ne_bytes());
        changed.push("ct", Body::default().number(KEY, libc::NFT_CT_MARK as u32).number(CT_SOURCE, REGISTER))
    }

    pub(super) fn accept(self) -> Self {
        self.verdict(libc::NF_ACCEPT)
    }

    pub(super) fn discard(self) -> Self {
        self.verdict(libc::NF_DROP)
    }

    /// `reject with tcp reset`
    pub(super) fn reset(self) -> Self {
        self.protocol(libc::IPPROTO_TCP)
            .push("reject", Body::default().number(REJECT_TYPE, libc::NFT_REJECT_TCP_RST as u32))
    }

    /// `reject with icmpx admin-prohibited`
    pub(super) fn prohibit(self) -> Self {
        let kind = Body::default().number(REJECT_TYPE, libc::NFT_REJECT_ICMPX_UNREACH as u32);
        self.push("reject", kind.bytes(REJECT_CODE, &[libc::NFT_REJECT_ICMPX_ADMIN_PROHIBITED as u8]))
    }

    /// `queue to NUMBER`. With `bypass`, packets pass while nobody reads it. `xtables` takes the target of iptables.
    pub(super) fn queue(self, number: u16, bypass: bool, xtables: bool) -> Self {
        if xtables {
            let info = [number, 1, bypass.into(), 0].map(u16::to_ne_bytes);
            let target = Body::default().text(XTABLES_NAME, "NFQUEUE").number(XTABLES_REVISION, 3);
            return self.push("target", target.bytes(XTABLES_INFO, info.as_flattened()));
        }
        let flags = u16::from(bypass).to_be_bytes();
        self.push("queue", Body::default().bytes(QUEUE_NUMBER, &number.to_be_bytes()).bytes(QUEUE_FLAGS, &flags))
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

    /// `snat to ip saddr`, or `ip6`. No later chain then translates the connection.
    pub(super) fn keep_source(self, ipv6: bool) -> Self {
        let (kind, family, offset, length) = match ipv6 {
            true => (libc::ETH_P_IPV6, libc::NFPROTO_IPV6, 8, 16),
            false => (libc::ETH_P_IP, libc::NFPROTO_IPV4, 12, 4),
        };
        let nat = Body::default().number(NAT_TYPE, libc::NFT_NAT_SNAT as u32).number(NAT_FAMILY, family as u32);
        let loaded = self.ether_type(true, kind).payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length);
        loaded.push("nat", nat.number(NAT_ADDRESS, REGISTER))
    }

    /// `dnat to ADDRESS[:PORT]`
    pub(super) fn translate_to(self, address: IpAddr, port: Option<u16>) -> Self {
        let family = if address.is_ipv4() { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 };
        let nat = Body::default().number(NAT_TYPE, libc::NFT_NAT_DNAT as u32).number(NAT_FAMILY, family as u32);
        let (loaded, nat, second) =
            (self.load(&octets(address)), nat.number(NAT_ADDRESS, REGISTER), libc::NFT_REG_2 as u32);
        let Some(port) = port else { return loaded.push("nat", nat) };
        let port = Body::default().number(DESTINATION, second).constant(IMMEDIATE_DATA, &port.to_be_bytes());
        loaded.push("immediate", port).push("nat", nat.number(NAT_PORT, second))
    }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(v4) => v4.octets().into(),
        IpAddr::V6(v6) => v6.octets().into(),
    }
}
