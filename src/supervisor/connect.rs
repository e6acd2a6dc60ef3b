//! `connect`.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use socket2::Socket;

use super::call::{Call, Reply};
use super::events::Token;
use super::parked::Wait;
use super::repeats::Debt;
use super::swap::Shared;
use super::tasks::Task;
use super::{Origin, Site};
use crate::policy::{self, Reason, Route, Verdict};
use crate::state::Outcome;
use crate::switched::{self, Label, PinnedSocket, Purpose, Settings, Way};
use crate::sys::sockaddr::canonical;
use crate::sys::tcp;

/// In the journal's note: the host socket is non-blocking only so that we can start it.
const WAS_BLOCKING: u64 = 1;

impl Site {
    pub(super) fn connect(&mut self, call: &Call, resumed: Option<Wait>) -> io::Result<Reply> {
        if let Some(wait) = resumed {
            let overdue = wait.deadline.is_some_and(|deadline| deadline <= Instant::now());
            return Ok(if overdue { Reply::Fail(libc::EINPROGRESS) } else { Reply::Continue });
        }
        let (task, mut socket) = self.tasks.socket(call, &self.events)?;

        match self.origin(&socket) {
            Origin::Own => {}
            Origin::Switched => {
                let note = self.journal.slot(0).note.load(Relaxed);
                if call.recovered && note == WAS_BLOCKING {
                    socket.set_nonblocking(false)?;
                }
                let info = tcp::Info::of(&socket)?;
                if !info.is_unconnected() {
                    // Connecting, connected or failed: the kernel starts no new connection on any of those.
                    let unheard = info.state == tcp::SYN_SENT && task.repeats.debt(call, note) == Some(Debt::Started);
                    return if unheard { self.under_way(&socket) } else { Ok(Reply::Continue) };
                }
                socket = self.put_back(call, &task, socket)?;
            }
            Origin::Nested if switched::is_tcp(&socket) => return Ok(self.leave(call, Reason::NestedNamespace)),
            Origin::Nested | Origin::Other => return Ok(Reply::Continue),
        }
        let Some(to) = switched::is_tcp(&socket).then(|| call.address()).flatten() else { return Ok(Reply::Continue) };
        if !tcp::Info::of(&socket).is_ok_and(|info| info.is_unconnected()) {
            return Ok(Reply::Continue);
        }
        if let Some(reason) = policy::by_address(to.ip().to_canonical()) {
            return Ok(self.leave(call, reason));
        }
        let own = switched::local_address(&socket)?;
        let bound = Some(own.ip().to_canonical()).filter(|address| !address.is_unspecified());
        if own.is_ipv6() != to.is_ipv6() || bound.is_some_and(|bound| bound.is_ipv6() != canonical(to).is_ipv6()) {
            return Ok(Reply::Continue);
        }
        let switched = match self.view.outbound(call.source.cap.get(), canonical(to), bound) {
            Verdict::Switch(route) => self.switch(call, &task, socket, (own, to), route)?,
            Verdict::Leave(reason) => Err(reason),
        };
        Ok(switched.unwrap_or_else(|reason| self.leave(call, reason)))
    }

    fn leave(&self, call: &Call, reason: Reason) -> Reply {
        self.tally.count(call.source.row.get(), Outcome::Left(reason));
        Reply::Continue
    }

    /// The first answer for a connection that we have started. The kernel does the waiting, unless there is a time
    /// limit: it would end that with `EALREADY`.
    fn under_way(&self, socket: &Socket) -> io::Result<Reply> {
        if socket.nonblocking()? {
            return Ok(Reply::Fail(libc::EINPROGRESS));
        }
        let Some(limit) = socket.write_timeout()? else { return Ok(Reply::Continue) };
        let cookie = tcp::cookie(socket)?;
        self.events.once(socket, Token::Ready(cookie), libc::EPOLLOUT)?;
        Ok(Reply::Park(Wait { cookie, deadline: Instant::now().checked_add(limit), direct: None }))
    }

    fn switch(
        &mut self,
        call: &Call,
        task: &Task,
        old: Socket,
        (own, to): (SocketAddr, SocketAddr),
        route: Route,
    ) -> io::Result<Result<Reply, Reason>> {
        let purpose = if task.is_hurried() { Purpose::HurriedConnect } else { Purpose::Connect };
        let settings = Settings::read(&old, own.is_ipv6(), purpose, &mut self.defaults)?;
        let place = match self.place(task, call.fd(), old.as_fd())? {
            Ok(place) if settings.barred || place.flags & libc::O_ASYNC != 0 => return Ok(Err(Reason::SocketOption)),
            Ok(place) => place,
            Err(reason) => return Ok(Err(reason)),
        };
        let bound = !own.ip().to_canonical().is_unspecified();
        let label = Label { bound, ..Label::new((route.source, own.port()).into(), false, Way::Host) };
        let Ok(Ok(new)) = switched::tcp_socket(own.is_ipv6())
            .map(|new| PinnedSocket::new(new, route.interface, label, &self.view.addresses))
        else {
            return Ok(Err(Reason::Limit));
        };
        if !settings.apply(new.socket()) {
            return Ok(Err(Reason::SocketOption));
        }
        let blocking = place.flags & libc::O_NONBLOCK == 0;
        self.journal.slot(0).note.store(if blocking { WAS_BLOCKING } else { 0 }, Relaxed);
        self.expose();
        // Nothing is sent until the socket is in place for good, so a repeated call never connects twice.
        let swapped = self.swap(call, task, (place, old.into()), new.as_fd(), Shared::GiveBack);
        let started = matches!(swapped, Ok(Ok(_))).then(|| new.socket().connect(&to.into()));
        if blocking {
            fcntl(new.socket(), FcntlArg::F_SETFL(OFlag::empty()))?;
        }
        match swapped? {
            Ok(places) => self.rewatch(&places, new.as_fd()),
            Err(reason) => return Ok(Err(reason)),
        }
        let code = started.and_then(Result::err).and_then(|error| error.raw_os_error()).unwrap_or(libc::EINPROGRESS);
        if code != libc::EINPROGRESS {
            let reason = if code == libc::EADDRNOTAVAIL { Reason::Limit } else { Reason::HostRoute };
            self.tally.count(call.source.row.get(), Outcome::Refused(reason));
            return Ok(Ok(Reply::Fail(code)));
        }
        self.tally.count(call.source.row.get(), Outcome::SwitchedOut);
        if own.port() != 0 {
            self.outbound.bound.note(label.address, &new, canonical(to), route.interface);
        }
        task.repeats.owe(call, Debt::Started);
        // Our copy closes before the answer: while it is open, the program's `close` would not end its epoll entries.
        match (blocking, settings.has(libc::SOL_SOCKET, libc::SO_SNDTIMEO)) {
            (true, true) => self.under_way(new.socket()).map(Ok),
            (true, false) => Ok(Ok(Reply::Continue)),
            (false, _) => Ok(Ok(Reply::Fail(libc::EINPROGRESS))),
        }
    }
}
