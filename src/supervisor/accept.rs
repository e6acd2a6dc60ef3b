//! `accept` and `accept4` on a listener behind a published port.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::call::{Call, Kind, Reply};
use super::events::Token;
use super::parked::Wait;
use super::tasks::Task;
use super::{Origin, Site};
use crate::policy::{Mode, Reason};
use crate::ports::doorbell::{Bell, Guest, Server};
use crate::state::Outcome;
use crate::switched::{self, Purpose, Settings};
use crate::sys::sockaddr::for_family;
use crate::sys::tcp;

/// Reading a listener's options takes longer than the rest of an `accept`. They are kept for a tenth of the time for
/// which it has been accepting without a pause, up to this long.
const MOST_KEPT: Duration = Duration::from_millis(20);
const PAUSE: Duration = Duration::from_millis(1);
/// We accept only from a queue that is not empty. This ends the wait if something unsupervised was quicker.
const PATIENCE: Duration = Duration::from_millis(50);
/// Placeholders that one call clears away before others get a turn.
const MOST_ROUNDS: usize = 64;

/// A program's listening socket.
pub struct Listening {
    server: Server,
    settings: Settings,
    busy_since: Instant,
    fresh_until: Instant,
}

impl Site {
    pub(super) fn accept(&mut self, call: &Call, resumed: Option<Wait>) -> io::Result<Reply> {
        let flags = if call.kind == Kind::Accept4 { call.args[3] as i32 } else { 0 };
        if flags & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) != 0 {
            return Ok(Reply::Continue);
        }
        let (task, socket) = self.tasks.socket(call, &self.events)?;
        let Ok(cookie) = tcp::cookie(&socket) else { return Ok(Reply::Continue) };
        if resumed.is_some_and(|wait| wait.cookie != cookie) {
            return Ok(Reply::Fail(libc::EBADF));
        }
        let Some(listening) = self.listening(&socket, cookie)? else { return Ok(Reply::Continue) };
        let server = &listening.server;
        // Behind a firewall every client is relayed, and the kernel's own `accept` gives the socket its right owner.
        if !self.ports.has_guests(server.address.port()) && self.view.has_filters() {
            return Ok(Reply::Continue);
        }
        for _ in 0..MOST_ROUNDS {
            let info = tcp::Info::of(&socket)?;
            if info.state != tcp::LISTEN {
                return Ok(Reply::Continue);
            }
            let guest = match self.ports.take_at_once(server, info.queued) {
                None if info.queued == 0 => break,
                None => self.take_from_queue(&socket, server),
                guest => guest,
            };
            let Some(mut guest) = guest.and_then(|guest| self.prepare(call, guest, &listening, flags)) else {
                continue;
            };
            // Our copy of the listener closes before the answer, unless its queue still needs us.
            let kept = guest.take_bell().zip(Some(socket));
            let reply = self.hand_over(call, &task, guest, server, flags);
            if let Some((bell, socket)) = kept {
                self.pass_bell_on(bell, &socket, server);
            }
            return reply;
        }
        if socket.nonblocking()? {
            return Ok(Reply::Fail(libc::EAGAIN));
        }
        // Continued, the call would get the next placeholder.
        let deadline = match resumed {
            Some(wait) => wait.deadline,
            None => socket
                .read_timeout()?
                .and_then(|limit| self.parked.deadline_of(call).or(Instant::now().checked_add(limit))),
        };
        self.events.once(&socket, Token::Ready(cookie), libc::EPOLLIN)?;
        Ok(Reply::Park(Wait { cookie, deadline, direct: server.alone.then_some(server.address) }))
    }

    /// `None` unless it is a TCP socket of the container's, on a port that is published.
    fn listening(&mut self, socket: &Socket, cookie: u64) -> io::Result<Option<Rc<Listening>>> {
        let (now, known) = (Instant::now(), self.listening.as_ref().filter(|known| known.server.cookie == cookie));
        let busy_since = match known {
            Some(known) if now < known.fresh_until => return Ok(Some(Rc::clone(known))),
            Some(known) if now < known.fresh_until + PAUSE => known.busy_since,
            _ => now,
        };
        let address = switched::local_address(socket).ok().filter(|address| self.ports.may_publish(address.port()));
        let Some(address) = address.filter(|_| self.origin(socket) == Origin::Own && tcp::Info::of(socket).is_ok())
        else {
            return Ok(None);
        };
        let settings = Settings::read(socket, address.is_ipv6(), Purpose::Accept, &mut self.defaults)?;
        let shared = settings.has(libc::SOL_SOCKET, libc::SO_REUSEPORT);
        let server = Server {
            cookie,
            address,
            only_v6: address.is_ipv6() && socket.only_v6().unwrap_or(false),
            alone: !shared && !settings.barred,
            deferring: tcp::get_int(socket, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT).is_ok_and(|seconds| seconds > 0),
        };
        self.ports.meet(&server, shared);
        let fresh_until = now + ((now - busy_since) / 10).min(MOST_KEPT);
        Ok(Some(Rc::clone(self.listening.insert(Rc::new(Listening { server, settings, busy_since, fresh_until })))))
    }

    /// Accepts from the program's listener. A placeholder stands for its guest; a spent one gives nothing.
    fn take_from_queue(&mut self, socket: &Socket, server: &Server) -> Option<Guest> {
        let (connection, peer) = self.alarm.within(PATIENCE, || socket.accept()).ok()?;
        self.ports.identify(server, connection, peer.as_socket()?)
    }

    /// Makes the guest's socket what the kernel would have made, or else has it relayed.
    fn prepare(&mut self, call: &Call, mut guest: Guest, listening: &Listening, flags: i32) -> Option<Guest> {
        let server = &listening.server;
        let obstacle = if !guest.is_switched() {
            None
        } else if call.source.cap.get() < Mode::Full {
            Some(Reason::Mode)
        } else if listening.settings.barred {
            Some(Reason::SocketOption)
        } else if !guest.take_family(server.address.is_ipv6(), &self.view.addresses) {
            Some(Reason::Family)
        } else {
            // An option that is too late now, such as a segment size, is no reason to lose the client's address.
            listening.settings.apply(guest.socket());
            None
        };
        match obstacle {
            Some(reason) => self.ports.turn_away(guest, reason),
            None if guest.set_nonblocking(flags & libc::SOCK_NONBLOCK != 0).is_ok() => return Some(guest),
            None => {}
        }
        None
    }

    fn hand_over(&mut self, call: &Call, task: &Task, guest: Guest, server: &Server, flags: i32) -> io::Result<Reply> {
        let peer: SocketAddr = for_family(guest.peer, server.address.is_ipv6());
        let named = if call.args[1] == 0 { Ok(()) } else { self.give_address(call, task, peer) };
        if guest.is_switched() {
            self.expose();
        }
        let cloexec = flags & libc::SOCK_CLOEXEC != 0;
        match named.and_then(|()| call.source.listener.finish_with(call.id, guest.socket().as_fd(), cloexec)) {
            Ok(()) if guest.is_switched() => self.tally.count(call.source.row.get(), Outcome::SwitchedIn),
            Ok(()) => {}
            // The kernel, too, drops the connection if it cannot write the address.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EFAULT | libc::EINVAL)) => return Err(error),
            // A signal, or a full descriptor table: the client waits for the next call.
            Err(error) => {
                self.ports.give_back(guest);
                return Ok(Reply::Fail(error.raw_os_error().unwrap_or(libc::EMFILE)));
            }
        }
        Ok(Reply::Answered)
    }

    /// The placeholder is still in the queue. It stands for the next guest if there is one, and goes otherwise.
    fn pass_bell_on(&mut self, bell: Bell, socket: &Socket, server: &Server) {
        let port = server.address.port();

        self.ports.admit(port, &mut self.view);
        if !self.ports.reuse_bell(port, bell)
            && tcp::Info::of(socket).is_ok_and(|info| info.queued > 0)
            && let Some(guest) = self.take_from_queue(socket, server)
        {
            self.ports.give_back(guest);
        }
    }
}
