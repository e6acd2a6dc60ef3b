//! Which inbound clients wait for `accept` at each of the container's ports, and which of them is next.
//!
//! Nothing here does I/O or reads a clock. The caller passes the time, answers questions about sockets through
//! closures, and carries out the actions that it is given. `S` is the type of a socket.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bypassd_core::policy::Reason;
use bypassd_sys::process::Tid;

use super::client::PendingClient;
use super::listener::Listener;
use super::wakeup::{Wakeup, WakeupState};
use crate::shared::inbox::OfferState;

/// With more queues than this beyond the published and the active ones, the empty ones are forgotten.
const MAX_QUEUES: usize = 1024;
/// Clients from other hosts are refused once this many wait at their port, or twice as many at all ports.
const MAX_WAITING: usize = 4096;
/// Listeners that share a port may each be slow, so this many clients get a wake-up connection at once. Otherwise one
/// does, and a published port's other clients stay in the host's backlog, where they cost nothing.
const MAX_SHARED: usize = 32;
/// When a shared port has all its wake-up connections, a client that has waited this long is relayed, to make room
/// for the clients of its other listeners.
const SHARED_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a port's clients go to the relay after its server turned out not to take a hand-over.
const DIVERT_FOR: Duration = Duration::from_secs(10);
/// A client is copied to the crash store after this long. A server that keeps up has accepted it by then, and so
/// pays nothing for the copy.
const STORE_AFTER: Duration = Duration::from_millis(3);
/// The pause after the crash store had no room.
const STORE_RETRY: Duration = Duration::from_millis(100);

/// What has been seen of a port's server. If something accepts without a trap, it gets the wake-up connection in place
/// of the client. So where that can happen, clients are relayed until the server has shown that it is supervised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Seen {
    #[default]
    Nothing,
    Listen,
    Accept,
}

/// The client whose turn it is to get a wake-up connection. It holds until the port's queue next changes.
pub(crate) struct Turn {
    pub(crate) to: SocketAddr,
    /// The wake-up connection must not reuse a source port.
    pub(crate) new_port: bool,
    pub(crate) is_switched: bool,
    index: usize,
}

/// What to do about a wake-up connection that has been checked.
pub(crate) enum Action<'a, S> {
    Nothing,
    SendUrgent(&'a mut Wakeup<S>),
    /// Reset it. Its client stays queued, and gets a new one.
    Reset(Wakeup<S>),
    /// Nothing listens for this client.
    Dismiss(PendingClient<S>, Wakeup<S>),
    /// The client cannot be handed over.
    Relay(PendingClient<S>, Wakeup<S>, Reason),
}

struct PortQueue<S> {
    clients: VecDeque<PendingClient<S>>,
    /// A host port leads here, so the queue is kept while it is empty.
    published: bool,
    /// Whether the listener has `SO_REUSEPORT`.
    reuse_port: bool,
    /// Whether the listener has `TCP_DEFER_ACCEPT`, if that is known.
    defer_accept: Option<bool>,
    /// Until when clients go straight to the relay, and why.
    diverted: Option<(Instant, Reason)>,
    seen: Seen,
    /// The threads whose blocking `accept` has been left to the kernel.
    in_kernel: Vec<Tid>,
}

impl<S> PortQueue<S> {
    fn new() -> Self {
        let (clients, published, reuse_port, defer_accept, diverted, seen, in_kernel) = Default::default();
        Self { clients, published, reuse_port, defer_accept, diverted, seen, in_kernel }
    }

    fn is_needed(&self) -> bool {
        self.published || !self.clients.is_empty()
    }

    /// Whether these are as many clients, or wake-up connections, as the port may have at once.
    fn is_filled_by(&self, mut items: impl Iterator) -> bool {
        items.nth(if self.reuse_port { MAX_SHARED - 1 } else { 0 }).is_some()
    }

    /// The wake-up connections that the supervisor has opened itself.
    fn wakeups(&self) -> impl Iterator<Item = &Wakeup<S>> {
        self.clients.iter().filter_map(PendingClient::wakeup).filter(|wakeup| !wakeup.is_bridge_check())
    }
}

pub(crate) struct AcceptQueues<S> {
    /// By the container's port.
    queues: BTreeMap<u16, PortQueue<S>>,
    /// The ports that have clients, here or in the host's backlog.
    active: BTreeSet<u16>,
    host_ports: usize,
    /// What a server must have shown before it is woken.
    required: Seen,
    /// When the next client is due for the crash store.
    store_at: Option<Instant>,
}

impl<S> AcceptQueues<S> {
    pub(crate) fn new() -> Self {
        Self {
            queues: BTreeMap::new(),
            active: BTreeSet::new(),
            host_ports: 0,
            required: Seen::Nothing,
            store_at: None,
        }
    }

    fn queue(&mut self, port: u16) -> &mut PortQueue<S> {
        if self.queues.len() > MAX_QUEUES + self.host_ports + self.active.len() {
            self.queues.retain(|_, queue| queue.is_needed());
        }
        self.queues.entry(port).or_insert_with(PortQueue::new)
    }

    fn clients(&self, port: u16) -> impl Iterator<Item = &PendingClient<S>> {
        self.queues.get(&port).into_iter().flat_map(|queue| &queue.clients)
    }

    /// A host port leads to this port of the container.
    pub(crate) fn publish(&mut self, port: u16) {
        let queue = self.queues.entry(port).or_insert_with(PortQueue::new);
        self.host_ports += usize::from(!std::mem::replace(&mut queue.published, true));
    }

    pub(crate) fn unpublish(&mut self, port: u16) {
        let was_published = self.queues.get_mut(&port).is_some_and(|queue| std::mem::take(&mut queue.published));
        self.host_ports -= usize::from(was_published);
    }

    pub(crate) fn require(&mut self, required: Seen) {
        self.required = required;
    }

    /// Notes whether a thread now waits in the kernel's `accept`, where it would get a wake-up connection.
    pub(crate) fn set_in_kernel(&mut self, port: u16, tid: Tid, waits: bool) {
        let threads = &mut self.queue(port).in_kernel;
        threads.retain(|&other| other != tid);
        threads.extend((waits && threads.len() < MAX_WAITING).then_some(tid));
    }

    /// Whether there is such a thread. If so, the caller has to relay one client to it.
    pub(crate) fn take_from_kernel(&mut self, port: u16) -> bool {
        let threads = self.queues.get_mut(&port).map(|queue| &mut queue.in_kernel);
        threads.filter(|threads| !threads.is_empty()).map(|threads| threads.remove(0)).is_some()
    }

    pub(crate) fn unpublish_all(&mut self) {
        self.host_ports = 0;
        self.queues.values_mut().for_each(|queue| queue.published = false);
    }

    /// Notes a listener's options, as read at its `accept` or else `at_listen`.
    pub(crate) fn set_listener(&mut self, listener: &Listener, at_listen: bool) {
        let queue = self.queue(listener.address.port());
        // nginx, for one, sets `TCP_DEFER_ACCEPT` only after `listen`.
        (queue.reuse_port, queue.defer_accept) = (listener.reuse_port, (!at_listen).then_some(listener.defer_accept));
        queue.seen = if at_listen { Seen::Listen } else { Seen::Accept };
    }

    /// A new socket is about to listen on the port, so what was known of the old one no longer holds.
    pub(crate) fn forget_listener(&mut self, port: u16, now: Instant) {
        let queue = self.queue(port);
        (queue.defer_accept, queue.diverted, queue.seen, queue.in_kernel) = (None, None, Seen::Listen, Vec::new());
        queue.clients.iter_mut().for_each(|client| client.check_at(now));
    }

    /// Has the port's next clients relayed without a wake-up connection, for a while.
    pub(crate) fn divert(&mut self, port: u16, reason: Reason, now: Instant) {
        self.queue(port).diverted = Some((now + DIVERT_FOR, reason));
    }

    /// Why the port's clients are to be relayed, if they are. Few ports are diverted, and only those call `now`.
    pub(crate) fn diversion(&self, port: u16, now: impl FnOnce() -> Instant) -> Option<Reason> {
        let queue = self.queues.get(&port);
        if queue.map_or(Seen::Nothing, |queue| queue.seen) < self.required {
            return Some(Reason::Unsupervised);
        }
        queue?.diverted.filter(|&(until, _)| now() < until).map(|(_, reason)| reason)
    }

    pub(crate) fn end_diversions(&mut self) {
        self.queues.values_mut().for_each(|queue| queue.diverted = None);
    }

    pub(crate) fn active_ports(&self) -> impl Iterator<Item = u16> {
        self.active.iter().copied()
    }

    pub(crate) fn activate(&mut self, port: u16) {
        self.active.insert(port);
    }

    /// Deactivates the ports that have no client, here or in the host's backlog.
    pub(crate) fn deactivate_idle(&mut self, has_backlog: impl Fn(u16) -> bool) {
        let has_clients = |port| self.queues.get(&port).is_some_and(|queue| !queue.clients.is_empty());
        self.active.retain(|&port| has_clients(port) || has_backlog(port));
        if self.active.is_empty() {
            self.store_at = None;
        }
    }

    pub(crate) fn has_clients(&self, port: u16) -> bool {
        self.clients(port).next().is_some()
    }

    /// Whether a client that has no wake-up connection would go to a listener with this address.
    pub(crate) fn has_client_for(&self, address: SocketAddr) -> bool {
        self.clients(address.port()).any(|client| client.wakeup().is_none() && client.is_for(address))
    }

    pub(crate) fn has_room_for_published(&self, port: u16) -> bool {
        let is_full = |queue: &PortQueue<S>| queue.is_filled_by(queue.clients.iter().filter(|c| c.is_published()));
        !self.queues.get(&port).is_some_and(is_full)
    }

    pub(crate) fn has_room_for_remote(&self, port: u16) -> bool {
        let waiting = |port| self.queues.get(&port).map_or(0, |queue| queue.clients.len());
        waiting(port) < MAX_WAITING && self.active_ports().map(waiting).sum::<usize>() < 2 * MAX_WAITING
    }

    pub(crate) fn enqueue(&mut self, client: PendingClient<S>) {
        self.queue_for(&client).push_back(client);
    }

    /// Puts back a client whose `accept` could not be answered, ahead of the others.
    pub(crate) fn requeue(&mut self, client: PendingClient<S>) {
        self.queue_for(&client).push_front(client);
    }

    fn queue_for(&mut self, client: &PendingClient<S>) -> &mut VecDeque<PendingClient<S>> {
        self.activate(client.local().port());
        self.store_at = self.store_at.or(Some(client.since() + STORE_AFTER));
        &mut self.queue(client.local().port()).clients
    }

    /// Takes out every client for which `test` fails, with the error.
    pub(crate) fn extract<E>(
        &mut self,
        mut test: impl FnMut(&mut PendingClient<S>) -> Result<(), E>,
    ) -> Vec<(PendingClient<S>, E)> {
        let mut failed = Vec::new();
        for port in &self.active {
            let Some(queue) = self.queues.get_mut(port) else { continue };
            for mut client in std::mem::take(&mut queue.clients) {
                match test(&mut client) {
                    Ok(()) => queue.clients.push_back(client),
                    Err(error) => failed.push((client, error)),
                }
            }
        }
        failed
    }

    /// A client that can be given to `listener` without accepting any of the `queued` connections in its backlog. If
    /// the client has a wake-up connection, that stays in there. `host_has_more` asks the host's backlog.
    pub(crate) fn take_direct(
        &mut self,
        listener: &Listener,
        queued: u32,
        host_has_more: impl FnOnce() -> bool,
    ) -> Option<PendingClient<S>> {
        let clients = &mut self.queues.get_mut(&listener.address.port())?.clients;
        let index = clients.iter().position(|client| client.belongs_to(listener))?;
        let client = &clients[index];
        let follows = |next: &PendingClient<S>| next.wakeup().is_none() && next.local() == client.local();
        // While more clients are to come, one wake-up connection can keep the listener readable for them all.
        let worthwhile = client.wakeup().is_none()
            || !client.is_switched()
            || (queued == 1 && (clients.iter().any(follows) || host_has_more()));
        worthwhile.then(|| clients.remove(index)).flatten()
    }

    /// The client whose wake-up connection comes `from` this address. An offered pair is dropped if `claim` fails.
    pub(crate) fn take_woken(
        &mut self,
        port: u16,
        from: SocketAddr,
        claim: impl Fn(u64) -> bool,
    ) -> Option<PendingClient<S>> {
        let clients = &mut self.queues.get_mut(&port)?.clients;
        loop {
            let index = clients.iter().position(|client| client.wakeup().is_some_and(|w| w.from() == from))?;
            let mut client = clients.remove(index)?;
            if client.take_offer().is_none_or(&claim) {
                return Some(client);
            }
        }
    }

    /// Each of the container's addresses has only so many wake-up connections at a time. Other clients wait their turn.
    pub(crate) fn next_to_wake(&self, port: u16) -> Option<Turn> {
        let (queue, mut full) = (self.queues.get(&port)?, Vec::new());
        for (index, client) in queue.clients.iter().enumerate() {
            let to = client.local();
            if client.wakeup().is_some() || full.contains(&to) {
                continue;
            }
            if !queue.is_filled_by(queue.wakeups().filter(|wakeup| wakeup.to() == to)) {
                let new_port = queue.reuse_port || queue.defer_accept.is_none();
                return Some(Turn { to, new_port, is_switched: client.is_switched(), index });
            }
            full.push(to);
        }
        None
    }

    /// Takes out a client that can get no wake-up connection.
    pub(crate) fn remove(&mut self, turn: Turn) -> Option<PendingClient<S>> {
        self.queues.get_mut(&turn.to.port())?.clients.remove(turn.index)
    }

    /// Gives a client its wake-up connection, and returns that if the listener needs data on it.
    pub(crate) fn set_wakeup(&mut self, turn: Turn, wakeup: Wakeup<S>, now: Instant) -> Option<&mut Wakeup<S>> {
        let queue = self.queues.get_mut(&turn.to.port())?;
        let client = &mut queue.clients[turn.index];
        client.set_wakeup(wakeup, now);
        // Only a check can tell whether an unknown listener defers the connection.
        if queue.defer_accept.is_none() {
            client.check_at(now);
        }
        client.wakeup_mut().filter(|_| queue.defer_accept == Some(true))
    }

    /// Passes a wake-up connection that is still in the listener's backlog to the next client, or else gives it back.
    pub(crate) fn reuse_wakeup(&mut self, port: u16, wakeup: Wakeup<S>, now: Instant) -> Option<Wakeup<S>> {
        let mut clients = self.queues.get_mut(&port).into_iter().flat_map(|queue| &mut queue.clients);
        let next = clients.find(|client| client.wakeup().is_none() && client.local() == wakeup.to());
        let Some(next) = next else { return Some(wakeup) };
        next.set_wakeup(wakeup.reuse(), now);
        None
    }

    /// Checks the port's next wake-up connection that is due. `cursor` starts at 0, and saves searching the queue anew.
    pub(crate) fn check_next(
        &mut self,
        port: u16,
        cursor: &mut usize,
        now: Instant,
        offer_state: impl FnOnce(u64) -> OfferState,
        wakeup_state: impl FnOnce(&Wakeup<S>) -> WakeupState,
    ) -> Option<Action<'_, S>> {
        let queue = self.queues.get_mut(&port)?;
        *cursor += queue.clients.range(*cursor..).position(|client| client.next_check().is_some_and(|at| at <= now))?;
        let crowded = queue.reuse_port && queue.is_filled_by(queue.wakeups());
        let client = &mut queue.clients[*cursor];
        client.postpone_check(now);
        match client.offer().map(offer_state) {
            Some(OfferState::Open) => return Some(Action::Nothing),
            Some(OfferState::Closed) => return queue.clients.remove(*cursor).map(|_| Action::Nothing),
            Some(OfferState::Confirmed) | None => client.set_checked(),
        }
        let (wakeup, overdue) = (client.wakeup()?, now - client.since() > SHARED_TIMEOUT);
        let relay_reason = match wakeup_state(wakeup) {
            WakeupState::Accepted => Some(Reason::Unsupervised),
            WakeupState::Waiting if crowded && overdue && !wakeup.is_bridge_check() => Some(Reason::Limit),
            WakeupState::Refused => None,
            // Over the bridge, the client would have been reset with the rest of the listener's backlog.
            WakeupState::Reset if wakeup.is_bridge_check() => None,
            WakeupState::Waiting if !wakeup.is_reused() => return Some(Action::Nothing),
            WakeupState::Deferred if !wakeup.is_reused() => {
                return queue.clients[*cursor].wakeup_mut().map(Action::SendUrgent);
            }
            // A new connection reaches a new listener, or wakes a worker that is idle.
            _ => return client.take_wakeup().map(Action::Reset),
        };
        let (wakeup, client) = (client.take_wakeup()?, queue.clients.remove(*cursor)?);
        Some(match relay_reason {
            Some(reason) => Action::Relay(client, wakeup, reason),
            None => Action::Dismiss(client, wakeup),
        })
    }

    /// A neighbour has confirmed or withdrawn a pair. Drops the withdrawn ones, and gets the bridge checks of the
    /// confirmed ones past `TCP_DEFER_ACCEPT`.
    pub(crate) fn update_offers(
        &mut self,
        port: u16,
        now: Instant,
        offer_state: impl Fn(u64) -> OfferState,
        mut send_urgent: impl FnMut(&mut Wakeup<S>),
    ) {
        let Some(queue) = self.queues.get_mut(&port) else { return };
        queue.clients.retain(|client| client.offer().map(&offer_state) != Some(OfferState::Closed));
        for client in queue.clients.iter_mut().filter(|client| !client.was_checked()) {
            match (client.offer().map(&offer_state), queue.defer_accept) {
                (Some(OfferState::Confirmed), Some(true)) => client.wakeup_mut().into_iter().for_each(&mut send_urgent),
                (Some(OfferState::Confirmed), None) => client.check_at(now),
                _ => {}
            }
        }
    }

    /// Calls `store` for the clients that have waited long enough. It gives whether the crash store had room.
    pub(crate) fn store_overdue(
        &mut self,
        now: Instant,
        offer_state: impl Fn(u64) -> OfferState,
        mut store: impl FnMut(&mut PendingClient<S>) -> bool,
    ) {
        if self.store_at.take_if(|at| *at <= now).is_none() {
            return;
        }
        for port in &self.active {
            let clients = self.queues.get_mut(port).into_iter().flat_map(|queue| &mut queue.clients);
            for client in clients.filter(|client| !client.is_stored()) {
                let due = client.since() + STORE_AFTER;
                // An offer that is still open may yet be withdrawn, which the next daemon would not know.
                if now < due || client.offer().is_some_and(|offer| offer_state(offer) != OfferState::Confirmed) {
                    self.store_at = self.store_at.into_iter().chain([due.max(now + STORE_AFTER / 2)]).min();
                } else if !store(client) {
                    self.store_at = Some(now + STORE_RETRY);
                    return;
                }
            }
        }
    }

    /// When [`Self::check_next`] or [`Self::store_overdue`] next has work.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let clients = self.active_ports().flat_map(|port| self.clients(port));
        clients.filter_map(PendingClient::next_check).chain(self.store_at).min()
    }
}

#[cfg(test)]
mod tests;
