//! Firewall rules, reduced to what we need to know of them.

use std::net::SocketAddr;

use ipnet::IpNet;

/// A rule that stops packets, with those of its conditions that we understand. Leaving the others out, and
/// ignoring direction, can only make it match more connections than the real rule does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Barrier {
    pub ports: Vec<u16>,
    pub ranges: Vec<IpNet>,
}

impl Barrier {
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
    pub barriers: Vec<Barrier>,
    /// There is a rule that sends packets elsewhere.
    pub diverts: bool,
    /// Routing depends on something that a lookup by destination does not cover, such as the user.
    pub selective_routing: bool,
}

impl Rules {
    /// More than this many barriers count as one that stops everything.
    const MOST: usize = 256;

    pub fn add_barrier(&mut self, barrier: Barrier) {
        self.filters = true;
        match self.barriers.get_mut(Self::MOST - 1) {
            Some(last) => *last = Barrier::default(),
            None => self.barriers.push(barrier),
        }
    }

    pub fn may_stop(&self, ends: [SocketAddr; 2]) -> bool {
        self.selective_routing || self.barriers.iter().any(|barrier| barrier.may_stop(ends))
    }
}
