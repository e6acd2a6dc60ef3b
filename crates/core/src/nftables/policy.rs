//! The two tables that hold a network to its policy, in Podman's namespace, where no container has a say.
//!
//! They know nothing of the policy's rules. They send the first packet of each flow to a queue, where the daemon
//! decides, and the kernel drops what nobody reads there. A flow that was allowed carries the tables' generation as
//! its conntrack mark, so a new generation has every flow judged again. Frames between neighbours are not tracked: of
//! those, each is queued but for TCP segments that cannot start a connection.

use std::net::IpAddr;

use ipnet::IpNet;
use libc::{ETH_P_ARP, ETH_P_IP, ETH_P_IPV6, IPPROTO_TCP, IPPROTO_UDP, NF_BR_FORWARD, NF_BR_PRE_ROUTING};
use libc::{NF_BR_PRI_FILTER_BRIDGED, NF_INET_FORWARD, NF_INET_PRE_ROUTING, NF_IP_PRI_MANGLE, NF_IP_PRI_NAT_DST};
use libc::{NF_BR_PRI_FILTER_OTHER, RTN_BROADCAST, RTN_LOCAL, RTN_MULTICAST};

use super::new_rule::NewRule;
use super::own::TRANSPARENT_MARK;
use super::writer::{Message, NewTable};

pub const QUEUE: u16 = 25209;
/// With this mark on it, the daemon gives back a routed packet that is to be rejected.
pub const REFUSED_MARK: u32 = 0x0c00_0000;
/// With this one, a packet whose connection is to end at the filter's listener.
pub const DIVERTED_MARK: u32 = 0x0e00_0000;
/// A frame between neighbours has this mark on its way to the queue, where that leads through `br_netfilter`.
const UNJUDGED_MARK: u32 = 0x0d00_0000;
pub const DNS_PORT: u16 = 53;

const INVALID: u32 = 1;
const ESTABLISHED: u32 = 2;
const NEW: u32 = 8;
const UNTRACKED: u32 = 64;

type Hook = (&'static str, i32, i32);
const OUT: Hook = ("filter", NF_INET_PRE_ROUTING, NF_IP_PRI_MANGLE);
const IN: Hook = ("filter", NF_INET_FORWARD, NF_IP_PRI_MANGLE);
const PORTS: Hook = ("filter", NF_BR_PRE_ROUTING, NF_BR_PRI_FILTER_BRIDGED);
const NEIGHBOURS: Hook = ("filter", NF_BR_FORWARD, NF_BR_PRI_FILTER_BRIDGED);

fn rule() -> NewRule {
    NewRule::default()
}

fn tables(bridge: &str) -> [NewTable; 2] {
    [NewTable::named, NewTable::for_bridges].map(|make| make(&format!("policy_{bridge}")))
}

/// The request that asks whether the bridge has its tables.
pub fn query(bridge: &str) -> Message {
    tables(bridge)[0].query()
}

pub fn removal(bridge: &str) -> Vec<Message> {
    tables(bridge).iter().flat_map(NewTable::removal).collect()
}

/// Lets nothing be routed from or to the bridge, until the daemon writes its tables.
pub fn closed(bridge: &str) -> Vec<Message> {
    let ([routed, _], discard) = (tables(bridge), |inward| vec![rule().interface(inward, bridge).discard()]);
    routed.chain("out", OUT, discard(true)).chain("in", IN, discard(false)).addition()
}

/// Cuts off a container that the daemon does not know of, from its neighbours too.
pub fn closed_port(bridge: &str, port: u32) -> Vec<Message> {
    let [_, bridged] = tables(bridge);
    bridged.chain("ports", PORTS, vec![rule().enters_at(true, port).discard()]).addition()
}

/// What a network's tables depend on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tables {
    pub bridge: String,
    /// Each with its gateway.
    pub subnets: Vec<(IpNet, Option<IpAddr>)>,
    /// That of `host.containers.internal`.
    pub host_alias: Option<IpAddr>,
    /// Each container's port on the bridge, and its addresses.
    pub ports: Vec<(u32, Vec<IpAddr>)>,
    /// If there are rules for outbound connections: the addresses of the containers that have none.
    pub outbound: Option<Vec<IpAddr>>,
    pub inbound: bool,
    /// A rule may refuse some connection between two of the containers.
    pub neighbours: bool,
    pub audit: bool,
    /// Where the policy's resolver listens.
    pub resolver_port: u16,
    /// Where diverted connections end.
    pub diversion_port: u16,
}

impl Tables {
    /// `xtables` is for a kernel that lacks the `queue` expression.
    pub fn update(&self, generation: u16, xtables: bool) -> Vec<Message> {
        let ([mut routed, bridged], queue) =
            (tables(&self.bridge), |rule: NewRule| rule.queue(QUEUE, self.audit, xtables));
        // A flow between two networks is judged by each, so the two directions share the mark.
        let [outward, inward] = [0, 16].map(|shift| (0xffff << shift, u32::from(generation) << shift));
        if let Some(exempt) = &self.outbound {
            let nat = ("nat", NF_INET_PRE_ROUTING, NF_IP_PRI_NAT_DST - 1);
            routed = routed.chain("out", OUT, self.outward(exempt, outward, queue));
            routed = routed.chain("out_verdict", (OUT.0, OUT.1, OUT.2 + 1), self.verdicts(true, outward));
            routed = routed.chain("redirect", nat, self.redirection(exempt));
            routed = routed.chain("missed", (OUT.0, OUT.1, NF_IP_PRI_NAT_DST + 1), self.missed(exempt));
        }
        if self.inbound {
            let onto = || rule().interface(false, &self.bridge);
            let mut rules = vec![onto().interface(true, &self.bridge).accept()];
            rules.extend(Self::known_flows(onto, inward).into_iter().chain([queue(onto())]));
            routed =
                routed.chain("in", IN, rules).chain("in_verdict", (IN.0, IN.1, IN.2 + 1), self.verdicts(false, inward));
        }
        let mut bridged = bridged.chain("ports", PORTS, self.sources());
        if xtables && self.neighbours {
            // Its target does not work on a bridge. What `br_netfilter` has not taken to these chains is dropped.
            let marked = || self.sent().mark(UNJUDGED_MARK);
            routed = routed.chain("neighbours", (IN.0, IN.1, IN.2 - 2), vec![queue(marked())]);
            routed = routed.chain("neighbours_verdict", (IN.0, IN.1, IN.2 - 1), vec![marked().set_mark(0)]);
            let left = self.at_ports().map(|rule| rule.mark(UNJUDGED_MARK).discard()).filter(|_| !self.audit);
            bridged = bridged.chain("unjudged", (NEIGHBOURS.0, NEIGHBOURS.1, NF_BR_PRI_FILTER_OTHER), left.collect());
            bridged = bridged.chain("neighbours", NEIGHBOURS, self.between(|rule| rule.set_mark(UNJUDGED_MARK)));
        } else {
            bridged = bridged.chain("neighbours", NEIGHBOURS, self.between(queue));
        }
        [routed.update(), bridged.update()].concat()
    }

    fn sent(&self) -> NewRule {
        rule().interface(true, &self.bridge)
    }

    fn known_flows(start: impl Fn() -> NewRule, (mask, generation): (u32, u32)) -> [NewRule; 2] {
        let allowed = start().state(NEW | ESTABLISHED).connection_mark(mask, generation);
        [start().state(ESTABLISHED).reply(true).accept(), allowed.accept()]
    }

    /// Accepts what is none of these chains' business. With `br_netfilter`, they also see frames between neighbours.
    fn unjudged(&self, exempt: &[IpAddr]) -> Vec<NewRule> {
        let link_local = IpNet::new_assert([0xfe80, 0, 0, 0, 0, 0, 0, 0].into(), 10);
        let on_link = self.subnets.iter().map(|(subnet, _)| *subnet).chain([link_local]);
        let on_link = on_link.map(|range| self.sent().destination(range).address_type(false, RTN_LOCAL));
        let groups = [RTN_BROADCAST, RTN_MULTICAST].map(|kind| self.sent().address_type(true, kind));
        let exempt = exempt.iter().map(|&address| self.sent().source(address));
        exempt.chain(on_link).chain(groups).map(NewRule::accept).collect()
    }

    fn dns(start: NewRule) -> [NewRule; 2] {
        [IPPROTO_UDP, IPPROTO_TCP].map(|protocol| start.clone().protocol(protocol).port(DNS_PORT))
    }

    fn outward(&self, exempt: &[IpAddr], mark: (u32, u32), queue: impl Fn(NewRule) -> NewRule) -> Vec<NewRule> {
        let mut rules = [Self::known_flows(|| self.sent(), mark).into(), self.unjudged(exempt)].concat();
        // Packets for the relays' sockets are not tracked. They are replies to clients, unless they are for the host.
        let relayed = || self.sent().mark(TRANSPARENT_MARK);
        rules.extend(self.host_alias.map(|alias| queue(relayed().destination(alias))));
        rules.extend([queue(relayed().address_type(true, RTN_LOCAL)), relayed().accept()]);
        rules.push(self.sent().neighbour_discovery().address_type(true, RTN_LOCAL).accept());
        rules.extend(Self::dns(self.sent()).map(NewRule::accept));
        rules.extend((!self.audit).then(|| self.sent().state(INVALID).discard()));
        rules.push(queue(self.sent()));
        rules
    }

    fn verdicts(&self, from_bridge: bool, (mask, generation): (u32, u32)) -> Vec<NewRule> {
        let ours = || rule().interface(from_bridge, &self.bridge);
        let refusals = [NewRule::reset, NewRule::prohibit].map(|reject| reject(ours().mark(REFUSED_MARK)));
        let allowed = ours().state(NEW | ESTABLISHED).reply(false).set_connection_mark(mask, generation);
        refusals.into_iter().filter(|_| !self.audit).chain([allowed]).collect()
    }

    /// Sends every query to the policy's resolver, whichever server it is for, and diverts the marked connections.
    fn redirection(&self, exempt: &[IpAddr]) -> Vec<NewRule> {
        let gateways = self.subnets.iter().filter_map(|&(subnet, gateway)| Some((subnet, gateway?)));
        let redirected = gateways.flat_map(|(subnet, gateway)| {
            let queries = Self::dns(self.sent().source(subnet)).map(|query| (query, self.resolver_port));
            let diverted = (self.sent().source(subnet).mark(DIVERTED_MARK), self.diversion_port);
            queries.into_iter().chain([diverted]).map(move |(rule, port)| rule.translate_to(gateway, Some(port)))
        });
        self.unjudged(exempt).into_iter().chain(redirected).collect()
    }

    /// Stops what was not redirected: queries from a foreign address or of a flow older than the policy, and connections
    /// for a relay's socket.
    fn missed(&self, exempt: &[IpAddr]) -> Vec<NewRule> {
        let marked = || self.sent().mark(DIVERTED_MARK);
        let diverted =
            [marked().state(UNTRACKED).reset(), marked().state(NEW).address_type(false, RTN_LOCAL).discard()];
        let replies = [self.sent().mark(TRANSPARENT_MARK).accept(), self.sent().reply(true).accept()];
        let stopped = Self::dns(self.sent()).map(NewRule::discard).into_iter().filter(|_| !self.audit);
        diverted.into_iter().chain(self.unjudged(exempt)).chain(replies).chain(stopped).collect()
    }

    /// Keeps each address to its container, so that an address tells who has sent a packet. A VLAN tag would hide it.
    fn sources(&self) -> Vec<NewRule> {
        let of_port = |(port, addresses): &(u32, Vec<IpAddr>)| {
            let other = [ETH_P_IP, ETH_P_IPV6, ETH_P_ARP]
                .into_iter()
                .fold(rule().enters_at(true, *port), |rule, kind| rule.ether_type(false, kind));
            let forged = addresses.iter().map(|&address| rule().source(address).enters_at(false, *port));
            forged.chain([other]).map(NewRule::discard).collect::<Vec<_>>()
        };
        self.ports.iter().filter(|_| !self.audit).flat_map(of_port).collect()
    }

    fn at_ports(&self) -> impl Iterator<Item = NewRule> {
        self.ports.iter().flat_map(|&(port, _)| [rule().enters_at(true, port), rule().leaves_at(port)])
    }

    fn between(&self, queue: impl Fn(NewRule) -> NewRule) -> Vec<NewRule> {
        let harmless = [rule().tcp_ack(), rule().ether_type(true, ETH_P_ARP), rule().neighbour_discovery()];
        harmless
            .into_iter()
            .map(NewRule::accept)
            .chain(self.at_ports().map(queue))
            .filter(|_| self.neighbours)
            .collect()
    }
}
