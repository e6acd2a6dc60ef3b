//! `connect`: whether it would start a connection, and which way that takes.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

use socket2::Socket;

use super::call::{Call, Reply};

use super::parked::Wait;
use super::repeats::Debt;
use super::tasks::Task;
use super::{Origin, Site};
use crate::policy::{self, Reason, Route, Verdict};
use crate::state::Outcome;
use crate::switched;
use crate::sys::sockaddr::canonical;
use crate::sys::tcp;

/// In the note of a journal from an earlier release: its daemon had made the host socket non-blocking to start it.
const WAS_BLOCKING: u64 = 1;

/// A `connect` on an unconnected TCP socket of the container's.
pub struct Attempt<'a> {
    pub call: &'a Call,
    pub task: &'a Task,
    pub socket: Socket,
    pub ipv6: bool,
    /// Never mapped.
    pub to: SocketAddr,
    /// What the program has bound: the address, and the port or 0.
    pub bound: (Option<IpAddr>, u16),
}

/// Why an attempt is not switched.
pub enum Stop {
    Leave(Reason),
    Failed(io::Error),
}

impl From<Reason> for Stop {
    fn from(reason: Reason) -> Self {
        Self::Leave(reason)
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

pub fn route(verdict: Verdict) -> Result<Route, Reason> {
    match verdict {
        Verdict::Switch(route) => Ok(route),
        Verdict::Leave(reason) => Err(reason),
    }
}

impl Site {
    pub(super) fn connect(&mut self, call: &Call, resumed: Option<Wait>) -> io::Result<Reply> {
        if let Some(wait) = resumed.filter(|wait| !self.outbound.probes.has(wait.cookie)) {
            return self.wait_on(call, wait);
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
                    return if unheard { self.under_way(call, &socket) } else { Ok(Reply::Continue) };
                }
                socket = self.put_back(call, &task, socket)?;
            }
            Origin::Nested if switched::is_tcp(&socket) => return Ok(self.leave(call, Reason::NestedNamespace)),
            Origin::Nested | Origin::Other => return Ok(Reply::Continue),
        }
        let Some(given) = switched::is_tcp(&socket).then(|| call.address()).flatten() else {
            return Ok(Reply::Continue);
        };
        if !tcp::Info::of(&socket).is_ok_and(|info| info.is_unconnected()) {
            return Ok(Reply::Continue);
        }
        let to = canonical(given);
        // This saves the lookups, which for `localhost` would be most of the work.
        if let Some(reason) = policy::by_address(to.ip()) {
            return Ok(self.leave(call, reason));
        }
        let own = switched::local_address(&socket)?;
        let address = Some(own.ip().to_canonical()).filter(|address| !address.is_unspecified());
        if own.is_ipv6() != given.is_ipv6() || address.is_some_and(|address| address.is_ipv6() != to.is_ipv6()) {
            return Ok(Reply::Continue);
        }
        let attempt = Attempt { call, task: &task, socket, ipv6: own.is_ipv6(), to, bound: (address, own.port()) };
        match self.dispatch(attempt) {
            Ok(reply) => Ok(reply),
            Err(Stop::Leave(reason)) => Ok(self.leave(call, reason)),
            Err(Stop::Failed(error)) => Err(error),
        }
    }

    fn dispatch(&mut self, attempt: Attempt<'_>) -> Result<Reply, Stop> {
        let to = attempt.to;
        if !self.landlock_allows_connect(attempt.call, to.port()) {
            return Err(Reason::Landlock.into());
        }
        if let Some(network) = self.view.cluster_of(to.ip()) {
            return self.connect_remote(attempt, &network.id.clone());
        }
        if let Some(network) = self.view.pairing_with(to.ip()) {
            return self.connect_neighbour(attempt, &network.id.clone());
        }
        let route = route(self.view.outbound(attempt.call.source.cap.get(), to, attempt.bound.0))?;
        self.switch(attempt, route, None)
    }

    fn leave(&self, call: &Call, reason: Reason) -> Reply {
        self.tally.count(call.source.row.get(), Outcome::Left(reason));
        Reply::Continue
    }

    pub(super) fn refuse(&self, call: &Call, errno: i32, reason: Reason) -> Reply {
        self.tally.count(call.source.row.get(), Outcome::Refused(reason));
        Reply::Fail(errno)
    }
}
