//! Follows a connection's packets through the chains of a parsed nftables ruleset, to see whether one may be stopped.

use std::net::SocketAddr;

use super::packet::{ACK, End, Packet, SYN};
use super::rule::{Action, Condition, Lookup, Rule, Verdict, state};
use super::set::{Found, Set};

/// The kernel's limit on nested jumps.
const MAX_JUMP_DEPTH: usize = 16;
/// A packet that takes more tests than this counts as stopped. Jumps can multiply a few rules into billions.
const MAX_WORK: usize = 1 << 16;
/// The ends of the range from which the kernel chooses a port by default.
const EPHEMERAL_PORTS: [u16; 2] = [32768, 60999];

fn ip_family(ipv6: bool) -> i32 {
    if ipv6 { libc::NFPROTO_IPV6 } else { libc::NFPROTO_IPV4 }
}

/// Where a base chain is attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hook {
    pub(crate) chain: usize,
    pub(crate) family: i32,
    pub(crate) number: i32,
    pub(crate) priority: i32,
    /// Such a chain sees only the first packet of a connection.
    pub(crate) nat: bool,
    pub(crate) drops_by_default: bool,
}

#[derive(Clone, Copy)]
struct Segment {
    /// The container sends the segment.
    outgoing: bool,
    flags: u8,
    state: u32,
}

const DATA: [Segment; 2] = [
    Segment { outgoing: true, flags: ACK, state: state::ESTABLISHED },
    Segment { outgoing: false, flags: ACK, state: state::ESTABLISHED },
];

/// The hooks of all families, in the order in which a packet meets them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Ingress,
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
    Egress,
    /// A bridge's hooks, and ARP's.
    Other,
}

impl Hook {
    fn is_ip(&self) -> bool {
        matches!(self.family, libc::NFPROTO_INET | libc::NFPROTO_IPV4 | libc::NFPROTO_IPV6)
    }

    fn stage(&self) -> Stage {
        match (self.family, self.number) {
            (libc::NFPROTO_NETDEV, libc::NF_NETDEV_INGRESS) => Stage::Ingress,
            (libc::NFPROTO_NETDEV, _) => Stage::Egress,
            _ if !self.is_ip() => Stage::Other,
            (_, libc::NF_INET_INGRESS) => Stage::Ingress,
            (_, libc::NF_INET_PRE_ROUTING) => Stage::Prerouting,
            (_, libc::NF_INET_LOCAL_IN) => Stage::Input,
            (_, libc::NF_INET_FORWARD) => Stage::Forward,
            (_, libc::NF_INET_LOCAL_OUT) => Stage::Output,
            (_, libc::NF_INET_POST_ROUTING) => Stage::Postrouting,
            _ => Stage::Other,
        }
    }

    fn sees(&self, segment: Segment, ipv6: bool, forwarded: bool) -> bool {
        let on_path = match self.stage() {
            Stage::Ingress | Stage::Prerouting => forwarded || !segment.outgoing,
            Stage::Postrouting | Stage::Egress => forwarded || segment.outgoing,
            Stage::Input => !forwarded && !segment.outgoing,
            Stage::Output => !forwarded && segment.outgoing,
            Stage::Forward => forwarded,
            Stage::Other => true,
        };
        on_path && self.family != ip_family(!ipv6) && (!self.nat || segment.state == state::NEW)
    }

    /// Whether connection tracking has looked at a packet by the time that it comes here.
    fn is_tracked(&self) -> bool {
        match self.stage() {
            Stage::Prerouting | Stage::Output => self.priority > libc::NF_IP_PRI_CONNTRACK,
            Stage::Input | Stage::Forward | Stage::Postrouting => true,
            Stage::Ingress | Stage::Egress | Stage::Other => false,
        }
    }

    /// Whether a packet has a masqueraded address here, in place of the container's.
    fn is_outside_nat(&self, outgoing: bool) -> bool {
        match self.stage() {
            Stage::Ingress => !outgoing,
            Stage::Prerouting => !outgoing && !self.nat && self.priority <= libc::NF_IP_PRI_NAT_DST,
            Stage::Postrouting => outgoing && !self.nat && self.priority >= libc::NF_IP_PRI_NAT_SRC,
            Stage::Egress => outgoing,
            _ => false,
        }
    }
}

/// The rules of one namespace. In each question, `ends` are the container's end and its peer's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ruleset {
    pub(super) hooks: Vec<Hook>,
    pub(super) chains: Vec<Vec<Rule>>,
    /// `None` for a set whose elements we do not know.
    pub(super) sets: Vec<Option<Set>>,
    /// The namespace is Podman's, which forwards the container's packets, tracks them and masquerades them.
    pub(super) forwards: bool,
    /// A rule that is not netavark's masquerades, and may choose another port too.
    pub(super) masquerades: bool,
    /// A rule changes how connections are tracked.
    pub(super) alters_tracking: bool,
}

impl Ruleset {
    /// Whether a connection may fail that the container makes or, if it is `inbound`, accepts. Port 0 is one that
    /// the kernel has yet to choose.
    pub(crate) fn may_stop_new(&self, [own, peer]: [SocketAddr; 2], inbound: bool) -> bool {
        let handshake = [
            Segment { outgoing: !inbound, flags: SYN, state: state::NEW },
            Segment { outgoing: inbound, flags: SYN | ACK, state: state::ESTABLISHED },
        ];
        let given = [own.port()];
        let ports = if own.port() == 0 { &EPHEMERAL_PORTS[..] } else { &given };
        ports.iter().any(|&port| {
            handshake.iter().chain(&DATA).any(|&segment| self.may_stop([(own.ip(), port).into(), peer], segment))
        })
    }

    /// Whether an open connection may get no answer to what the container sends next.
    ///
    /// A container's namespace tracks connections only from its first rule that needs it. To that rule, the next
    /// packet of an older connection is `new`.
    pub(crate) fn may_stop_open(&self, ends: [SocketAddr; 2]) -> bool {
        let first_tracked = (!self.forwards).then_some(Segment { outgoing: true, flags: ACK, state: state::NEW });
        DATA.into_iter().chain(first_tracked).any(|segment| self.may_stop(ends, segment))
    }

    fn may_stop(&self, ends: [SocketAddr; 2], segment: Segment) -> bool {
        let mut work = 0;
        self.hooks.iter().filter(|hook| hook.sees(segment, ends[1].is_ipv6(), self.forwards)).any(|hook| {
            let packet = self.packet_at(hook, ends, segment);
            let outcome = Walk { ruleset: self, packet: &packet, work: &mut work }.chain(hook.chain, 0);
            outcome.stops || (outcome.returns && hook.drops_by_default)
        })
    }

    fn packet_at(&self, hook: &Hook, [own, peer]: [SocketAddr; 2], segment: Segment) -> Packet {
        // Without ARP no packet gets anywhere, and we cannot tell whose ARP a rule is about.
        if hook.family == libc::NFPROTO_ARP {
            return Packet::default();
        }
        let (ipv6, mut own) = (peer.is_ipv6(), End::from(own));
        if hook.is_outside_nat(segment.outgoing) {
            own.address.take_if(|_| self.forwards || self.masquerades);
            own.port.take_if(|_| self.masquerades);
        }
        let ends = if segment.outgoing { [own, peer.into()] } else { [peer.into(), own] };
        let mut packet = Packet::segment(ipv6, ends, segment.flags);
        packet.family = hook.is_ip().then_some(ip_family(ipv6) as u8);
        packet.state = (hook.is_tracked() && !self.alters_tracking).then_some(segment.state);
        packet
    }

    /// Whether a rule of this chain, in a table of this family, may give some TCP connection another address.
    pub(super) fn diverts(&self, chain: usize, family: i32) -> bool {
        let translates = |rule: &&Rule| matches!(rule.action, Action::Verdict(Verdict::Divert | Verdict::SourceNat));
        [false, true].into_iter().filter(|&ipv6| family != ip_family(!ipv6)).any(|ipv6| {
            let mut packet = Packet::tcp(ipv6);
            packet.family = Some(ip_family(ipv6) as u8);
            let mut walk = Walk { ruleset: self, packet: &packet, work: &mut 0 };
            self.chains[chain].iter().filter(translates).any(|rule| walk.matches(rule) != Some(false))
        })
    }
}

/// What may become of a packet in a chain. With neither, it is accepted.
#[derive(Clone, Copy, Default)]
struct Outcome {
    stops: bool,
    returns: bool,
}

/// The evaluation of the chains for one packet. An answer of `None` means that it depends on something unknown.
struct Walk<'a> {
    ruleset: &'a Ruleset,
    packet: &'a Packet,
    work: &'a mut usize,
}

impl<'a> Walk<'a> {
    fn find(&mut self, lookup: &Lookup) -> Found<'a> {
        match self.ruleset.sets.get(lookup.set) {
            Some(Some(set)) if *self.work <= MAX_WORK => set.find(&lookup.key, self.packet, self.work),
            _ => Found::ANYTHING,
        }
    }

    fn holds(&mut self, condition: &Condition) -> Option<bool> {
        *self.work += 1;
        match condition {
            Condition::Within { operand, ranges, inverted } => {
                let bits = self.packet.load(operand);
                let answers = || ranges.iter().map(|&range| bits.is_within(range));
                let within = answers().any(|answer| answer == Some(true));
                (within || answers().all(|answer| answer.is_some())).then_some(within != *inverted)
            }
            Condition::Member { lookup, inverted } => self.find(lookup).member.map(|member| member != *inverted),
            Condition::Unknown => None,
        }
    }

    fn matches(&mut self, rule: &Rule) -> Option<bool> {
        let mut certain = true;
        for condition in &rule.conditions {
            match self.holds(condition) {
                Some(false) => return Some(false),
                answer => certain &= answer.is_some(),
            }
        }
        certain.then_some(true)
    }

    fn chain(&mut self, chain: usize, depth: usize) -> Outcome {
        const STOPPED: Outcome = Outcome { stops: true, returns: false };
        let Some(rules) = self.ruleset.chains.get(chain).filter(|_| depth <= MAX_JUMP_DEPTH) else { return STOPPED };
        let mut returns = false;
        for rule in rules {
            *self.work += 1;
            let matches = self.matches(rule);
            let found = match &rule.action {
                _ if *self.work > MAX_WORK => return STOPPED,
                _ if matches == Some(false) => continue,
                Action::Verdict(verdict) => Found { member: Some(true), verdicts: std::slice::from_ref(verdict) },
                Action::Map(lookup) => self.find(lookup),
            };
            let mut continues = matches.is_none() || found.member != Some(true);
            for &verdict in found.verdicts {
                *self.work += 1;
                match verdict {
                    Verdict::Accept | Verdict::Masquerade => {}
                    Verdict::Stop | Verdict::SourceNat | Verdict::Divert => return STOPPED,
                    Verdict::Continue => continues = true,
                    Verdict::Return => returns = true,
                    Verdict::Jump(target) | Verdict::Goto(target) => match self.chain(target, depth + 1) {
                        Outcome { stops: true, .. } => return STOPPED,
                        inner if verdict == Verdict::Jump(target) => continues |= inner.returns,
                        inner => returns |= inner.returns,
                    },
                }
            }
            if !continues {
                return Outcome { stops: false, returns };
            }
        }
        Outcome { stops: false, returns: true }
    }
}
