//! Giving a `connect` a socket of the host's.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use socket2::Socket;

use super::Site;
use super::call::Reply;
use super::connect::{Attempt, Stop};
use super::remote::Leg;
use super::repeats::Debt;
use super::swap::{Place, Shared};
use crate::policy::{Reason, Route};
use crate::state::Outcome;
use crate::switched::{self, Label, PinnedSocket, Purpose, Settings, Way};
use crate::sys::sockaddr::for_family;
use crate::sys::tcp;

/// In the journal's note: the host socket is non-blocking only so that we can start it.
pub const WAS_BLOCKING: u64 = 1;

pub fn make_blocking(socket: &Socket) -> io::Result<()> {
    Ok(fcntl(socket, FcntlArg::F_SETFL(OFlag::empty())).map(drop)?)
}

impl Site {
    /// All that has to be carried over from the program's socket.
    pub(super) fn inspect(&mut self, attempt: &Attempt<'_>) -> Result<(Settings, Place), Stop> {
        let purpose = if attempt.task.is_hurried() { Purpose::HurriedConnect } else { Purpose::Connect };
        let settings = Settings::read(&attempt.socket, attempt.ipv6, purpose, &mut self.defaults)?;
        let place = self.place(attempt.task, attempt.call.fd(), attempt.socket.as_fd())??;
        if settings.barred || place.flags & libc::O_ASYNC != 0 {
            return Err(Reason::SocketOption.into());
        }
        Ok((settings, place))
    }

    /// With a `leg`, the socket goes to another node's port.
    pub(super) fn switch(&mut self, attempt: Attempt<'_>, route: Route, leg: Option<&Leg>) -> Result<Reply, Stop> {
        let (settings, place) = self.inspect(&attempt)?;
        let Attempt { call, task, socket: old, ipv6, to, bound: (address, port) } = attempt;
        let timed = place.is_blocking() && settings.has(libc::SOL_SOCKET, libc::SO_SNDTIMEO);
        if self.outbound.deputy && (timed || port != 0) {
            return Ok(Reply::Pass);
        }
        let (target, way, outcome) = match leg {
            Some(leg) => (leg.node, Way::Remote(to), Outcome::RemoteOut),
            None => (to, Way::Host, Outcome::SwitchedOut),
        };
        let as_ipv4 = !ipv6 && target.is_ipv6();
        let label = Label { bound: address.is_some(), as_ipv4, ..Label::new((route.source, port).into(), false, way) };
        let new = switched::tcp_socket(ipv6 || as_ipv4).map_err(|_| Reason::Limit)?;
        let new = PinnedSocket::new(new, route.interface, label, &self.view.addresses).map_err(|_| Reason::Limit)?;
        if !settings.apply(new.socket()) {
            return Err(Reason::SocketOption.into());
        }
        let blocking = place.is_blocking();
        self.journal.slot(0).note.store(if blocking { WAS_BLOCKING } else { 0 }, Relaxed);
        self.expose();
        // Nothing is sent until the socket is in place for good, so a repeated call never connects twice.
        let swapped = self.swap(call, task, (place, old.into()), new.as_fd(), Shared::GiveBack);
        let started = matches!(swapped, Ok(Ok(_))).then(|| match leg {
            Some(leg) => leg.start(new.socket(), ipv6, &settings),
            None => tcp::start(new.socket(), for_family(to, ipv6)),
        });
        if blocking {
            make_blocking(new.socket())?;
        }
        self.rewatch(&swapped??, new.as_fd());
        if let Some(Err(error)) = started {
            let code = error.raw_os_error().unwrap_or(libc::EHOSTUNREACH);
            return Ok(self.refuse(
                call,
                code,
                if code == libc::EADDRNOTAVAIL { Reason::Limit } else { Reason::HostRoute },
            ));
        }
        self.tally.count(call.source.row.get(), outcome);
        if port != 0 {
            self.outbound.bound.note(label.address, &new, target, route.interface);
        }
        task.repeats.owe(call, Debt::Started);
        // Our copy closes before the answer: while it is open, the program's `close` would not end its epoll entries.
        if timed {
            return Ok(self.under_way(call, new.socket())?);
        }
        Ok(if blocking { Reply::Continue } else { Reply::Fail(libc::EINPROGRESS) })
    }
}
