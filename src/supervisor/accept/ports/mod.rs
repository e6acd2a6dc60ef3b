//! The server's side of a connection: it admits clients, rings for them, and knows them again at `accept`.

mod arrivals;
mod bell;
mod door;
mod family;
mod guest;
mod hosts;
mod keeping;
mod outbox;
mod relaying;
mod ringing;
mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_core::policy::{Mode, Reason};
use bypassd_sys::sockaddr::canonical;
use socket2::Socket;

use crate::net::view::View;
use crate::shared::inbox::{CrashStore, InboxHandle, Listener, Queue};
use crate::shared::journal::Outcome;
use bell::Wakeups;
use door::PortQueue;
use outbox::Outbox;
use source::Objection;

pub use bell::Wakeup;
pub use guest::{PendingClient, Server};

/// The pause after the relay, or the descriptor table, had no room.
const RETRY: Duration = Duration::from_millis(2);
/// With more doors than this beyond the published ones, those at which nobody waits are forgotten.
const MAX_DOORS: usize = 1024;

pub struct Ports {
    /// By the container's port.
    doors: BTreeMap<u16, PortQueue>,
    /// The doors that have guests, or clients in a backlog.
    active: BTreeSet<u16>,
    hosts: hosts::Hosts,
    /// The highest mode of the containers whose `accept` is trapped, if there is one.
    max_mode: Option<Mode>,
    networks: arrivals::Networks,
    /// The smallest `mtu` option of the container's networks.
    mtu: Option<u16>,
    bells: Wakeups,
    /// Placeholders are put away after the answer, while the program is already at work.
    answered: Vec<(Wakeup, Socket)>,
    /// Clients to be relayed, each with the address that we are to dial for it.
    undialled: Vec<(Socket, SocketAddr, Reason)>,
    outbox: Outbox,
    inbox_handle: Arc<InboxHandle>,
    inbox: Queue,
    crash_store: Rc<CrashStore>,
    /// When the next guest is due for the vault.
    keep_at: Option<Instant>,
    count: Box<dyn Fn(Outcome, u64)>,
}

impl Ports {
    pub fn new(inbox_handle: Arc<InboxHandle>, count: Box<dyn Fn(Outcome, u64)>) -> io::Result<Self> {
        let (inbox, crash_store) = inbox_handle.open()?;
        let (doors, active, hosts, max_mode, networks, bells, answered, undialled, outbox, keep_at) =
            Default::default();
        Ok(Self {
            doors,
            active,
            hosts,
            max_mode,
            networks,
            mtu: None,
            bells,
            answered,
            undialled,
            outbox,
            inbox_handle,
            inbox,
            crash_store,
            keep_at,
            count,
        })
    }

    fn count(&self, outcome: Outcome) {
        (self.count)(outcome, 1);
    }

    pub fn set_max_mode(&mut self, max_mode: Option<Mode>) {
        if std::mem::replace(&mut self.max_mode, max_mode) != max_mode {
            self.doors.values_mut().for_each(|door| door.diverted = None);
        }
    }

    /// Whether a guest can ever come for a listener with this address.
    pub fn may_serve(&self, address: SocketAddr) -> bool {
        let port = address.port();
        !address.ip().to_canonical().is_loopback()
            && (self.networks.bring_guests() || self.may_publish(port) || self.has_guests(port))
    }

    fn door(&mut self, port: u16) -> &mut PortQueue {
        if self.doors.len() > MAX_DOORS + self.hosts.count() + self.active.len() {
            self.doors.retain(|_, door| door.is_needed());
        }
        self.doors.entry(port).or_default()
    }

    /// What we knew of the port's listener no longer holds.
    pub fn listener_changed(&mut self, port: u16) {
        if let Some(door) = self.doors.get_mut(&port) {
            (door.deferring, door.diverted) = (None, None);
            door.guests.iter_mut().for_each(|guest| guest.check_at = Instant::now());
        }
    }

    /// Notes a listener at its `accept`, or at its `listen` if it is `fresh`.
    pub fn meet(&mut self, server: &Server, fresh: bool) {
        let Server { address, only_v6, deferring, .. } = *server;
        let door = self.door(address.port());
        // nginx, for one, asks for deferral only after `listen`.
        (door.shared, door.deferring) = (server.shared, Some(deferring).filter(|_| !fresh));
        let takes_pairs = !server.barred && door.diversion().is_none();
        if self.makes_pairs() {
            self.inbox_handle.note(Listener { address, only_v6, deferring: deferring || fresh, takes_pairs }, fresh);
        }
    }

    pub fn has_guests(&self, port: u16) -> bool {
        self.doors.get(&port).is_some_and(|door| !door.guests.is_empty())
    }

    /// Whether a guest for which no bell has rung would go to a listener with this address.
    pub fn has_guest_for(&self, address: SocketAddr) -> bool {
        let guests = self.doors.get(&address.port()).into_iter().flat_map(|door| &door.guests);
        guests.filter(|guest| guest.bell.is_none()).any(|guest| guest.is_for(address))
    }

    fn seat(&mut self, guest: PendingClient) {
        self.expect(&guest);
        self.door(guest.local.port()).guests.push_back(guest);
    }

    /// The guest's `accept` could not be answered.
    pub fn give_back(&mut self, guest: PendingClient) {
        self.expect(&guest);
        self.door(guest.local.port()).guests.push_front(guest);
    }

    fn expect(&mut self, guest: &PendingClient) {
        self.active.insert(guest.local.port());
        self.keep_at = self.keep_at.or(Some(guest.since + keeping::KEEP_AFTER));
    }

    /// Takes out the guests for whom `verdict` has something to say.
    fn sift<T>(&mut self, mut verdict: impl FnMut(&mut PendingClient) -> Option<T>) -> Vec<(PendingClient, T)> {
        let mut sifted = Vec::new();
        for port in &self.active {
            let Some(door) = self.doors.get_mut(port) else { continue };
            for mut guest in std::mem::take(&mut door.guests) {
                match verdict(&mut guest) {
                    Some(said) => sifted.push((guest, said)),
                    None => door.guests.push_back(guest),
                }
            }
        }
        sifted
    }

    /// Decides again on those who wait, after a change to the container's network or mode.
    pub fn reconsider(&mut self, view: &mut View) {
        let max_mode = self.max_mode.unwrap_or(Mode::Off);
        for (guest, objection) in self.sift(|guest| guest.objection(view, max_mode)) {
            match objection {
                Objection::Relay(reason) => self.relay(guest, reason),
                Objection::Reset(reason) => self.refuse(guest, reason),
            }
        }
    }

    /// A guest that can go to `server` with no look into its queue, in which `queued` connections wait.
    /// If the guest has a bell, its placeholder is still in there.
    pub fn take_at_once(&mut self, server: &Server, queued: u32) -> Option<PendingClient> {
        let door = self.doors.get_mut(&server.address.port())?;
        let index = door.guests.iter().position(|guest| guest.suits(server))?;
        let guest = &door.guests[index];
        let follows = |next: &PendingClient| next.bell.is_none() && next.local == guest.local;
        // With more clients to come, one placeholder can stand for them all.
        let worthwhile = guest.bell.is_none()
            || !guest.is_switched()
            || (queued == 1 && (door.guests.iter().any(follows) || door.has_backlog()));
        worthwhile.then(|| door.guests.remove(index)).flatten()
    }

    /// Who stands behind a connection from the server's queue. Nobody does, if it is a spent placeholder.
    pub fn identify(
        &mut self,
        server: &Server,
        connection: Socket,
        peer: SocketAddr,
        view: &mut View,
    ) -> Option<PendingClient> {
        let port = server.address.port();
        let mut found = self.take_behind(port, canonical(peer));
        // An offer is sent before its proof connects, so by now it is in the inbox at the latest.
        if found.is_none() && self.makes_pairs() && self.collect(view) {
            found = self.take_behind(port, canonical(peer));
        }
        match found {
            Some(mut guest) => {
                self.answered.extend(guest.take_bell().map(|bell| (bell, connection)));
                Some(guest)
            }
            None if bell::is_spent(&connection, peer) => None,
            None => PendingClient::returned(connection, peer, server.cookie).ok(),
        }
    }

    /// The guest whose placeholder comes from this address. An offer is claimed, unless it has been withdrawn.
    fn take_behind(&mut self, port: u16, from: SocketAddr) -> Option<PendingClient> {
        let guests = &mut self.doors.get_mut(&port)?.guests;
        loop {
            let index = guests.iter().position(|guest| guest.bell.as_ref().is_some_and(|bell| bell.from == from))?;
            let mut guest = guests.remove(index)?;
            if guest.offer.take().is_none_or(|offer| self.inbox_handle.settle(offer)) {
                return Some(guest);
            }
        }
    }
}

impl Drop for Ports {
    fn drop(&mut self) {
        self.inbox_handle.advertise(0, &[]);
    }
}
