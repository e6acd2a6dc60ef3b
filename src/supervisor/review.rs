//! Ending switched connections that the container's network no longer allows, or that their pin keeps on a way which
//! the host no longer takes.

use std::io;
use std::time::{Duration, Instant};

use super::Site;
use crate::policy::Hop;
use crate::switched::{self, Connection, Guard, Held, Way};
use crate::sys::{netns, tcp};

/// Each container start changes Podman's namespace many times. One look afterwards is enough.
const SETTLE: Duration = Duration::from_millis(50);
/// Every supervisor takes that look, so it comes later by this much for each, and their work together has a bound.
const SETTLE_FOR_EACH: Duration = Duration::from_millis(5);
const LONGEST_SETTLING: Duration = Duration::from_secs(1);
/// The pause after a check has failed.
const RETRY: Duration = Duration::from_millis(250);
/// `iptables-legacy` announces nothing.
const PATROL: Duration = Duration::from_secs(1);
/// How long `podman network reload` may take to put a network back.
const RELOAD: Duration = Duration::from_secs(10);

fn settling() -> Duration {
    (SETTLE + SETTLE_FOR_EACH * super::count() as u32).min(LONGEST_SETTLING)
}

#[derive(Default)]
pub struct Review {
    /// The container may hold a switched connection.
    exposed: bool,
    due: Option<Instant>,
    /// The last check failed, and `due` is its next try.
    retrying: bool,
    patrols: u32,
    /// Networks that are down for a reload, and until when we wait for them.
    away: Vec<(String, Instant)>,
}

impl Review {
    fn schedule(&mut self, delay: Duration) {
        if self.exposed {
            self.due = self.due.into_iter().chain([Instant::now() + delay]).min();
        }
    }

    pub fn is_exposed(&self) -> bool {
        self.exposed
    }

    pub fn is_retrying(&self) -> bool {
        self.retrying
    }

    pub fn after_change(&mut self, own: bool) {
        self.schedule(if own { Duration::ZERO } else { settling() });
    }

    pub fn patrol(&mut self) {
        if self.due.is_none() {
            self.schedule(PATROL);
        }
    }

    pub fn excuse(&mut self, network: String) {
        self.away.push((network, Instant::now() + RELOAD));
    }

    pub fn welcome(&mut self, present: impl Fn(&str) -> bool) {
        self.away.retain(|(network, _)| !present(network));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.away.iter().map(|away| away.1).chain([self.due?]).max()
    }
}

impl Site {
    /// The container is about to hold a host socket. If it is the only one, no earlier change concerns it.
    pub(super) fn expose(&mut self) {
        if !std::mem::replace(&mut self.review.exposed, true) {
            self.view.settle();
            self.review.patrols = 0;
        }
    }

    /// Shows `each` every switched socket that the namespace's processes hold.
    pub(super) fn census(&self, each: impl FnMut(Held)) -> io::Result<()> {
        let is_paired = |socket: &_| netns::is_beside(socket, self.view.podman_namespace()).unwrap_or(false);
        switched::census(self.netns_inode, &self.view.labels, is_paired, each)
    }

    pub(super) fn review(&mut self) {
        self.review.due = None;
        self.review.retrying = self.check_connections().is_err() && self.review.exposed;
        if self.review.retrying {
            self.review.schedule(RETRY);
        }
    }

    /// The view stays unsettled unless every connection has been checked.
    fn check_connections(&mut self) -> io::Result<()> {
        self.view.refresh()?;
        // A patrol looks for connections ever more rarely, so that it can end once there are none.
        self.review.patrols = self.review.patrols.wrapping_add(self.view.is_vigilant().into());
        let look = self.view.is_vigilant() && self.review.patrols.is_power_of_two();
        if !self.view.unsettled && !look {
            return Ok(());
        }
        let (inode, labels) = (self.netns_inode, self.view.labels.clone());
        let podman = self.view.podman_namespace().try_clone()?;
        let is_paired = |socket: &_| netns::is_beside(socket, &podman).unwrap_or(true);
        let (new_marks, mut remaining, mut checked) = (self.view.settle(), false, Ok(()));
        let counted = switched::census(inode, &labels, is_paired, |held| match self.check(&held, new_marks) {
            Ok(needs_watching) => remaining |= needs_watching,
            Err(error) => checked = Err(error),
        });
        let done = counted.and(checked).inspect_err(|_| self.view.unsettle(new_marks));
        self.review.exposed = remaining || done.is_err();
        done
    }

    /// Resets or pins one socket as need be. Gives whether a later change can still concern it.
    fn check(&mut self, held: &Held, new_marks: bool) -> io::Result<bool> {
        let pinned = Some(tcp::interface(&held.socket)?).filter(|&interface| interface != 0);
        let mut open = held.connection(self.label_of(&held.socket));
        let mut way_out = None;
        if let Some(connection) = &open {
            let needs_pin = !held.paired && (pinned.is_some() || !self.view.is_sealed());
            way_out = if needs_pin { self.interface_for(connection, pinned, new_marks)? } else { None };
            if (needs_pin && way_out.is_none()) || self.is_forbidden(held, connection)? {
                // The program sees a reset. If that fails, the socket has closed by itself.
                drop(tcp::disconnect(&held.socket));
                open = None;
            }
        }
        // A process that escapes the filter has joined the namespace, and could be passed a sealed socket.
        if !self.view.is_sealed() {
            let interface = pinned.or(way_out.filter(|_| open.is_some()));
            interface.map_or(Guard::DEAD, |interface| Guard::pinned(interface, None)).apply(&held.socket)?;
        }
        Ok(open.is_some() || (pinned.is_none() && self.view.is_sealed()))
    }

    fn is_forbidden(&mut self, held: &Held, connection: &Connection) -> io::Result<bool> {
        // Only the label tells which container on another host is the peer, so without it any rule may apply.
        let is_unknown = !held.paired && self.view.is_multinode() && self.view.labels.read(&held.socket).is_none();
        Ok((is_unknown && self.view.has_filters())
            || self.view.is_cut_off(connection.local, connection.peer, connection.way == Way::Host)?)
    }

    /// The interface on which a pinned connection can go on as the host would route it, if there is one.
    fn interface_for(
        &mut self,
        connection: &Connection,
        pinned: Option<u32>,
        new_marks: bool,
    ) -> io::Result<Option<u32>> {
        Ok(match (self.view.host_hop(connection)?, pinned) {
            (Hop::Local, _) => pinned,
            (Hop::Out(hop), None) => (!hop.ambiguous).then_some(hop.interface),
            // No bridge leads to other hosts, so there a connection that marks may concern has no better way.
            (Hop::Out(hop), Some(_)) if new_marks && !hop.chosen && connection.way == Way::Host => None,
            (Hop::Out(hop), Some(pinned)) => (hop.interface == pinned).then_some(pinned),
            (Hop::Nowhere, _) => None,
        })
    }
}
