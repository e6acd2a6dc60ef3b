//! What a supervisor keeps for the connections that its container makes.

use std::cell::Cell;

use socket2::Socket;

use super::Site;
use super::bound::Bound;
use super::pair::Pairs;
use super::remote::Probes;
use super::started::Started;
use super::timed::Limits;
use crate::sys::netns;

#[derive(Default)]
pub struct Outbound {
    /// This is a deputy's site, which can neither park a call nor keep a bound port.
    pub deputy: bool,
    pub bound: Bound,
    pub started: Started,
    pub probes: Probes,
    pub limits: Limits,
    pub pairs: Pairs,
    /// The cookie of the last namespace that turned out to be a pair's.
    private: Cell<u64>,
}

impl Site {
    /// Whether a socket of a third namespace is one end of a pair. A guard alone could be a nested sandbox's forgery.
    pub(super) fn is_paired(&self, socket: &Socket, namespace: u64) -> bool {
        let known = self.outbound.private.get() == namespace;
        let paired = known
            || (self.view.labels.is_ours(socket)
                && netns::is_beside(socket, self.view.podman_namespace()).unwrap_or(false));
        if paired {
            self.outbound.private.set(namespace);
        }
        paired
    }
}
