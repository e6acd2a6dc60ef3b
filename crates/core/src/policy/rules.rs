//! Firewall rules, reduced to what we need to know of them.

use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::nftables::Ruleset;

/// Something that stops packets and that we cannot follow rule by rule, such as an IPsec policy. It concerns each
/// connection that has all of these ports and ranges at one end or the other, so by default every connection.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BlockRule {
    pub ports: Vec<u16>,
    pub ranges: Vec<IpNet>,
}

impl BlockRule {
    pub fn may_stop(&self, ends: [SocketAddr; 2]) -> bool {
        self.ports.iter().all(|&port| ends.iter().any(|end| end.port() == port))
            && self.ranges.iter().all(|range| ends.iter().any(|end| range.contains(&end.ip())))
    }
}

/// The rules of one namespace that switched traffic would pass by.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    /// There is a rule that expects to see packets.
    pub filters: bool,
    pub block_rules: Vec<BlockRule>,
    pub nftables: Option<Arc<Ruleset>>,
    /// There is a rule that sends packets elsewhere.
    pub diverts: bool,
    /// Routing depends on something that a lookup by destination does not cover, such as the user.
    pub selective_routing: bool,
}

impl Rules {
    /// More than this many barriers count as one that stops everything.
    const MAX: usize = 256;

    pub fn add_block_rule(&mut self, block_rule: BlockRule) {
        self.filters = true;
        match self.block_rules.get_mut(Self::MAX - 1) {
            Some(last) => *last = BlockRule::default(),
            None => self.block_rules.push(block_rule),
        }
    }

    /// Whether a connection may be stopped, be it new or open, and whichever end makes it. Here and below, `ends`
    /// are the container's and its peer's, and the container's port is 0 until the kernel has chosen it.
    pub fn may_stop(&self, ends: [SocketAddr; 2]) -> bool {
        let has_port = ends[0].port() != 0;
        self.may_stop_new(ends, false) || (has_port && (self.may_stop_new(ends, true) || self.may_stop_open(ends)))
    }

    /// Whether a connection may fail that the container makes or, if it is `inbound`, accepts.
    pub fn may_stop_new(&self, ends: [SocketAddr; 2], inbound: bool) -> bool {
        self.is_barred(ends) || self.nftables.as_ref().is_some_and(|rules| rules.may_stop_new(ends, inbound))
    }

    /// Whether a connection that is open may carry no more data.
    pub fn may_stop_open(&self, ends: [SocketAddr; 2]) -> bool {
        self.is_barred(ends) || self.nftables.as_ref().is_some_and(|rules| rules.may_stop_open(ends))
    }

    fn is_barred(&self, ends: [SocketAddr; 2]) -> bool {
        self.selective_routing || self.block_rules.iter().any(|block_rule| block_rule.may_stop(ends))
    }
}
