//! Reading one namespace's nftables ruleset, which also holds the rules of `iptables-nft`.

use std::io;

use ipnet::IpNet;

use super::routes::address;
use crate::policy::{Barrier, Rules};
use crate::sys::netlink::{Attributes, Netlink};

const fn message(kind: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16
}

/// `struct nfgenmsg`, for all families.
const EVERY_FAMILY: [u8; 4] = [0; 4];

/// Attribute numbers from `linux/netfilter/nf_tables.h`.
mod attribute {
    pub const CHAIN_POLICY: u16 = 5;
    pub const RULE_TABLE: u16 = 1;
    pub const RULE_CHAIN: u16 = 2;
    pub const RULE_EXPRESSIONS: u16 = 4;
    pub const EXPRESSION_NAME: u16 = 1;
    pub const EXPRESSION_DATA: u16 = 2;
    pub const DATA_VALUE: u16 = 1;
    pub const DATA_VERDICT: u16 = 2;
    pub const VERDICT_CODE: u16 = 1;
    pub const VERDICT_CHAIN: u16 = 2;
    pub const IMMEDIATE_DATA: u16 = 2;
    pub const PAYLOAD_BASE: u16 = 2;
    pub const PAYLOAD_OFFSET: u16 = 3;
    pub const META_KEY: u16 = 2;
    pub const BITWISE_MASK: u16 = 4;
    pub const COMPARE_OPERATOR: u16 = 2;
    pub const COMPARE_DATA: u16 = 3;
    pub const LOOKUP_DESTINATION: u16 = 3;
    pub const COMPAT_NAME: u16 = 1;
    pub const GENERATION_ID: u16 = 1;
}
use attribute::*;

fn number(attributes: Attributes<'_>, kind: u16) -> Option<i32> {
    attributes.word(kind).map(i32::from_be_bytes)
}

/// What the expression before a comparison has loaded.
#[derive(Clone, Copy)]
enum Loaded {
    Protocol,
    Port,
    /// With the address's size in bytes, and the length of its mask if it has one.
    Address(usize, Option<u8>),
    Unknown,
}

#[derive(Default)]
struct Rule<'a> {
    table: &'a str,
    chain: &'a str,
    jumps_to: &'a str,
    stops: bool,
    diverts: bool,
    by_connection_state: bool,
    other_protocol: bool,
    conditions: Barrier,
}

impl<'a> Rule<'a> {
    fn parse(body: &'a [u8]) -> Self {
        let found = Attributes::after(body, EVERY_FAMILY.len());
        let mut rule = Self { table: found.text(RULE_TABLE), chain: found.text(RULE_CHAIN), ..Self::default() };
        let mut loaded = Loaded::Unknown;
        for (_, expression) in found.nested(RULE_EXPRESSIONS) {
            let expression = Attributes(expression);
            loaded = rule.read(expression.text(EXPRESSION_NAME), expression.nested(EXPRESSION_DATA), loaded);
        }
        rule
    }

    fn read(&mut self, name: &str, data: Attributes<'a>, loaded: Loaded) -> Loaded {
        match (name, loaded) {
            ("meta", _) if number(data, META_KEY) == Some(libc::NFT_META_L4PROTO) => return Loaded::Protocol,
            ("payload", _) => match (number(data, PAYLOAD_BASE), number(data, PAYLOAD_OFFSET)) {
                (Some(libc::NFT_PAYLOAD_TRANSPORT_HEADER), Some(0 | 2)) => return Loaded::Port,
                (Some(libc::NFT_PAYLOAD_NETWORK_HEADER), Some(12 | 16)) => return Loaded::Address(4, None),
                (Some(libc::NFT_PAYLOAD_NETWORK_HEADER), Some(8 | 24)) => return Loaded::Address(16, None),
                _ => {}
            },
            ("bitwise", Loaded::Address(size, None)) => {
                let mask = data.nested(BITWISE_MASK).get(DATA_VALUE).and_then(address);
                if let Some(prefix) = mask.and_then(|mask| ipnet::ip_mask_to_prefix(mask).ok()) {
                    return Loaded::Address(size, Some(prefix));
                }
            }
            ("cmp", _) if number(data, COMPARE_OPERATOR) == Some(libc::NFT_CMP_EQ) => {
                self.compare(loaded, data.nested(COMPARE_DATA).get(DATA_VALUE).unwrap_or_default());
            }
            ("immediate", _) => {
                let verdict = data.nested(IMMEDIATE_DATA).nested(DATA_VERDICT);
                self.stops |= number(verdict, VERDICT_CODE) == Some(libc::NF_DROP);
                self.jumps_to = verdict.text(VERDICT_CHAIN);
            }
            // A verdict map may hold a drop.
            ("lookup", _) => self.stops |= number(data, LOOKUP_DESTINATION) == Some(libc::NFT_REG_VERDICT),
            ("reject" | "queue" | "fwd", _) => self.stops = true,
            ("nat" | "redir" | "tproxy", _) => self.diverts = true,
            ("ct", _) => self.by_connection_state = true,
            ("match" | "target", _) => match data.text(COMPAT_NAME) {
                "REJECT" | "NFQUEUE" => self.stops = true,
                "DNAT" | "REDIRECT" | "TPROXY" => self.diverts = true,
                "conntrack" => self.by_connection_state = true,
                _ => {}
            },
            _ => {}
        }
        Loaded::Unknown
    }

    fn compare(&mut self, loaded: Loaded, value: &[u8]) {
        match (loaded, value) {
            (Loaded::Protocol, &[protocol]) => self.other_protocol |= i32::from(protocol) != libc::IPPROTO_TCP,
            (Loaded::Port, &[high, low]) => self.conditions.ports.push(u16::from_be_bytes([high, low])),
            // A prefix of whole bytes is compared without a mask. Shorter IPv6 ones could be IPv4's time to live.
            (Loaded::Address(size, prefix), _) if value.len() <= size && (size == 4 || value.len() >= 4) => {
                let mut full = value.to_vec();
                full.resize(size, 0);
                let prefix = prefix.unwrap_or(value.len() as u8 * 8);
                self.conditions.ranges.extend(address(&full).and_then(|start| IpNet::new(start, prefix).ok()));
            }
            _ => {}
        }
    }

    /// Netavark stops only invalid packets and those between isolated bridges, and diverts only published ports.
    fn is_netavarks(&self) -> bool {
        let placed =
            self.table == "netavark" || [self.chain, self.jumps_to].iter().any(|name| name.starts_with("NETAVARK"));
        let invalid_only =
            self.by_connection_state && self.conditions.ports.is_empty() && self.chain.ends_with("FORWARD");
        let for_ports = ["dnat", "DNAT", "NETAVARK-DN-"].iter().any(|mark| self.chain.contains(mark));
        placed && (!self.stops || invalid_only || self.chain.contains("ISOLATION")) && (!self.diverts || for_ports)
    }
}

/// Takes in the body of one `NFT_MSG_NEWRULE`.
pub fn add_rule(rules: &mut Rules, body: &[u8], without_netavark: bool) {
    let rule = Rule::parse(body);
    if !(without_netavark && rule.is_netavarks()) {
        rules.filters = true;
        rules.diverts |= rule.diverts && !rule.other_protocol;
        if rule.stops && !rule.other_protocol {
            rules.add_barrier(rule.conditions);
        }
    }
}

#[derive(Debug)]
pub struct Nftables(Netlink);

impl Nftables {
    pub fn open() -> io::Result<Self> {
        Netlink::open(libc::NETLINK_NETFILTER).map(Self)
    }

    /// A number that changes with the ruleset.
    pub fn generation(&mut self) -> Option<i32> {
        let answer = self.0.get(message(libc::NFT_MSG_GETGEN), &EVERY_FAMILY).ok()?;
        number(Attributes::after(&answer, EVERY_FAMILY.len()), GENERATION_ID)
    }

    pub fn read(&mut self, without_netavark: bool) -> io::Result<Rules> {
        let mut rules = Rules::default();
        super::unless_absent(self.0.dump(message(libc::NFT_MSG_GETCHAIN), &EVERY_FAMILY, |chain| {
            if number(Attributes::after(chain, EVERY_FAMILY.len()), CHAIN_POLICY) == Some(libc::NF_DROP) {
                rules.add_barrier(Barrier::default());
            }
        }))?;
        let each = |rule: &[u8]| add_rule(&mut rules, rule, without_netavark);
        super::unless_absent(self.0.dump(message(libc::NFT_MSG_GETRULE), &EVERY_FAMILY, each))?;
        Ok(rules)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_is_reduced_to_its_ports_and_ranges() {
        // The kernel's messages for `ip daddr 192.0.2.0/25 tcp dport 443 drop` and `ip6 saddr 2001:db8::/32 reject`.
        let mut rules = Rules::default();
        add_rule(&mut rules, include_bytes!("../../fuzz/seeds/nft_rule/drop"), true);
        add_rule(&mut rules, include_bytes!("../../fuzz/seeds/nft_rule/reject"), true);
        let barrier =
            |ports: &[u16], range: &str| Barrier { ports: ports.into(), ranges: vec![range.parse().unwrap()] };
        assert_eq!(rules.barriers, [barrier(&[443], "192.0.2.0/25"), barrier(&[], "2001:db8::/32")]);
    }
}
