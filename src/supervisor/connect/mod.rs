//! `connect`: finding out whether the call would start a connection, and carrying out the plan for it.

mod bound;
mod host;
mod pair;
mod remote;
mod restore;
mod started;
mod swap;
mod timed;

use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bypassd_core::policy::{self, Connect, Plan, Reason, Route};
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::table::OwnTable;
use bypassd_sys::{selinux, tcp};
use socket2::Socket;

use super::Context;
use super::call::{Call, Reply, errno};
use super::counters::Counters;
use super::events::Events;
use super::network::{Network, Origin};
use super::parked::Wait;
use super::process::{Landlock, PendingReply, Task, Tasks};
use crate::net::switched::{Guard, Label, PathKind, Purpose, Settings};
use crate::shared::journal::Outcome;
use crate::shared::peers::ticket;
use bound::Bound;
use host::HostSocket;
use pair::Pairs;
use remote::{FirstHop, Probes, Probing};
use started::Started;
use swap::{Descriptor, Swapper};
use timed::TimedConnects;

/// In the note of a journal from an earlier release: its daemon had made the host socket non-blocking to start it.
const WAS_BLOCKING: u64 = 1;

/// A `connect` on an unconnected TCP socket of the container's.
struct Attempt<'a> {
    call: &'a Call,
    task: &'a Task,
    socket: Socket,
    ipv6: bool,
    connect: Connect,
}

/// Why an attempt is not switched.
enum Stop {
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

/// A blocking call goes on in the kernel, which waits for the connection that we have started.
fn in_progress(blocking: bool) -> Reply {
    if blocking { Reply::Continue } else { Reply::Fail(libc::EINPROGRESS) }
}

pub(crate) struct Connector {
    events: Rc<Events>,
    counters: Rc<Counters>,
    swapper: Swapper,
    /// It serves a connect worker, which can neither park a call nor keep a bound port.
    for_worker: bool,
    /// The SELinux label that this thread gives to new sockets.
    selinux_label: Option<String>,
    bound: Bound,
    started: Started,
    probes: Probes,
    timed: TimedConnects,
    pairs: Pairs,
}

impl Connector {
    pub(crate) fn new(
        context: &Context,
        network: &Network,
        table: Rc<OwnTable>,
        events: Rc<Events>,
        counters: Rc<Counters>,
    ) -> io::Result<Self> {
        let (swapper, pairs) = (Swapper::new(table, network.netns_inode())?, Pairs::new(context.inboxes().clone()));
        let (for_worker, selinux_label, bound, started, probes, timed) = Default::default();
        Ok(Self { events, counters, swapper, for_worker, selinux_label, bound, started, probes, timed, pairs })
    }

    /// Makes it answer [`Reply::Pass`] to the calls that only a supervisor can switch.
    pub(crate) fn for_worker(self) -> Self {
        Self { for_worker: true, ..self }
    }

    /// `resumed` is what the call has been parked for, if it has.
    pub(crate) fn connect(
        &mut self,
        call: &Call,
        resumed: Option<Wait>,
        network: &mut Network,
        tasks: &mut Tasks,
        landlock: &Landlock,
    ) -> Reply {
        let reason = match self.try_connect(call, resumed, network, tasks, landlock) {
            Ok(reply) => return reply,
            Err(Stop::Leave(reason)) => reason,
            Err(Stop::Failed(error)) => match (call.after(&error), error.raw_os_error()) {
                (Reply::Continue, Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => Reason::Limit,
                (Reply::Continue, _) => Reason::Unreadable,
                (reply, _) => return reply,
            },
        };
        self.counters.count(call, Outcome::Left(reason));
        Reply::Continue
    }

    fn try_connect(
        &mut self,
        call: &Call,
        resumed: Option<Wait>,
        network: &mut Network,
        tasks: &mut Tasks,
        landlock: &Landlock,
    ) -> Result<Reply, Stop> {
        network.follow_seal(&self.counters)?;
        if let Some(wait) = resumed.filter(|wait| !self.probes.has(wait.cookie)) {
            return Ok(self.timed.wait_on(&self.events, call, wait, tasks)?);
        }
        let (task, mut socket) = tasks.socket(call)?;
        match network.origin(&socket) {
            Origin::Own => {}
            Origin::Switched => {
                if call.recovered && task.note().load(Relaxed) == WAS_BLOCKING {
                    socket.set_nonblocking(false)?;
                }
                let info = tcp::Info::of(&socket)?;
                if !info.is_unconnected() {
                    // Connecting, connected or failed: the kernel starts no new connection on any of those.
                    let unheard = info.state == tcp::SYN_SENT && task.pending(call) == Some(PendingReply::Started);
                    return Ok(if unheard {
                        self.timed.under_way(&self.events, call, &socket)?
                    } else {
                        Reply::Continue
                    });
                }
                socket = self.restore(call, &task, socket, network)?;
            }
            Origin::Nested if tcp::is_tcp(&socket) => return Err(Reason::NestedNamespace.into()),
            Origin::Nested | Origin::Other => return Ok(Reply::Continue),
        }
        let Some(given) = tcp::is_tcp(&socket).then(|| call.address()).flatten() else {
            return Ok(Reply::Continue);
        };
        if !tcp::Info::of(&socket).is_ok_and(|info| info.is_unconnected()) {
            return Ok(Reply::Continue);
        }
        let to = canonical(given);
        // The plan would say the same, but for `localhost` gathering its input would be most of the work.
        policy::by_address(to.ip()).map_or(Ok(()), Err)?;
        let own = tcp::local_address(&socket)?;
        let bound_address = Some(own.ip().to_canonical()).filter(|address| !address.is_unspecified());
        if own.is_ipv6() != given.is_ipv6() || bound_address.is_some_and(|address| address.is_ipv6() != to.is_ipv6()) {
            return Ok(Reply::Continue);
        }
        let (max_mode, restricted) = (call.source.max_mode(), !landlock.allow_connect(call.tid, to.port()));
        let connect = Connect { to, bound_address, bound_port: own.port(), max_mode, restricted };
        self.follow_plan(Attempt { call, task: &task, socket, ipv6: own.is_ipv6(), connect }, network)
    }

    fn follow_plan(&mut self, attempt: Attempt<'_>, network: &mut Network) -> Result<Reply, Stop> {
        let (call, connect) = (attempt.call, attempt.connect);
        let probe = self.probes.take((call.tid, connect.to));
        let (errno, reason) = match network.plan(connect) {
            Plan::Host(route) => return self.switch(attempt, route, None, network),
            Plan::Remote(..) if attempt.ipv6 && connect.to.is_ipv4() && attempt.socket.only_v6()? => {
                return Ok(Reply::Continue);
            }
            Plan::Remote(route, node) => match self.probes.ask(&self.events, &attempt, route, &node, probe)? {
                Probing::Dial => {
                    let client = (route.source, connect.bound_port).into();
                    let first_hop = FirstHop::new(&node, ticket::Purpose::Connect, client);
                    return self.switch(attempt, route, Some(&first_hop), network);
                }
                Probing::Wait(reply) => return Ok(reply),
                Probing::Refuse(errno, reason) => (errno, reason),
            },
            Plan::Pair { source, local, neighbour } => {
                let inspected = self.inspect(&attempt, network)?;
                let (reply, to) = (in_progress(inspected.1.is_blocking()), (source, local, &neighbour));
                self.counters.count(call, self.pairs.connect(attempt, inspected, to, network, &mut self.swapper)?);
                return Ok(reply);
            }
            Plan::Bridge(reason) => return Err(reason.into()),
            Plan::Refuse(errno, reason) => (errno, reason),
        };
        Ok(self.refuse(call, errno, reason))
    }

    fn refuse(&self, call: &Call, errno: i32, reason: Reason) -> Reply {
        self.counters.count(call, Outcome::Refused(reason));
        Reply::Fail(errno)
    }

    /// Gives the sockets that this thread makes from now on the SELinux label of the caller's container.
    fn label_sockets_for(&mut self, call: &Call) -> Result<(), Reason> {
        let wanted = call.source.selinux_label();
        if *wanted != self.selinux_label && selinux::is_enabled() {
            selinux::make_sockets_as(wanted.as_deref()).map_err(|_| Reason::Selinux)?;
            self.selinux_label.clone_from(&wanted);
            self.pairs.forget_sockets();
        }
        Ok(())
    }

    /// All that has to be carried over from the program's socket.
    fn inspect(&mut self, attempt: &Attempt<'_>, network: &mut Network) -> Result<(Settings, Descriptor), Stop> {
        if attempt.task.epolls().is_over_allowance() {
            return Err(Reason::Limit.into());
        }
        self.label_sockets_for(attempt.call)?;
        let purpose = if attempt.task.is_high_rate() { Purpose::HighRateConnect } else { Purpose::Connect };
        let settings = network.read_settings(&attempt.socket, attempt.ipv6, purpose)?;
        let descriptor = Descriptor::of(attempt.task, attempt.call.fd(), attempt.socket.as_fd())??;
        if settings.prevents_switch || descriptor.flags() & libc::O_ASYNC != 0 {
            return Err(Reason::SocketOption.into());
        }
        Ok((settings, descriptor))
    }

    /// Gives the call a host socket. With a `first_hop`, that goes to another node's port.
    fn switch(
        &mut self,
        attempt: Attempt<'_>,
        route: Route,
        first_hop: Option<&FirstHop>,
        network: &mut Network,
    ) -> Result<Reply, Stop> {
        let (settings, descriptor) = self.inspect(&attempt, network)?;
        let Attempt { call, task, socket: old, ipv6, connect: Connect { to, bound_address, bound_port, .. } } = attempt;
        let blocking = descriptor.is_blocking();
        let timed = blocking && settings.has(libc::SOL_SOCKET, libc::SO_SNDTIMEO);
        if self.for_worker && (timed || bound_port != 0) {
            return Ok(Reply::Pass);
        }
        let (target, kind, outcome) = match first_hop {
            Some(first_hop) => (first_hop.node(), PathKind::Remote(to), Outcome::RemoteOut),
            None => (to, PathKind::Host, Outcome::SwitchedOut),
        };
        let (bound, as_ipv4) = (bound_address.is_some(), !ipv6 && target.is_ipv6());
        let label = Label { bound, as_ipv4, ..Label::new((route.source, bound_port).into(), false, kind) };
        network.expect_host_socket();
        let (guard, labels, settings) = (Guard::new(route, network.seal_port()), network.view().labels(), &settings);
        let host = HostSocket { labels, route, guard, label, settings, first_hop, to, target, ipv6, blocking };
        let new = match host.start(&mut self.swapper, &mut self.started, call, task, (descriptor, old))? {
            Ok(new) => new,
            Err(error) => {
                let code = error.raw_os_error().unwrap_or(libc::EHOSTUNREACH);
                let reason = if code == libc::EADDRNOTAVAIL { Reason::Limit } else { Reason::HostRoute };
                return Ok(self.refuse(call, code, reason));
            }
        };
        self.counters.count(call, outcome);
        if bound_port != 0 {
            self.bound.note(label.address, &new, target, guard.interface());
        }
        task.remember(call, PendingReply::Started);
        // Our copy closes before the answer: while it is open, the program's `close` would not end its epoll entries.
        Ok(if timed { self.timed.under_way(&self.events, call, &new)? } else { in_progress(blocking) })
    }

    /// Replaces a closed switched socket with one of the container's, and gives our copy of that.
    pub(crate) fn restore(
        &mut self,
        call: &Call,
        task: &Task,
        host: Socket,
        network: &mut Network,
    ) -> io::Result<Socket> {
        // Whatever goes wrong, the call must not go on with the host socket.
        let labelled = self.label_sockets_for(call).ok();
        let own = labelled.and_then(|()| restore::replace(call, task, host, network, &mut self.swapper).ok());
        own.ok_or_else(|| errno(libc::ENOBUFS))
    }

    /// Whether this `bind` would fail if the switched sockets were still the container's.
    pub(crate) fn holds_port_of(&mut self, call: &Call, socket: &Socket) -> bool {
        self.bound.conflicts(socket, || call.address())
    }

    pub(crate) fn guard_stream(&mut self, call: &Call, network: &Network, tasks: &mut Tasks) -> Reply {
        self.pairs.guard_stream(call, network, tasks)
    }

    /// Resets the connections whose interrupted call has not come back, and gives when the next is due.
    pub(crate) fn expire(&mut self, now: Instant) -> Option<Instant> {
        self.started.expire(now)
    }
}
