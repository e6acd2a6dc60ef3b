//! Moves a container's inbound clients between the host's ports, the inbox, the accept queues and the relay. `arrivals`
//! takes them in, and `calls` answers the trapped `accept` and `listen`.

mod arrivals;
mod calls;

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use bypassd_core::policy::{Mode, Reason};
use bypassd_core::ports::{PublishedPort, Transport};
use bypassd_sys::tcp;
use socket2::Socket;

use super::client::PendingClient;
use super::direct::DirectPorts;
use super::flow_log::FlowLog;
use super::host_ports::HostPorts;
use super::inbox::Inbox;
use super::listener::ListenerCache;
use super::queues::{AcceptQueues, Action, Seen};
use super::relay_link::RelayLink;
use super::source::Fallback;
use super::waker::Waker;
use super::wakeup::Wakeup;
use crate::net::view::View;
use crate::shared::access::{Enforcement, Target};
use crate::shared::inbox::CrashStore;
use crate::shared::journal::{Journal, Used};
use crate::supervisor::counters::Counters;
use crate::supervisor::events::{Events, Token};
use crate::supervisor::{Handles, Published};

/// How the containers of the namespace accept.
#[derive(Clone, Copy)]
pub(crate) struct Members {
    /// The highest mode among those whose `accept` is trapped, if there is one.
    pub(crate) trapped: Option<Mode>,
    /// The same for those with `accept=direct`.
    pub(crate) direct: Option<Mode>,
    pub(crate) has_unsupervised: bool,
}

pub(crate) struct Acceptor {
    /// Dropped first, so that neighbours stop offering pairs before the waiting clients close.
    inbox: Inbox,
    queues: AcceptQueues<Socket>,
    host_ports: HostPorts,
    direct: DirectPorts,
    waker: Waker,
    relay_link: RelayLink,
    flow_log: FlowLog,
    /// The changes that the port helper has sent since it was last ready.
    opened: Vec<PublishedPort>,
    closed: HashSet<PublishedPort>,
    journal: Arc<Journal>,
    crash_store: Arc<CrashStore>,
    listeners: ListenerCache,
    /// The highest mode among the containers whose `accept` is trapped, if there is one.
    max_mode: Option<Mode>,
    events: Arc<Events>,
    counters: Arc<Counters>,
    published: Arc<Published>,
}

impl Acceptor {
    pub(crate) fn new(handles: &Handles, events: Arc<Events>, counters: Arc<Counters>) -> io::Result<Self> {
        let (queue, crash_store) = handles.inbox.open()?;
        Ok(Self {
            inbox: Inbox::new(Arc::clone(&handles.inbox), queue),
            queues: AcceptQueues::new(),
            host_ports: HostPorts::new(Arc::clone(&events)),
            direct: DirectPorts::new(Arc::clone(&events), Arc::clone(&crash_store), Arc::clone(&counters))?,
            waker: Waker::default(),
            relay_link: RelayLink::new(Arc::clone(&counters)),
            flow_log: FlowLog::default(),
            opened: Vec::new(),
            closed: HashSet::new(),
            journal: Arc::clone(&handles.journal),
            crash_store,
            listeners: ListenerCache::default(),
            max_mode: None,
            events,
            counters,
            published: Arc::clone(&handles.published),
        })
    }

    // Start, stop and changes of the network.

    /// Takes in the clients that an earlier daemon left, and starts to read the inbox.
    pub(crate) fn start(&mut self, view: &mut View) -> io::Result<()> {
        while let Some((message, sockets)) = self.crash_store.recover() {
            self.on_inbox_message(message, sockets, view);
        }
        self.direct.store();
        self.store_all().for_each(|client| self.queues.enqueue(client));
        self.events.watch(self.inbox.queue(), Token::Inbox, libc::EPOLLIN | libc::EPOLLET)
    }

    /// The daemon is stopping: leaves the waiting clients to the next one, or else to the relay.
    pub(crate) fn save_all(&mut self, view: &mut View) {
        self.inbox.queue().shut_down();
        self.on_inbox(view);
        self.crash_store.freeze();
        self.relay_link.make_blocking();
        self.store_all().for_each(|client| self.relay(client, Reason::Restart));
    }

    /// Copies every client to the crash store, and takes out those for which it has no room.
    fn store_all(&mut self) -> impl Iterator<Item = PendingClient> + use<> {
        let store = |client: &mut PendingClient| client.is_stored() || client.store(&self.crash_store);
        self.queues.extract(|client| store(client).then_some(()).ok_or(())).into_iter().map(|(client, ())| client)
    }

    pub(crate) fn configure(&mut self, members: Members, view: &mut View) {
        let max_mode = members.trapped;
        self.direct.configure(members.direct.is_some());
        self.queues.require(match members.has_unsupervised {
            _ if self.journal.has_seen(Used::IoUring) => Seen::Accept,
            true => Seen::Listen,
            false => Seen::Nothing,
        });
        if std::mem::replace(&mut self.max_mode, max_mode) != max_mode {
            self.queues.end_diversions();
        }
        self.inbox.set_networks(view);
        self.inbox.advertise(view, max_mode);
        self.host_ports.set_mtu(view.mtu());
        self.on_network_change(false, view);
        self.direct.steer(view);
        self.flow_log.configure(&self.counters, &mut self.relay_link);
    }

    /// Routes or rules have changed, in the container's `own` namespace or outside it.
    pub(crate) fn on_network_change(&mut self, own: bool, view: &mut View) {
        if own {
            self.inbox.advertise(view, self.max_mode);
            self.direct.steer(view);
        }
        let max_mode = self.max_mode.unwrap_or(Mode::Off);
        for (client, fallback) in self.queues.extract(|client| client.reroute(view, max_mode)) {
            match fallback {
                Fallback::Relay(reason) => self.relay(client, reason),
                Fallback::Reset(reason) => self.refuse(client, reason),
            }
        }
    }

    /// Refuses the waiting clients that the policies no longer allow.
    pub(crate) fn on_policy_change(&mut self, enforcement: &Enforcement, view: &mut View) {
        let judge = |client: &mut PendingClient| {
            let ruling = enforcement.client(view.owner(), Target::client(Transport::Tcp, client.real_ends()), false);
            if client.is_switched() && ruling.is_some_and(|ruling| ruling.refuses()) { Err(()) } else { Ok(()) }
        };
        self.queues.extract(judge).into_iter().for_each(|(client, ())| self.refuse(client, Reason::Policy));
        self.direct.steer(view);
    }

    // Wake-up connections and timers.

    /// Whether a client that has no wake-up connection yet would go to a listener with this address.
    pub(crate) fn has_client_for(&self, address: SocketAddr) -> bool {
        self.queues.has_client_for(address)
    }

    /// Makes the port's listener readable for each waiting client whose turn it is.
    pub(crate) fn wake_listener(&mut self, port: u16, view: &View) {
        while let Some(turn) = self.queues.next_to_wake(port) {
            let diversion = self.queues.diversion(port, Instant::now).filter(|_| turn.is_switched);
            match diversion.map_or_else(|| self.waker.wake(turn.to, turn.new_port, view.namespace()), Err) {
                Ok(wakeup) => _ = self.queues.set_wakeup(turn, wakeup, Instant::now()).map(Wakeup::send_urgent),
                Err(reason) => _ = self.queues.remove(turn).map(|client| self.dismiss(client, reason, view)),
            }
        }
    }

    /// Finds out why the port's wake-up connections that are due have not come back through a trapped `accept`.
    fn check_wakeups(&mut self, port: u16, now: Instant, view: &View) {
        let mut cursor = 0;
        loop {
            let offer_state = |offer| self.inbox.handle().offer_state(offer);
            let wakeup_state = |wakeup: &Wakeup| self.waker.state(wakeup, view.namespace());
            match self.queues.check_next(port, &mut cursor, now, offer_state, wakeup_state) {
                None => return,
                Some(Action::Nothing) => {}
                Some(Action::SendUrgent(wakeup)) => wakeup.send_urgent(),
                Some(Action::Reset(wakeup)) => self.waker.reset(wakeup),
                Some(Action::Dismiss(client, _wakeup)) => self.dismiss(client, Reason::NoListener, view),
                Some(Action::Relay(client, wakeup, reason)) => {
                    if reason == Reason::Unsupervised {
                        self.divert(port, reason);
                    }
                    // The wake-up connection has the container's own address, which is not for a stranger.
                    if client.is_from_another_machine() {
                        self.waker.reset(wakeup);
                        self.relay(client, reason);
                    } else {
                        let (destination, socket) = (client.destination(), self.release(client));
                        self.relay_link.relay(destination, vec![socket, wakeup.into_socket()], Some(reason));
                    }
                }
            }
        }
    }

    /// Does what is due, and gives the container's ports that have clients to admit or to wake a listener for.
    pub(crate) fn tend(&mut self, now: Instant, view: &mut View) -> Vec<u16> {
        self.direct.steer_new(view);
        self.waker.tend(now);
        self.host_ports.tend(now);
        self.relay_link.flush();
        let mut ports: Vec<_> = self.queues.active_ports().collect();
        ports.iter().for_each(|&port| self.check_wakeups(port, now, view));
        let offer_state = |offer| self.inbox.handle().offer_state(offer);
        self.queues.store_overdue(now, offer_state, |client| client.store(&self.crash_store));
        self.queues.deactivate_idle(|port| self.host_ports.may_have_client(port));
        ports.retain(|&port| self.has_work(port));
        ports
    }

    fn has_work(&self, port: u16) -> bool {
        self.queues.next_to_wake(port).is_some() || self.may_admit(port)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        if self.waker.has_work() || self.queues.active_ports().any(|port| self.has_work(port)) {
            return Some(Instant::now());
        }
        let parts =
            [self.queues.deadline(), self.relay_link.deadline(), self.host_ports.deadline(), self.waker.deadline()];
        parts.into_iter().flatten().min()
    }

    // Clients that cannot be handed over.

    /// Gives the client's socket, after resetting its wake-up connection and closing its offer.
    fn release(&mut self, mut client: PendingClient) -> Socket {
        client.take_wakeup().into_iter().for_each(|wakeup| self.waker.reset(wakeup));
        client.offer().inspect(|&offer| _ = self.inbox.handle().close_offer(offer));
        client.into_socket()
    }

    /// Later clients of the port are relayed at once for a while, and neighbours stay on the bridge.
    fn divert(&mut self, port: u16, reason: Reason) {
        self.queues.divert(port, reason, Instant::now());
        self.inbox.handle().remove_listeners(port);
    }

    fn relay(&mut self, client: PendingClient, reason: Reason) {
        let destination = client.destination();
        if reason == Reason::SocketOption {
            self.divert(destination.0, reason);
        }
        let socket = self.release(client);
        self.relay_link.relay(destination, vec![socket], Some(reason));
    }

    /// Relays or refuses a client for which no listener could be woken.
    fn dismiss(&mut self, client: PendingClient, reason: Reason, view: &View) {
        // The helper also tries the container's other addresses. As on the host, it takes no IPv4 client from outside
        // to a listener for IPv6 alone.
        let (port, needs_ipv4) = (client.local().port(), client.is_from_another_machine() && client.peer().is_ipv4());
        let is_other =
            |own: SocketAddr| own.port() == port && !own.ip().is_loopback() && (own.is_ipv4() || !needs_ipv4);
        match reason {
            Reason::NoListener if client.is_published() && self.waker.any_listener(view.namespace(), is_other) => {
                self.relay(client, Reason::Family);
            }
            Reason::NoListener => self.refuse(client, reason),
            _ => self.relay(client, reason),
        }
    }

    fn refuse(&mut self, client: PendingClient, reason: Reason) {
        // Stock Podman closes a published port's client in good order, and so does this.
        let (published, ends, socket) = (client.is_published(), client.real_ends(), self.release(client));
        if !published {
            tcp::reset(socket);
        }
        self.counters.refused_client(reason, Some(ends));
    }

    /// Refuses a client that was never queued.
    fn reset(&self, socket: Option<Socket>, reason: Reason, ends: Option<[SocketAddr; 2]>) {
        socket.into_iter().for_each(tcp::reset);
        self.counters.refused_client(reason, ends);
    }
}
