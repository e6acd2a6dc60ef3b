//! The daemon's side of published ports: it admits clients, rings for them, and knows them again at `accept`.

mod bell;
mod door;
mod family;
mod guest;
mod outbox;
mod ringing;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

pub use bell::Bell;
use bell::Bells;
use door::{Door, HostPort};
pub use guest::{Guest, Server};
use outbox::Outbox;
use socket2::Socket;

use crate::policy::{Mode, Reason, Verdict};
use crate::protocol::{Channel, ToHelper};
use crate::state::Outcome;
use crate::sys::sockaddr::canonical;
use crate::view::View;

/// The pause after the helper, or the descriptor table, had no room.
const RETRY: Duration = Duration::from_millis(2);

pub struct Ports {
    /// By the container's port.
    doors: BTreeMap<u16, Door>,
    /// The doors that have guests, or clients in a backlog.
    active: BTreeSet<u16>,
    /// For each host port, in the order in which they came: its door, and its place there.
    places: Vec<(u16, usize)>,
    target: Option<IpAddr>,
    /// The helper has named all its ports.
    ready: bool,
    /// We had no room for one of them.
    incomplete: bool,
    /// The highest mode of the containers whose `accept` is trapped, if there is one.
    cap: Option<Mode>,
    bells: Bells,
    /// Placeholders are put away after the answer, while the program is already at work.
    answered: Vec<(Bell, Socket)>,
    outbox: Outbox,
    paused_until: Option<Instant>,
    count: Box<dyn Fn(Outcome)>,
}

impl Ports {
    pub fn new(count: Box<dyn Fn(Outcome)>) -> Self {
        let (doors, active, places, target, ready, incomplete, cap, bells, answered, outbox, paused_until) =
            Default::default();
        Self { doors, active, places, target, ready, incomplete, cap, bells, answered, outbox, paused_until, count }
    }

    pub fn helper(&self) -> Option<&Channel> {
        self.outbox.helper.as_ref()
    }

    pub fn set_helper(&mut self, helper: Channel) {
        self.outbox.helper = Some(helper);
    }

    pub fn set_target(&mut self, target: Option<IpAddr>) {
        self.target = target;
    }

    pub fn set_cap(&mut self, cap: Option<Mode>) {
        if std::mem::replace(&mut self.cap, cap) != cap {
            self.doors.values_mut().for_each(|door| door.diverted = None);
        }
    }

    /// `watch` is to report clients with the number that it is given, to [`Self::client_waits`].
    pub fn add(&mut self, port: u16, listener: Option<OwnedFd>, watch: impl Fn(&Socket, usize) -> io::Result<()>) {
        let usable = |listener: &Socket| family::prepare(listener).and_then(|()| watch(listener, self.places.len()));
        match listener.map(Socket::from).filter(|listener| usable(listener).is_ok()) {
            Some(listener) => {
                let hosts = &mut self.doors.entry(port).or_default().hosts;
                self.places.push((port, hosts.len()));
                hosts.push(HostPort { listener, pending: false });
            }
            None => self.incomplete = true,
        }
    }

    /// Starts to accept. If we had no room for a port, the helper goes on relaying them all.
    pub fn take_over(&mut self) {
        self.ready = !self.incomplete;
        if self.ready {
            self.outbox.send(ToHelper::Taken, Vec::new());
        }
    }

    /// Lets go of the helper and its ports. `unwatch` sees each descriptor before it closes.
    pub fn close(&mut self, unwatch: impl Fn(BorrowedFd<'_>)) {
        let listeners = self.doors.values().flat_map(|door| &door.hosts).map(|host| host.listener.as_fd());
        listeners.chain(self.helper().map(AsFd::as_fd)).for_each(unwatch);
        (self.doors, self.active, self.places, self.outbox, self.ready, self.incomplete) = Default::default();
    }

    /// Until the helper has told us, any port may be published.
    pub fn may_publish(&self, port: u16) -> bool {
        !self.ready || self.doors.contains_key(&port)
    }

    pub fn client_waits(&mut self, place: usize) {
        if let Some(&(port, index)) = self.places.get(place)
            && let Some(door) = self.doors.get_mut(&port)
        {
            door.hosts[index].pending = true;
            self.active.insert(port);
        }
    }

    /// What we knew of the port's listener no longer holds.
    pub fn listener_changed(&mut self, port: u16) {
        if let Some(door) = self.doors.get_mut(&port) {
            (door.deferring, door.diverted) = (None, None);
            door.guests.iter_mut().for_each(|guest| guest.check_at = Instant::now());
        }
    }

    pub fn meet(&mut self, server: &Server, shared: bool) {
        if let Some(door) = self.doors.get_mut(&server.address.port()) {
            (door.shared, door.deferring) = (shared, Some(server.deferring));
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

    fn is_open(&self) -> bool {
        self.ready && self.paused_until.is_none() && !self.outbox.is_stalled()
    }

    /// Takes one client from the host, as a guest or for the relay. Gives whether there was one.
    pub fn admit(&mut self, port: u16, view: &mut View) -> bool {
        let open = self.is_open();
        let Some(door) = self.doors.get_mut(&port).filter(|door| open && !door.is_full()) else { return false };
        let client = match door.accept() {
            Ok(Some(client)) => client,
            Ok(None) => return false,
            Err(_) => {
                (self.count)(Outcome::Left(Reason::Limit));
                self.paused_until = Some(Instant::now() + 10 * RETRY);
                return false;
            }
        };
        let admitted = match (self.cap, door.diversion()) {
            (None, _) => Err((client.0, Reason::Unsupervised)),
            (_, Some(reason)) => Err((client.0, reason)),
            (Some(cap), None) => Guest::switched(client, port, view, cap),
        };
        match admitted {
            Ok(guest) => door.guests.push_back(guest),
            Err((client, reason)) => self.relay(port, vec![client], reason),
        }
        self.active.insert(port);
        true
    }

    fn relay(&mut self, container_port: u16, sockets: Vec<Socket>, reason: Reason) {
        (self.count)(Outcome::Relayed(reason));
        self.outbox.send(ToHelper::Relay { container_port }, sockets);
    }

    /// Has the guest relayed after all.
    pub fn turn_away(&mut self, mut guest: Guest, reason: Reason) {
        let port = guest.local.port();
        if let Some(bell) = guest.take_bell() {
            self.bells.silence(bell);
        }
        if let (Some(door), Reason::SocketOption) = (self.doors.get_mut(&port), reason) {
            door.divert(reason);
        }
        self.relay(port, vec![guest.into_socket()], reason);
    }

    fn turn_away_all(&mut self, mut objection: impl FnMut(&Guest) -> Option<Reason>) {
        for port in self.active.clone() {
            for guest in self.doors.get_mut(&port).map(|door| std::mem::take(&mut door.guests)).unwrap_or_default() {
                match objection(&guest) {
                    Some(reason) => self.turn_away(guest, reason),
                    None => self.doors.entry(port).or_default().guests.push_back(guest),
                }
            }
        }
    }

    /// Decides again on those who wait, after a change to the container's network or mode.
    pub fn reconsider(&mut self, view: &mut View) {
        let cap = self.cap.unwrap_or(Mode::Off);
        self.turn_away_all(|guest| match &guest.kind {
            guest::Kind::Switched { arrival, .. } => match arrival.verdict(view, cap) {
                Verdict::Switch(_) => None,
                Verdict::Leave(reason) => Some(reason),
            },
            guest::Kind::Returned(..) => None,
        });
    }

    /// The daemon is stopping, and those who wait would end with it.
    pub fn evacuate(&mut self) {
        if let Some(helper) = self.helper().map(Channel::socket) {
            let _ =
                helper.set_write_timeout(Some(Duration::from_millis(200))).and_then(|()| helper.set_nonblocking(false));
        }
        self.outbox.flush();
        self.turn_away_all(|_| Some(Reason::Restart));
    }

    /// A guest that can go to `server` with no look into its queue, in which `queued` connections wait.
    /// If the guest has a bell, its placeholder is still in there.
    pub fn take_at_once(&mut self, server: &Server, queued: u32) -> Option<Guest> {
        let door = self.doors.get_mut(&server.address.port())?;
        let index = door.guests.iter().position(|guest| guest.suits(server))?;
        let guest = &door.guests[index];
        // With more clients to come, one placeholder can stand for them all.
        let worthwhile = guest.bell.is_none() || !guest.is_switched() || (queued == 1 && door.has_backlog());
        worthwhile.then(|| door.guests.remove(index)).flatten()
    }

    /// Who stands behind a connection from the server's queue. Nobody does, if it is a spent placeholder.
    pub fn identify(&mut self, server: &Server, connection: Socket, peer: SocketAddr) -> Option<Guest> {
        let rang = |guest: &Guest| guest.bell.as_ref().is_some_and(|bell| bell.from == canonical(peer));
        if let Some(guests) = self.doors.get_mut(&server.address.port()).map(|door| &mut door.guests)
            && let Some(mut guest) = guests.iter().position(rang).and_then(|index| guests.remove(index))
        {
            self.answered.extend(guest.take_bell().map(|bell| (bell, connection)));
            return Some(guest);
        }
        (!bell::is_spent(&connection, peer)).then(|| Guest::returned(connection, peer, server).ok()).flatten()
    }

    /// The guest's `accept` could not be answered.
    pub fn give_back(&mut self, guest: Guest) {
        self.active.insert(guest.local.port());
        self.doors.entry(guest.local.port()).or_default().guests.push_front(guest);
    }
}
