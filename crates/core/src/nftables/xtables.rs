//! Parses the matches and targets that `iptables-nft` leaves untranslated, as structs of `linux/netfilter/xt_*.h`.

use super::attribute::{XTABLES_INFO, XTABLES_NAME, XTABLES_REVISION, number};
use super::rule::{Condition, Effect, Field, Operand, Verdict, aligned, state};
use crate::bytes::field;
use crate::netlink::Attributes;

pub(crate) enum Target {
    Effect(Effect),
    Verdict(Verdict),
}

pub(crate) fn target(data: Attributes<'_>) -> Target {
    match data.text(XTABLES_NAME) {
        "MARK" | "CONNMARK" => Target::Effect(Effect::Mark),
        "CT" | "NOTRACK" => Target::Effect(Effect::Tracking),
        "AUDIT" | "CHECKSUM" | "CLASSIFY" | "DSCP" | "IDLETIMER" | "LOG" | "NFLOG" | "SET" | "TCPMSS" | "TEE"
        | "TOS" | "TRACE" => Target::Effect(Effect::Other),
        "MASQUERADE" => Target::Verdict(Verdict::Masquerade),
        "SNAT" => Target::Verdict(Verdict::SourceNat),
        "DNAT" | "NETMAP" | "REDIRECT" | "TPROXY" => Target::Verdict(Verdict::Divert),
        _ => Target::Verdict(Verdict::Stop),
    }
}

/// What a match asks of a packet, in a table of this family.
pub(crate) fn conditions(data: Attributes<'_>, family: i32) -> Vec<Condition> {
    let info = Info(data.get(XTABLES_INFO).unwrap_or_default());
    match (data.text(XTABLES_NAME), number(data, XTABLES_REVISION).unwrap_or(0)) {
        ("comment", _) => Vec::new(),
        ("tcp", 0) => info.tcp(),
        ("udp", 0) => info.ports(info.byte(8)),
        ("multiport", 1) => vec![info.multiport()],
        ("iprange", 1) => info.iprange(family),
        ("state", 0) => vec![in_state(u32::from_ne_bytes(field(info.0, 0)), false)],
        ("conntrack", 2 | 3) => info.conntrack(),
        ("addrtype", 1) if field(info.0, 0) == local_destination() => {
            let local = aligned(&u32::from(libc::RTN_LOCAL).to_ne_bytes());
            vec![Condition::equals(Operand::new(Field::DestinationType, 4), local, false)]
        }
        ("mark", 1) => {
            let operand = Operand::new(Field::Mark, 4).masked(aligned(&field::<4>(info.0, 4)), 0);
            vec![Condition::equals(operand, aligned(&field::<4>(info.0, 0)), info.byte(8) != 0)]
        }
        _ => vec![Condition::Unknown],
    }
}

/// `struct xt_addrtype_info_v1` for `--dst-type LOCAL` alone.
fn local_destination() -> [u8; 8] {
    let [first, second] = (1_u16 << libc::RTN_LOCAL).to_ne_bytes();
    [0, 0, first, second, 0, 0, 0, 0]
}

fn in_state(states: u32, inverted: bool) -> Condition {
    Condition::equals(Operand::new(Field::State, 4).masked(aligned(&states.to_ne_bytes()), 0), 0, !inverted)
}

struct Info<'a>(&'a [u8]);

impl Info<'_> {
    fn byte(&self, at: usize) -> u8 {
        field::<1>(self.0, at)[0]
    }

    fn short(&self, at: usize) -> u16 {
        u16::from_ne_bytes(field(self.0, at))
    }

    fn port(&self, at: usize) -> u128 {
        aligned(&self.short(at).to_be_bytes())
    }

    /// The source and destination ranges with which `struct xt_tcp` and `struct xt_udp` begin.
    fn ports(&self, inversions: u8) -> Vec<Condition> {
        let condition = |side: usize| {
            let (at, inverted) = (4 * side, inversions >> side & 1 != 0);
            let (operand, ranges) =
                (Operand::new(Field::Transport(2 * side), 2), vec![[self.port(at), self.port(at + 2)]]);
            let any = !inverted && (self.short(at), self.short(at + 2)) == (0, u16::MAX);
            (!any).then_some(Condition::Within { operand, ranges, inverted })
        };
        (0..2).filter_map(condition).collect()
    }

    fn tcp(&self) -> Vec<Condition> {
        const INVERT_FLAGS: u8 = 4;
        let [option, mask, flags, inversions] = field(self.0, 8);
        let mut conditions = self.ports(inversions);
        if mask != 0 || flags != 0 || inversions & INVERT_FLAGS != 0 {
            let operand = Operand::new(Field::Transport(13), 1).masked(aligned(&[mask]), 0);
            conditions.push(Condition::equals(operand, aligned(&[flags]), inversions & INVERT_FLAGS != 0));
        }
        conditions.extend((option != 0).then_some(Condition::Unknown));
        conditions
    }

    /// `struct xt_multiport_v1`: the side, a count, 15 ports, for each whether it starts a range, and the inversion.
    fn multiport(&self) -> Condition {
        let side @ (0 | 1) = usize::from(self.byte(0)) else { return Condition::Unknown };
        let (mut ranges, mut first) = (Vec::new(), 0);
        while first < usize::from(self.byte(1).min(15)) {
            let last = first + usize::from(self.byte(32 + first) != 0);
            ranges.push([self.port(2 + 2 * first), self.port(2 + 2 * last)]);
            first = last + 1;
        }
        Condition::Within { operand: Operand::new(Field::Transport(2 * side), 2), ranges, inverted: self.byte(47) != 0 }
    }

    /// `struct xt_iprange_mtinfo`: two ranges, and flags that say which are given and which inverted.
    fn iprange(&self, family: i32) -> Vec<Condition> {
        let (source, length) = match family {
            libc::NFPROTO_IPV4 => (12, 4),
            libc::NFPROTO_IPV6 => (8, 16),
            _ => return vec![Condition::Unknown],
        };
        let (flags, address) = (self.byte(64), |at| aligned(&field::<16>(self.0, at)[..length]));
        let condition = |side: usize| Condition::Within {
            operand: Operand::new(Field::Network(source + side * length), length),
            ranges: vec![[address(32 * side), address(32 * side + 16)]],
            inverted: flags >> side & 0x10 != 0,
        };
        (0..2).filter(|side| flags >> side & 1 != 0).map(condition).collect()
    }

    /// `struct xt_conntrack_mtinfo2` and `3`, of which we understand the plain states.
    fn conntrack(&self) -> Vec<Condition> {
        const BY_STATE: u16 = 1;
        const WRITTEN_AS_STATE_MATCH: u16 = 1 << 13;
        const TRANSLATED: u16 = 0xc0;
        const UNTRACKED: u16 = 0x100;
        let (asked, inversions, states) = (self.short(146) & !WRITTEN_AS_STATE_MATCH, self.short(148), self.short(150));
        if asked & BY_STATE == 0 || states & TRANSLATED != 0 {
            return vec![Condition::Unknown];
        }
        let states = u32::from(states & !UNTRACKED) | if states & UNTRACKED == 0 { 0 } else { state::UNTRACKED };
        let others = (asked != BY_STATE).then_some(Condition::Unknown);
        [in_state(states, inversions & BY_STATE != 0)].into_iter().chain(others).collect()
    }
}
