//! Recognises the firewall rules that netavark 1.14 and 2 write, with the nftables driver or the iptables one.
//!
//! They stop only invalid packets and those between isolated bridges, and divert only what is sent to Podman's
//! namespace itself. So they leave alone all that we switch. Any other rule is the user's, wherever it stands.

use super::names::{Names, Table};
use super::rule::{Action, Condition, Effect, Field, Rule, Verdict, aligned, ones, state};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Chain {
    Input,
    Forward,
    /// `PREROUTING` or `OUTPUT`.
    BeforeRouting,
    Postrouting,
    Isolation(u8),
    /// `NETAVARK-HOSTPORT-DNAT`.
    HostPorts,
    /// A subnet's published ports.
    SubnetPorts,
    SetMark,
    /// A subnet's masquerading.
    Subnet,
}

fn chain_kind((table, name): (&Table, &str)) -> Option<Chain> {
    let iptables = match (table.family, table.name.as_str()) {
        (libc::NFPROTO_INET, "netavark") => false,
        (libc::NFPROTO_IPV4 | libc::NFPROTO_IPV6, "filter" | "nat") => true,
        _ => return None,
    };
    Some(match name {
        "INPUT" | "NETAVARK_INPUT" => Chain::Input,
        "FORWARD" | "NETAVARK_FORWARD" => Chain::Forward,
        "PREROUTING" | "OUTPUT" => Chain::BeforeRouting,
        "POSTROUTING" | "NETAVARK-HOSTPORT-MASQ" => Chain::Postrouting,
        "NETAVARK-ISOLATION-1" | "NETAVARK_ISOLATION_1" => Chain::Isolation(1),
        "NETAVARK-ISOLATION-2" | "NETAVARK_ISOLATION_2" => Chain::Isolation(2),
        "NETAVARK-ISOLATION-3" | "NETAVARK_ISOLATION_3" => Chain::Isolation(3),
        "NETAVARK-HOSTPORT-DNAT" => Chain::HostPorts,
        "NETAVARK-HOSTPORT-SETMARK" => Chain::SetMark,
        _ if iptables && name.starts_with("NETAVARK-DN-") => Chain::SubnetPorts,
        _ if iptables && name.starts_with("NETAVARK-") => Chain::Subnet,
        _ if !iptables && name.starts_with("nv_") && name.ends_with("_dnat") => Chain::SubnetPorts,
        _ if !iptables && name.starts_with("nv_") => Chain::Subnet,
        _ => return None,
    })
}

/// Whether netavark's rules in this chain are harmless only because of the conditions under which netavark enters it.
pub(crate) fn is_conditional(chain: (&Table, &str)) -> bool {
    matches!(chain_kind(chain), Some(Chain::Isolation(2 | 3) | Chain::HostPorts | Chain::SubnetPorts | Chain::Subnet))
}

/// Whether this rule of netavark's is a jump that a switched connection might take, to a chain in which a user may
/// have put rules. The jumps for published ports are not: they are for packets to Podman's namespace itself.
pub(crate) fn may_reach_user_rules(rule: &Rule, chains: &Names) -> bool {
    let Action::Verdict(Verdict::Jump(target)) = rule.action else { return false };
    !matches!(chain_kind(chains.name(target)), Some(Chain::HostPorts | Chain::SubnetPorts | Chain::SetMark))
}

/// The conditions that netavark uses, in the order in which [`is_netavarks`] lists them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Test {
    /// The family or the transport protocol, which `nft` and `iptables` add of their own accord.
    Protocol,
    Source,
    Destination,
    NotMulticast,
    LocalDestination,
    Port,
    Invalid,
    Established,
    Marked,
    /// `From`, `To` and `NotTo` hold a bridge's name.
    From(u128),
    To(u128),
    NotTo(u128),
}

/// Whether the bytes compared are a whole name with its final zero, and no wildcard, and that name is a bridge's.
fn names_bridge(name: u128, length: usize, is_bridge: &mut dyn FnMut(&str) -> bool) -> bool {
    let bytes = name.to_be_bytes();
    std::ffi::CStr::from_bytes_until_nul(&bytes[..length]).is_ok_and(|name| name.to_str().is_ok_and(is_bridge))
}

fn test(condition: &Condition, is_bridge: &mut dyn FnMut(&str) -> bool) -> Option<Test> {
    let (operand, [low, high], inverted) = match condition {
        Condition::Within { operand, ranges, inverted } if ranges.len() == 1 => (operand, ranges[0], *inverted),
        Condition::Member { lookup, inverted: false } if lookup.key.first()?.field == Field::Protocol => {
            return Some(Test::Protocol);
        }
        _ => return None,
    };
    let is = |mask: &[u8], value: &[u8]| (operand.mask, low) == (aligned(mask), aligned(value));
    let in_state = |states: u32| is(&states.to_ne_bytes(), &[]);
    let mut bridge = || operand.mask == ones(operand.length) && names_bridge(low, operand.length, is_bridge);
    Some(match (operand.field, inverted) {
        (Field::Transport(2), false) => Test::Port,
        _ if low != high || operand.xor != 0 => return None,
        (Field::Protocol | Field::Family | Field::Network(6 | 9), false) if operand.length == 1 => Test::Protocol,
        (Field::Network(8 | 12), false) => Test::Source,
        (Field::Network(16 | 24), false) => Test::Destination,
        (Field::Network(16), true) if is(&[0xf0], &[0xe0]) => Test::NotMulticast,
        // Netavark 1 misspells `ff00::/8` as `ff::00/8`, which is `::/8`.
        (Field::Network(24), true) if is(&[0xff], &[0xff]) || is(&[0xff], &[0]) => Test::NotMulticast,
        (Field::DestinationType, false) if is(&[0xff; 4], &u32::from(libc::RTN_LOCAL).to_ne_bytes()) => {
            Test::LocalDestination
        }
        (Field::State, true) if in_state(state::INVALID) => Test::Invalid,
        (Field::State, true) if in_state(state::ESTABLISHED | state::RELATED) => Test::Established,
        (Field::Mark, false) => Test::Marked,
        (Field::InputName, false) if bridge() => Test::From(low),
        (Field::OutputName, false) if bridge() => Test::To(low),
        (Field::OutputName, true) if bridge() => Test::NotTo(low),
        _ => return None,
    })
}

/// Whether netavark wrote this rule, judging by its shape and its chain. `chain` is that chain's number in `chains`.
pub(crate) fn is_netavarks(rule: &Rule, chain: usize, chains: &Names, is_bridge: &mut dyn FnMut(&str) -> bool) -> bool {
    use Chain::*;
    use Test::*;
    use Verdict::*;

    let (Some(kind), &Action::Verdict(verdict)) = (chain_kind(chains.name(chain)), &rule.action) else { return false };
    let expected = |effect: &Effect| match effect {
        // `iptables` gives every rule a counter.
        Effect::Count => chains.name(chain).0.family != libc::NFPROTO_INET,
        Effect::Mark => kind == SetMark || verdict == Divert,
        _ => false,
    };
    let tests: Option<Vec<_>> = rule.conditions.iter().map(|condition| test(condition, is_bridge)).collect();
    let Some(mut tests) = tests.filter(|_| rule.effects.iter().all(expected)) else { return false };
    tests.retain(|&test| test != Protocol);
    tests.sort_unstable();
    // A range of ports can be two comparisons.
    tests.dedup();
    if let Jump(target) = verdict {
        return match (kind, &tests[..], chain_kind(chains.name(target))) {
            (Isolation(1), [From(bridge), NotTo(same)], Some(Isolation(2 | 3))) => bridge == same,
            (Input, [], Some(Input))
            | (Forward, [], Some(Forward | Isolation(1)))
            | (Isolation(3), [], Some(Isolation(2)))
            | (BeforeRouting, [LocalDestination], Some(HostPorts))
            | (HostPorts, [Port] | [Destination, Port], Some(SubnetPorts))
            | (SubnetPorts, [Source, Port] | [Source, Destination, Port], Some(SetMark))
            | (Postrouting, [], Some(Postrouting))
            | (Postrouting, [Source], Some(Subnet)) => true,
            _ => false,
        };
    }
    matches!(
        (kind, &tests[..], verdict),
        (Input, [Source, Port], Accept)
            | (Forward, [Invalid], Stop)
            | (Forward, [Source] | [Destination, Established] | [Marked], Accept)
            | (Isolation(2 | 3), [To(_)], Stop)
            | (HostPorts, [Destination, Port], Divert)
            | (SubnetPorts, [Port] | [Destination, Port], Divert)
            | (SetMark, [], Continue)
            | (Postrouting, [Marked], Masquerade)
            | (Subnet, [Destination], Accept)
            | (Subnet, [NotMulticast], Masquerade | SourceNat)
    )
}
