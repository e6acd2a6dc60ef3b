//! Answers a container's trapped `accept` and `listen` calls, and moves its inbound clients between the host's ports,
//! the inbox, the accept queues and the relay.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_core::policy::{Mode, Reason};
use bypassd_ipc::protocol::{Channel, FromHelper, ToHelper};
use bypassd_sys::netns::NetNs;
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::{alarm, tcp};
use socket2::Socket;

use super::client::PendingClient;
use super::direct::{DirectPorts, Listen};
use super::handover;
use super::host_ports::HostPorts;
use super::inbox::Inbox;
use super::listener::{Listener, ListenerCache, ListenerOptions};
use super::queues::{AcceptQueues, Action};
use super::relay_link::RelayLink;
use super::source::Fallback;
use super::waker::Waker;
use super::wakeup::Wakeup;
use crate::net::switched::{Purpose, Settings};
use crate::net::view::View;
use crate::shared::inbox::{CrashStore, InboxMessage, OfferState};
use crate::shared::journal::Outcome;
use crate::supervisor::call::{Call, Kind, Reply};
use crate::supervisor::counters::Counters;
use crate::supervisor::events::{Events, Token};
use crate::supervisor::network::{Network, Origin};
use crate::supervisor::parked::{Parked, Wait};
use crate::supervisor::process::{Task, Tasks};
use crate::supervisor::{Handles, Published};

/// The supervisor accepts from a program's listener only while its backlog is not empty. This ends the wait if
/// something unsupervised was quicker.
const ACCEPT_TIMEOUT: Duration = Duration::from_millis(50);
/// Stale wake-up connections and relayed clients that one call clears away before other calls get a turn.
const MAX_ROUNDS: usize = 64;
/// More messages than an inbox holds. Any that are left after these came meanwhile, and have raised an event.
const MAX_MESSAGES: usize = 1024;

pub(crate) struct Acceptor {
    /// Dropped first, so that neighbours stop offering pairs before the waiting clients close.
    inbox: Inbox,
    queues: AcceptQueues<Socket>,
    host_ports: HostPorts,
    direct: DirectPorts,
    waker: Waker,
    relay_link: RelayLink,
    /// The one address of the container that the port helper connects to.
    helper_target: Option<IpAddr>,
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
            direct: DirectPorts::new(Arc::clone(&events), Arc::clone(&crash_store))?,
            waker: Waker::default(),
            relay_link: RelayLink::new(Arc::clone(&counters)),
            helper_target: None,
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
        self.relay_link.dial(&mut self.waker, view.namespace());
    }

    /// Copies every client to the crash store, and takes out those for which it has no room.
    fn store_all(&mut self) -> impl Iterator<Item = PendingClient> + use<> {
        let store = |client: &mut PendingClient| client.is_stored() || client.store(&self.crash_store);
        self.queues.extract(|client| store(client).then_some(()).ok_or(())).into_iter().map(|(client, ())| client)
    }

    /// The modes are the highest among the containers whose `accept` is trapped, and among those with `accept=direct`.
    pub(crate) fn configure(&mut self, [max_mode, direct]: [Option<Mode>; 2], view: &mut View) {
        self.direct.configure(direct);
        if std::mem::replace(&mut self.max_mode, max_mode) != max_mode {
            self.queues.end_diversions();
        }
        self.inbox.set_networks(view);
        self.inbox.advertise(view, max_mode);
        self.host_ports.set_mtu(view.mtu());
        self.on_network_change(false, view);
        self.direct.steer(view);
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

    // The port helper, and clients of published ports.

    pub(crate) fn adopt_helper(&mut self, link: OwnedFd) -> io::Result<()> {
        self.drop_helper();
        let link = Channel::from(link);
        self.events.watch(&link, Token::Helper, libc::EPOLLIN)?;
        self.relay_link.set_helper(link);
        Ok(())
    }

    fn drop_helper(&mut self) {
        self.host_ports.close_all();
        self.relay_link.take_helper().inspect(|helper| self.events.unwatch(helper));
        self.helper_target = None;
        self.queues.unpublish_all();
        self.published.clear();
    }

    /// Reads the port helper's messages. Gives whether the list of published ports has changed.
    pub(crate) fn read_helper(&mut self) -> bool {
        let mut changed = false;
        while let Some(received) = self.relay_link.helper().map(Channel::receive) {
            match received {
                Ok((message, fds)) => {
                    changed |= message == FromHelper::Ready;
                    self.on_helper_message(message, fds.into_iter().next());
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {}
                Err(_) => {
                    self.drop_helper();
                    changed = true;
                }
            }
        }
        changed
    }

    fn on_helper_message(&mut self, message: FromHelper, fd: Option<OwnedFd>) {
        match message {
            FromHelper::Target(address) => self.helper_target = address,
            FromHelper::Udp(mapping) => self.published.add(mapping, true),
            FromHelper::Tcp(mapping) => {
                self.published.add(mapping, false);
                if self.host_ports.add(mapping.container_port, fd) {
                    self.queues.publish(mapping.container_port);
                }
            }
            FromHelper::Refused(count) => self.counters.add(0, Outcome::Refused(Reason::Limit), count),
            FromHelper::Ready => {
                self.published.complete();
                if self.host_ports.take_over() {
                    self.relay_link.send(ToHelper::Taken, Vec::new());
                }
            }
        }
    }

    /// The host port of [`Token::Client`] has a client in its backlog.
    pub(crate) fn on_client(&mut self, position: usize) {
        self.host_ports.set_readable(position).inspect(|&port| self.queues.activate(port));
    }

    fn may_admit(&self, port: u16) -> bool {
        self.host_ports.can_accept(port) && !self.relay_link.is_stalled() && self.queues.has_room_for_published(port)
    }

    /// Takes one client of this port from the host's backlog, and queues or relays it. Gives whether there was one.
    pub(crate) fn admit(&mut self, port: u16, view: &mut View) -> bool {
        if !self.may_admit(port) {
            return false;
        }
        let accepted = self.host_ports.accept(port).inspect_err(|_| self.count(Outcome::Left(Reason::Limit)));
        let Ok(Some((socket, peer))) = accepted else { return false };
        let admitted = match (self.max_mode, self.queues.diversion(port, Instant::now)) {
            (None, _) if self.direct.is_enabled() => {
                Err((socket, view.direct(Mode::HIGHEST).err().unwrap_or(Reason::Direct)))
            }
            (None, _) => Err((socket, Reason::Unsupervised)),
            (_, Some(reason)) => Err((socket, reason)),
            (Some(max_mode), None) => PendingClient::published((socket, peer), port, view, max_mode),
        };
        match admitted {
            Ok(client) => self.queues.enqueue(client),
            Err((socket, reason)) => self.relay_link.relay(port, vec![socket], reason),
        }
        true
    }

    // Clients from other threads, and from the last daemon.

    /// Reads the inbox, and gives whether it held anything.
    fn read_inbox(&mut self, view: &mut View) -> bool {
        for read in 0..MAX_MESSAGES {
            let Some((message, sockets)) = self.inbox.queue().receive() else { return read > 0 };
            self.on_inbox_message(message, sockets, view);
        }
        true
    }

    pub(crate) fn on_inbox(&mut self, view: &mut View) {
        self.read_inbox(view);
    }

    fn on_inbox_message(&mut self, message: Option<InboxMessage>, sockets: Vec<OwnedFd>, view: &mut View) {
        let mut sockets = sockets.into_iter().map(Socket::from);
        let offer_state = |offer| self.inbox.handle().offer_state(offer);
        match (message, sockets.next()) {
            (Some(InboxMessage::Decided { port }), _) => {
                self.queues.update_offers(port, Instant::now(), offer_state, Wakeup::send_urgent);
            }
            (Some(InboxMessage::Remote { peer, local }), Some(socket))
                if self.queues.has_room_for_remote(local.port()) =>
            {
                // No bridge leads here from another host, so a server that is not supervised still gets its clients.
                match PendingClient::remote(socket, [peer, local], view, self.max_mode.unwrap_or(Mode::HIGHEST)) {
                    Ok(client) if self.max_mode.is_none() => self.relay(client, Reason::Unsupervised),
                    Ok(client) => self.queues.enqueue(client),
                    Err((socket, Fallback::Relay(reason))) => self.relay_link.dial_later(socket, local, reason),
                    Err((socket, Fallback::Reset(reason))) => self.reset(Some(socket), reason),
                }
            }
            (Some(InboxMessage::Pair { offer, peer, local, joined }), Some(socket)) => {
                let client = PendingClient::pair(socket, [peer, local], joined).offered(offer, sockets.next());
                match offer.map(offer_state) {
                    Some(OfferState::Closed) => {}
                    Some(_) if client.wakeup().is_none() => self.refuse(client, Reason::Limit),
                    _ => self.queues.enqueue(client),
                }
            }
            (Some(InboxMessage::Published { peer, local }), Some(socket)) => {
                match PendingClient::published((socket, peer), local.port(), view, self.max_mode.unwrap_or(Mode::Off)) {
                    Ok(client) => self.queues.enqueue(client),
                    Err((socket, reason)) => self.relay_link.dial_later(socket, local, reason),
                }
            }
            (Some(InboxMessage::Native { peer, listener }), Some(socket)) => {
                PendingClient::native(socket, peer, listener)
                    .into_iter()
                    .for_each(|client| self.queues.enqueue(client));
            }
            (Some(InboxMessage::Direct { listener }), Some(inner)) => {
                sockets.next().map(|helpers| self.direct.add(listener, inner, helpers));
            }
            // The kernel has closed the sockets for which this thread had no descriptor.
            (Some(InboxMessage::Pair { offer: Some(offer), .. }), None) => {
                self.inbox.handle().close_offer(offer);
                self.reset(None, Reason::Limit);
            }
            (_, socket) => self.reset(socket, Reason::Limit),
        }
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
                Err(reason) => _ = self.queues.remove(turn).map(|client| self.dismiss(client, reason)),
            }
        }
    }

    /// Finds out why the port's wake-up connections that are due have not come back through a trapped `accept`.
    fn check_wakeups(&mut self, port: u16, now: Instant, namespace: &NetNs) {
        let mut cursor = 0;
        loop {
            let offer_state = |offer| self.inbox.handle().offer_state(offer);
            let wakeup_state = |wakeup: &Wakeup| self.waker.state(wakeup, namespace);
            match self.queues.check_next(port, &mut cursor, now, offer_state, wakeup_state) {
                None => return,
                Some(Action::Nothing) => {}
                Some(Action::SendUrgent(wakeup)) => wakeup.send_urgent(),
                Some(Action::Reset(wakeup)) => self.waker.reset(wakeup),
                Some(Action::Dismiss(client, _wakeup)) => self.dismiss(client, Reason::NoListener),
                Some(Action::RelayThrough(client, wakeup, reason)) => {
                    if reason == Reason::Unsupervised {
                        self.divert(port, reason);
                    }
                    let socket = self.release(client);
                    self.relay_link.relay(port, vec![socket, wakeup.into_socket()], reason);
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
        ports.iter().for_each(|&port| self.check_wakeups(port, now, view.namespace()));
        self.relay_link.dial(&mut self.waker, view.namespace());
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
        let has_work = self.waker.has_work() || self.relay_link.has_undialled();
        if has_work || self.queues.active_ports().any(|port| self.has_work(port)) {
            return Some(Instant::now());
        }
        let parts =
            [self.queues.deadline(), self.relay_link.deadline(), self.host_ports.deadline(), self.waker.deadline()];
        parts.into_iter().flatten().min()
    }

    // The trapped calls.

    /// The program is about to listen on `socket`.
    pub(crate) fn before_listen(&mut self, network: &mut Network, socket: &Socket) {
        let Ok(address) = tcp::local_address(socket) else { return };
        self.queues.forget_listener(address.port(), Instant::now());
        // The listener's first client can have a pair only if neighbours know of the listener.
        if self.inbox.expects_pairs() && address.port() != 0 && self.may_serve(address) && is_stream(socket) {
            let _ = tcp::cookie(socket).and_then(|cookie| self.read_listener(network, socket, cookie, address, true));
        }
        let takes_ipv4 = match address.ip().to_canonical() {
            IpAddr::V4(own) => !own.is_loopback(),
            IpAddr::V6(own) => own.is_unspecified() && !socket.only_v6().unwrap_or(true),
        };
        if takes_ipv4 && is_stream(socket) && !self.direct.has(address.port()) {
            let send = |message, sockets| self.relay_link.send(message, sockets);
            self.host_ports.follow_family(address.port(), address.is_ipv6(), send);
        }
    }

    /// Makes the host listener that is to take the place of the program's socket, under `accept=direct`.
    pub(crate) fn open_direct(&mut self, listen: Listen<'_>, network: &mut Network) -> io::Result<Socket> {
        self.direct.open(listen, network, (&mut self.host_ports, &mut self.relay_link))
    }

    /// Frees the container's port if the host listener that has displaced its own has closed.
    pub(crate) fn free_direct(&mut self, port: u16) {
        self.direct.free_if_closed(port);
    }

    /// Lets clients go to the host listeners, if the container's network allows that now.
    pub(crate) fn steer_direct(&mut self, view: &mut View) {
        self.direct.steer(view);
    }

    /// The listener of [`Token::Displaced`] has a client.
    pub(crate) fn on_displaced(&mut self, port: u16, view: &mut View) {
        self.direct.relay_clients(port, view, &mut self.relay_link);
    }

    /// Whether the supervisor can ever have a client for a listener with this address.
    fn may_serve(&self, address: SocketAddr) -> bool {
        let port = address.port();
        !address.ip().to_canonical().is_loopback()
            && (self.inbox.expects_clients() || self.host_ports.may_publish(port) || self.queues.has_clients(port))
    }

    /// `None` unless `socket` is a TCP socket of the container's own that the supervisor may have clients for.
    fn listener(&mut self, network: &mut Network, socket: &Socket, cookie: u64) -> io::Result<Option<ListenerOptions>> {
        let now = Instant::now();
        if let Some(cached) = self.listeners.get(cookie, now) {
            return Ok(Some(cached));
        }
        let address = tcp::local_address(socket).ok().filter(|&address| self.may_serve(address));
        let Some(address) = address.filter(|_| network.origin(socket) == Origin::Own && is_stream(socket)) else {
            return Ok(None);
        };
        let options = Arc::new(self.read_listener(network, socket, cookie, address, false)?);
        self.listeners.insert(Arc::clone(&options), now);
        Ok(Some(options))
    }

    /// Reads a listener's options, at its `accept` or else `at_listen`, and tells the queues and the neighbours.
    fn read_listener(
        &mut self,
        network: &mut Network,
        socket: &Socket,
        cookie: u64,
        address: SocketAddr,
        at_listen: bool,
    ) -> io::Result<(Listener, Settings)> {
        let settings = network.read_settings(socket, address.is_ipv6(), Purpose::Accept)?;
        let listener = Listener {
            cookie,
            address,
            only_v6: address.is_ipv6() && socket.only_v6().unwrap_or(false),
            reuse_port: settings.has(libc::SOL_SOCKET, libc::SO_REUSEPORT),
            defer_accept: tcp::get_int(socket, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT).is_ok_and(|time| time > 0),
            unsupported_option: settings.prevents_switch,
        };
        self.queues.set_listener(&listener, at_listen);
        let diverted = self.queues.diversion(address.port(), Instant::now).is_some();
        self.inbox.advertise_listener(&listener, at_listen, diverted);
        self.inbox.advertise(network.view_mut(), self.max_mode);
        Ok((listener, settings))
    }

    /// `accept` and `accept4`. `resumed` is what the call has been parked for, if it has.
    pub(crate) fn accept(
        &mut self,
        call: &Call,
        resumed: Option<Wait>,
        network: &mut Network,
        tasks: &mut Tasks,
        parked: &Parked,
    ) -> io::Result<Reply> {
        let flags = if call.kind == Kind::Accept4 { call.args[3] as i32 } else { 0 };
        if flags & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) != 0 {
            return Ok(Reply::Continue);
        }
        let (task, socket) = tasks.socket(call)?;
        let Ok(cookie) = tcp::cookie(&socket) else { return Ok(Reply::Continue) };
        if resumed.is_some_and(|wait| wait.cookie != cookie) {
            return Ok(Reply::Fail(libc::EBADF));
        }
        if let Some(reply) = handover::resume(call, &task, cookie)? {
            return Ok(reply);
        }
        let Some(options) = self.listener(network, &socket, cookie)? else { return Ok(Reply::Continue) };
        let (listener, port) = (&options.0, options.0.address.port());
        // With firewall rules, only multinode clients are handed over. Otherwise let the kernel accept, so that the
        // socket belongs to the program's user.
        if !self.queues.has_clients(port) && !network.view().is_multinode() && network.view_mut().has_filters() {
            return Ok(Reply::Continue);
        }
        for _ in 0..MAX_ROUNDS {
            let info = tcp::Info::of(&socket)?;
            if info.state != tcp::LISTEN {
                return Ok(Reply::Continue);
            }
            let client = match self.queues.take_direct(listener, info.queued, || self.host_ports.poll(port)) {
                None if info.queued == 0 => break,
                None => self.take_from_backlog(&socket, listener, network.view_mut()),
                client => client,
            };
            let Some(mut client) = client else { continue };
            if let Err(reason) = client.prepare(&options, call.source.max_mode(), network) {
                self.relay(client, reason);
                continue;
            }
            if client.set_nonblocking(flags & libc::SOCK_NONBLOCK != 0).is_err() {
                continue;
            }
            // Our copy of the listener closes before the answer, unless a wake-up connection is still in its backlog.
            let left_over = client.take_wakeup().zip(Some(socket));
            if client.is_switched() {
                network.expect_host_socket();
            }
            let reply = self.hand_over(call, &task, client, listener, flags & libc::SOCK_CLOEXEC != 0);
            if let Some((wakeup, socket)) = left_over {
                self.reuse_wakeup(wakeup, &socket, listener, network.view_mut());
            }
            return reply;
        }
        if socket.nonblocking()? {
            return Ok(Reply::Fail(libc::EAGAIN));
        }
        // The call has to wait here. In the kernel, it would return the next wake-up connection to the program.
        let deadline = match resumed {
            Some(wait) => wait.deadline,
            None => {
                socket.read_timeout()?.and_then(|limit| parked.deadline_of(call).or(Instant::now().checked_add(limit)))
            }
        };
        self.events.once(&socket, Token::Ready(cookie), libc::EPOLLIN)?;
        Ok(Reply::Park(Wait { cookie, deadline, direct: listener.gets_every_client().then_some(listener.address) }))
    }

    /// Accepts from the program's listener. A wake-up connection gives the client that it stands for, if any. Any
    /// other connection is a client itself.
    fn take_from_backlog(&mut self, socket: &Socket, listener: &Listener, view: &mut View) -> Option<PendingClient> {
        let (connection, peer) = match socket.nonblocking() {
            Ok(true) => socket.accept().ok()?,
            _ => alarm::within(ACCEPT_TIMEOUT, || socket.accept()).ok()?,
        };
        let (port, peer) = (listener.address.port(), peer.as_socket()?);
        let take_woken = |this: &mut Self| {
            this.queues.take_woken(port, canonical(peer), |offer| this.inbox.handle().close_offer(offer))
        };
        let mut found = take_woken(self);
        // A neighbour sends its pair socket before it connects over the bridge. Read the inbox, then look again.
        if found.is_none() && self.inbox.expects_pairs() && self.read_inbox(view) {
            found = take_woken(self);
        }
        match found {
            Some(mut client) => {
                self.waker.retire_later(client.take_wakeup()?, connection);
                Some(client)
            }
            None if self.waker.discard(&connection, peer) => None,
            None => PendingClient::native(connection, peer, listener.cookie),
        }
    }

    fn hand_over(
        &mut self,
        call: &Call,
        task: &Task,
        client: PendingClient,
        listener: &Listener,
        cloexec: bool,
    ) -> io::Result<Reply> {
        match handover::start(call, task, &client, listener, cloexec) {
            Ok(reply) => {
                client.source().inspect(|source| self.counters.count(call, source.outcome()));
                Ok(reply)
            }
            // The kernel, too, drops the connection if it cannot write the address.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EFAULT | libc::EINVAL)) => Err(error),
            // A signal, or a full descriptor table: the client waits for the next call.
            Err(error) => {
                self.queues.requeue(client);
                Ok(Reply::Fail(error.raw_os_error().unwrap_or(libc::EMFILE)))
            }
        }
    }

    /// `wakeup` is still in the listener's backlog. It stands for the next client if there is one, or is removed.
    fn reuse_wakeup(&mut self, wakeup: Wakeup, socket: &Socket, listener: &Listener, view: &mut View) {
        let port = listener.address.port();
        self.admit(port, view);
        let now = Instant::now();
        let Some(unused) = self.queues.reuse_wakeup(port, wakeup, now) else { return };
        self.waker.retire(unused, now);
        if tcp::Info::of(socket).is_ok_and(|info| info.queued > 0)
            && let Some(client) = self.take_from_backlog(socket, listener, view)
        {
            self.queues.requeue(client);
        }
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
        let (local, helper_dials) = (client.local(), client.is_published() && self.host_ports.is_taken_over());
        if reason == Reason::SocketOption {
            self.divert(local.port(), reason);
        }
        match self.release(client) {
            socket if helper_dials => self.relay_link.relay(local.port(), vec![socket], reason),
            socket => self.relay_link.dial_later(socket, local, reason),
        }
    }

    /// Relays or refuses a client for which no listener could be woken.
    fn dismiss(&mut self, client: PendingClient, reason: Reason) {
        let has_other_address = client.is_published() && Some(client.local().ip()) != self.helper_target;
        match reason {
            // The helper connects to the container's other address, as stock Podman does.
            Reason::NoListener if has_other_address => self.relay(client, Reason::Family),
            Reason::NoListener => self.refuse(client, reason),
            _ => self.relay(client, reason),
        }
    }

    fn refuse(&mut self, client: PendingClient, reason: Reason) {
        // Stock Podman closes a published port's client in good order, and so does this.
        let (published, socket) = (client.is_published(), self.release(client));
        if !published {
            tcp::reset(socket);
        }
        self.count(Outcome::Refused(reason));
    }

    /// Refuses a client that was never queued.
    fn reset(&self, socket: Option<Socket>, reason: Reason) {
        socket.into_iter().for_each(tcp::reset);
        self.count(Outcome::Refused(reason));
    }

    fn count(&self, outcome: Outcome) {
        self.counters.add(0, outcome, 1);
    }
}

/// TCP, or multipath TCP, whose listener also takes plain clients.
fn is_stream(socket: &Socket) -> bool {
    tcp::Info::of(socket).is_ok()
}
