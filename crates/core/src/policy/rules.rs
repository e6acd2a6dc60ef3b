//! One namespace's firewall and routing rules, reduced to whether they see packets and which connections they stop.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::nftables::Ruleset;

/// One namespace's rules, which switched traffic would skip. In each method, `ends` are the container's end and its
/// peer's. The container's port is 0 until the kernel has chosen it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    /// There is a rule that expects to see packets.
    pub filters: bool,
    /// There is a filter that we cannot evaluate, such as an IPsec policy, so any connection may be stopped.
    pub opaque: bool,
    pub nftables: Option<Arc<Ruleset>>,
    /// There is a rule that sends packets to another address.
    pub diverts: bool,
    /// Routing depends on something that a lookup by destination does not cover, such as the user.
    pub selective_routing: bool,
}

impl Rules {
    pub fn add_opaque_filter(&mut self) {
        (self.filters, self.opaque) = (true, true);
    }

    /// Whether a connection may be stopped, be it new or open, and whichever end makes it.
    pub fn may_stop(&self, ends: [SocketAddr; 2]) -> bool {
        let has_port = ends[0].port() != 0;
        self.may_stop_new(ends, false) || (has_port && (self.may_stop_new(ends, true) || self.may_stop_open(ends)))
    }

    /// Whether a connection may fail that the container makes or, if it is `inbound`, accepts.
    pub fn may_stop_new(&self, ends: [SocketAddr; 2], inbound: bool) -> bool {
        self.may_stop_any() || self.nftables.as_ref().is_some_and(|rules| rules.may_stop_new(ends, inbound))
    }

    /// Whether an open connection may be unable to carry more data.
    pub fn may_stop_open(&self, ends: [SocketAddr; 2]) -> bool {
        self.may_stop_any() || self.nftables.as_ref().is_some_and(|rules| rules.may_stop_open(ends))
    }

    fn may_stop_any(&self) -> bool {
        self.opaque || self.selective_routing
    }
}
