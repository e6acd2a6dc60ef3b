//! Answers a container's trapped `accept` and `listen` calls.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_sys::sockaddr::canonical;
use bypassd_sys::{alarm, tcp};
use socket2::Socket;

use super::Acceptor;
use crate::net::switched::{Purpose, Settings};
use crate::net::view::View;
use crate::shared::journal::Used;
use crate::supervisor::accept::client::PendingClient;
use crate::supervisor::accept::direct::Listen;
use crate::supervisor::accept::handover;
use crate::supervisor::accept::listener::{Listener, ListenerOptions};
use crate::supervisor::accept::queues::Seen;
use crate::supervisor::accept::wakeup::Wakeup;
use crate::supervisor::call::{Call, Kind, Reply};
use crate::supervisor::events::Token;
use crate::supervisor::network::{Network, Origin};
use crate::supervisor::parked::{Parked, Wait};
use crate::supervisor::process::{Task, Tasks};

/// The supervisor accepts from a program's listener only while its backlog is not empty. This ends the wait if
/// something unsupervised was quicker.
const ACCEPT_TIMEOUT: Duration = Duration::from_millis(50);
/// Stale wake-up connections and relayed clients that one call clears away before other calls get a turn.
const MAX_ROUNDS: usize = 64;

impl Acceptor {
    /// `io_uring_setup`. A ring can accept without a trap.
    pub(crate) fn note_ring(&mut self) -> Reply {
        self.journal.note(Used::IoUring);
        self.queues.require(Seen::Accept);
        Reply::Continue
    }

    /// The program is about to listen on `socket`.
    pub(crate) fn before_listen(&mut self, network: &mut Network, socket: &Socket) {
        let Ok(address) = tcp::local_address(socket) else { return };
        if !address.ip().to_canonical().is_loopback() {
            self.queues.forget_listener(address.port(), Instant::now());
        }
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
        // The port may be published later, and a call that waits in the kernel could not be given its clients.
        let may_wait = |address: SocketAddr| {
            !address.ip().to_canonical().is_loopback() && socket.nonblocking().is_ok_and(|is| !is)
        };
        let address = tcp::local_address(socket).ok().filter(|&address| self.may_serve(address) || may_wait(address));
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
        let is_left =
            !self.queues.has_clients(port) && !network.view().is_multinode() && network.view_mut().has_filters();
        self.queues.set_in_kernel(port, call.tid, is_left && !socket.nonblocking()?);
        if is_left {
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
        // The kernel takes a descriptor before it waits.
        if resumed.is_none() && call.tid.has_full_table() {
            return Ok(Reply::Fail(libc::EMFILE));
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
                if let Some(source) = client.source() {
                    self.counters.switched(call, source.outcome(), client.socket(), client.real_ends());
                }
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
}

/// TCP, or multipath TCP, whose listener also takes plain clients.
fn is_stream(socket: &Socket) -> bool {
    tcp::Info::of(socket).is_ok()
}
