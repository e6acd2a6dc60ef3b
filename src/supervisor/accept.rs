//! `accept` and `accept4` on a listener that guests may come for.

use std::io;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::Site;
use super::call::{Call, Kind, Reply};
use super::events::Token;
use super::listening::Listening;
use super::parked::Wait;
use crate::policy::Reason;
use crate::ports::doorbell::{Bell, Guest, Server};
use crate::sys::tcp;

/// We accept only from a queue that is not empty. This ends the wait if something unsupervised was quicker.
const PATIENCE: Duration = Duration::from_millis(50);
/// Placeholders that one call clears away before others get a turn.
const MOST_ROUNDS: usize = 64;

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
        if let Some(reply) = self.complete_hand_over(call, &task, cookie)? {
            return Ok(reply);
        }
        let Some(listening) = self.listening(&socket, cookie)? else { return Ok(Reply::Continue) };
        let server = &listening.server;
        // Behind a firewall only other hosts send guests, and the kernel's own `accept` gives a socket its right owner.
        if !self.ports.has_guests(server.address.port()) && !self.view.is_multinode() && self.view.has_filters() {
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
            let reply = self.hand_over(call, &task, guest, server, flags & libc::SOCK_CLOEXEC != 0);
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
        Ok(Reply::Park(Wait { cookie, deadline, direct: server.is_alone().then_some(server.address) }))
    }

    /// Accepts from the program's listener. A placeholder stands for its guest; a spent one gives nothing.
    fn take_from_queue(&mut self, socket: &Socket, server: &Server) -> Option<Guest> {
        let (connection, peer) = match socket.nonblocking() {
            Ok(true) => socket.accept().ok()?,
            _ => self.alarm.within(PATIENCE, || socket.accept()).ok()?,
        };
        self.ports.identify(server, connection, peer.as_socket()?, &mut self.view)
    }

    /// Makes the guest's socket what the kernel would have made, or else has it relayed.
    fn prepare(&mut self, call: &Call, mut guest: Guest, listening: &Listening, flags: i32) -> Option<Guest> {
        let server = &listening.server;
        guest.leave_vault();
        let obstacle = if !guest.is_switched() {
            None
        } else if call.source.cap.get() < guest.needed_mode() {
            Some(Reason::Mode)
        } else if listening.settings.barred {
            Some(Reason::SocketOption)
        } else if !guest.take_family(server.address.is_ipv6()) {
            Some(Reason::Family)
        } else {
            // An option that is too late now, such as a segment size, is no reason to lose the client's address.
            listening.settings.apply(guest.socket());
            guest.guard(&self.view.labels, self.seal_port()).err().map(|_| Reason::Unreadable)
        };
        match obstacle {
            Some(reason) => self.ports.turn_away(guest, reason),
            None if guest.set_nonblocking(flags & libc::SOCK_NONBLOCK != 0).is_ok() => return Some(guest),
            None => {}
        }
        None
    }

    /// The placeholder is still in the queue. It stands for the next guest if there is one, and goes otherwise.
    fn pass_bell_on(&mut self, bell: Bell, socket: &Socket, server: &Server) {
        let port = server.address.port();
        self.ports.admit(port, &mut self.view);
        let Some(bell) = self.ports.reuse_bell(port, bell) else { return };
        self.ports.retire(bell);
        if tcp::Info::of(socket).is_ok_and(|info| info.queued > 0)
            && let Some(guest) = self.take_from_queue(socket, server)
        {
            self.ports.give_back(guest);
        }
    }
}
