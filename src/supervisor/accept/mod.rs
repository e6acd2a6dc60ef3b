//! `accept` and `accept4` on a listener that guests may come for.

mod handover;
mod helper;
mod listening;
mod ports;

pub use handover::Handovers;

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_core::policy::{Mode, Reason};
use bypassd_sys::alarm::Alarm;
use bypassd_sys::tcp;
use socket2::Socket;

use crate::net::view::View;
use crate::supervisor::call::{Call, Kind, Reply};
use crate::supervisor::counters::Counters;
use crate::supervisor::events::{Events, Token};
use crate::supervisor::network::Network;
use crate::supervisor::parked::{Parked, Wait};
use crate::supervisor::process::Tasks;
use crate::supervisor::{Handles, Published};
use listening::{Listeners, Listening};
use ports::{PendingClient, Ports, Server, Wakeup};

/// We accept only from a queue that is not empty. This ends the wait if something unsupervised was quicker.
const TIMEOUT: Duration = Duration::from_millis(50);
/// Placeholders that one call clears away before others get a turn.
const MAX_ROUNDS: usize = 64;

pub struct Acceptor {
    events: Rc<Events>,
    counters: Rc<Counters>,
    published: Arc<Published>,
    ports: Ports,
    listeners: Listeners,
    alarm: Alarm,
}

impl Acceptor {
    pub fn new(handles: &Handles, events: Rc<Events>, counters: Rc<Counters>) -> io::Result<Self> {
        let counter = Rc::clone(&counters);
        let ports =
            Ports::new(Arc::clone(&handles.inbox), Box::new(move |outcome, amount| counter.add(0, outcome, amount)))?;
        let (published, listeners) = (Arc::clone(&handles.published), Listeners::default());
        Ok(Self { events, counters, published, ports, listeners, alarm: Alarm::new()? })
    }

    /// Takes in the clients that an earlier daemon left, and starts to read the inbox.
    pub fn start(&mut self, view: &mut View) -> io::Result<()> {
        self.ports.recover(view);
        self.events.watch(self.ports.inbox(), Token::Inbox, libc::EPOLLIN | libc::EPOLLET)
    }

    /// `max_mode` is the highest among the containers whose `accept` is trapped, if there is one.
    pub fn configure(&mut self, max_mode: Option<Mode>, view: &mut View) {
        self.ports.set_max_mode(max_mode);
        self.ports.set_networks(view);
        self.ports.reconsider(view);
    }

    /// Routes or rules have changed, in the container's `own` namespace or outside it.
    pub fn on_network_change(&mut self, own: bool, view: &mut View) {
        if own {
            self.ports.advertise(view);
        }
        self.ports.reconsider(view);
    }

    /// The host port of [`Token::Client`] has a client in its backlog.
    pub fn on_client(&mut self, index: usize) {
        self.ports.client_waits(index);
    }

    pub fn on_inbox(&mut self, view: &mut View) {
        self.ports.collect(view);
    }

    /// Does what is due, and gives the container's ports that have clients to be served.
    pub fn tend(&mut self, now: Instant, view: &View) -> Vec<u16> {
        self.ports.due(now, view.namespace())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.ports.deadline()
    }

    /// Takes one client of this port from the host's backlog. Gives whether there was one.
    pub fn admit(&mut self, port: u16, view: &mut View) -> bool {
        self.ports.admit(port, view)
    }

    /// Whether a client that has no wake-up connection yet would go to a listener with this address.
    pub fn has_client_for(&self, address: SocketAddr) -> bool {
        self.ports.has_guest_for(address)
    }

    /// Makes the port's listener readable for the clients that still wait.
    pub fn wake_listener(&mut self, port: u16, view: &View) {
        self.ports.ring(port, view.namespace());
    }

    /// The daemon is stopping: leaves the clients that wait to the next one.
    pub fn save_all(&mut self, view: &mut View) {
        self.ports.save_all(view);
    }

    /// `resumed` is what the call has been parked for, if it has.
    pub fn accept(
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
        if let Some(reply) = self.complete_hand_over(call, &task, cookie)? {
            return Ok(reply);
        }
        let Some(listening) = self.listening(network, &socket, cookie)? else { return Ok(Reply::Continue) };
        let server = &listening.server;
        // Behind a firewall only other hosts send guests, and the kernel's own `accept` gives a socket its right owner.
        if !self.ports.has_guests(server.address.port())
            && !network.view().is_multinode()
            && network.view_mut().has_filters()
        {
            return Ok(Reply::Continue);
        }
        for _ in 0..MAX_ROUNDS {
            let info = tcp::Info::of(&socket)?;
            if info.state != tcp::LISTEN {
                return Ok(Reply::Continue);
            }
            let guest = match self.ports.take_at_once(server, info.queued) {
                None if info.queued == 0 => break,
                None => self.take_from_queue(network, &socket, server),
                guest => guest,
            };
            let Some(mut guest) = guest.and_then(|guest| self.prepare(network, call, guest, &listening, flags)) else {
                continue;
            };
            // Our copy of the listener closes before the answer, unless its queue still needs us.
            let kept = guest.take_bell().zip(Some(socket));
            let reply = self.hand_over(network, call, &task, guest, server, flags & libc::SOCK_CLOEXEC != 0);
            if let Some((bell, socket)) = kept {
                self.pass_bell_on(network, bell, &socket, server);
            }
            return reply;
        }
        if socket.nonblocking()? {
            return Ok(Reply::Fail(libc::EAGAIN));
        }
        // Continued, the call would get the next placeholder.
        let deadline = match resumed {
            Some(wait) => wait.deadline,
            None => {
                socket.read_timeout()?.and_then(|limit| parked.deadline_of(call).or(Instant::now().checked_add(limit)))
            }
        };
        self.events.once(&socket, Token::Ready(cookie), libc::EPOLLIN)?;
        Ok(Reply::Park(Wait { cookie, deadline, direct: server.is_alone().then_some(server.address) }))
    }

    /// Accepts from the program's listener. A placeholder stands for its guest; a spent one gives nothing.
    fn take_from_queue(&mut self, network: &mut Network, socket: &Socket, server: &Server) -> Option<PendingClient> {
        let (connection, peer) = match socket.nonblocking() {
            Ok(true) => socket.accept().ok()?,
            _ => self.alarm.within(TIMEOUT, || socket.accept()).ok()?,
        };
        self.ports.identify(server, connection, peer.as_socket()?, network.view_mut())
    }

    /// Makes the guest's socket what the kernel would have made, or else has it relayed.
    fn prepare(
        &mut self,
        network: &mut Network,
        call: &Call,
        mut guest: PendingClient,
        listening: &Listening,
        flags: i32,
    ) -> Option<PendingClient> {
        let server = &listening.server;
        guest.leave_vault();
        let obstacle = if !guest.is_switched() {
            None
        } else if call.source.max_mode() < guest.needed_mode() {
            Some(Reason::Mode)
        } else if listening.settings.barred {
            Some(Reason::SocketOption)
        } else if !guest.take_family(server.address.is_ipv6()) {
            Some(Reason::Family)
        } else {
            // An option that is too late now, such as a segment size, is no reason to lose the client's address.
            listening.settings.apply(guest.socket());
            guest.guard(network.view().labels(), network.seal_port()).err().map(|_| Reason::Unreadable)
        };
        match obstacle {
            Some(reason) => self.ports.relay(guest, reason),
            None if guest.set_nonblocking(flags & libc::SOCK_NONBLOCK != 0).is_ok() => return Some(guest),
            None => {}
        }
        None
    }

    /// The placeholder is still in the queue. It stands for the next guest if there is one, and goes otherwise.
    fn pass_bell_on(&mut self, network: &mut Network, bell: Wakeup, socket: &Socket, server: &Server) {
        let port = server.address.port();
        self.ports.admit(port, network.view_mut());
        let Some(bell) = self.ports.reuse_bell(port, bell) else { return };
        self.ports.retire(bell);
        if tcp::Info::of(socket).is_ok_and(|info| info.queued > 0)
            && let Some(guest) = self.take_from_queue(network, socket, server)
        {
            self.ports.give_back(guest);
        }
    }
}
