//! Giving a `connect` a socket of the host's.
//!
//! A socket can be sealed only once it has started to connect, so it connects first and enters the container last.
//! But only replacing the program's socket shows whether another process holds that too, in which case it has to be
//! given back. So that no server sees a connection for nothing, a socket that reaches nothing goes in first, until
//! the thread has shown that it shares none.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Instant;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use socket2::Socket;

use super::Site;
use super::call::{Call, Reply};
use super::connect::{Attempt, Stop};
use super::remote::Leg;
use super::repeats::Debt;
use super::swap::{Place, Shared};
use super::tasks::Task;
use crate::policy::{Reason, Route};
use crate::state::Outcome;
use crate::switched::{self, Guard, Label, Purpose, Settings, Way};
use crate::sys::sockaddr::for_family;
use crate::sys::tcp;

pub fn make_blocking(socket: &Socket) -> io::Result<()> {
    Ok(fcntl(socket, FcntlArg::F_SETFL(OFlag::empty())).map(drop)?)
}

/// How one host socket is to be made and started.
struct Plan<'a> {
    route: Route,
    guard: Guard,
    label: Label,
    settings: &'a Settings,
    leg: Option<&'a Leg>,
    /// Where it really goes.
    target: SocketAddr,
    ipv6: bool,
    blocking: bool,
}

impl Plan<'_> {
    /// Applies the user's choice of a source address and of a packet size.
    fn shape(&self, socket: &Socket) -> io::Result<()> {
        if let Some(from) = self.route.from {
            // A port from `bind` would outlast a disconnect, and with it the seal would not hold.
            let no_port = |value| tcp::set_int(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, value);
            no_port(1).and_then(|()| socket.bind(&for_family((from, 0).into(), self.ipv6).into()))?;
            no_port(self.settings.has(libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT).into())?;
        }
        let Some(mtu) = self.route.mtu else { return Ok(()) };
        let is_smaller = || socket.tcp_mss().is_ok_and(|size| size + 60 <= mtu.into());
        match self.settings.has(libc::IPPROTO_TCP, libc::TCP_MAXSEG) && is_smaller() {
            true => Ok(()),
            false => tcp::limit_segments(socket, mtu, self.target.is_ipv6()),
        }
    }

    fn start(&self, socket: &Socket) -> io::Result<()> {
        match self.leg {
            Some(leg) => leg.start(socket, self.ipv6, self.settings),
            None => tcp::start(socket, for_family(self.target, self.ipv6)),
        }
    }

    /// The last step before a socket may enter the container.
    fn finish(&self, socket: &Socket, guard: Guard) -> io::Result<()> {
        guard.finish(socket).and_then(|()| if self.blocking { make_blocking(socket) } else { Ok(()) })
    }
}

impl Site {
    /// All that has to be carried over from the program's socket.
    pub(super) fn inspect(&mut self, attempt: &Attempt<'_>) -> Result<(Settings, Place), Stop> {
        if self.tasks.epolls(attempt.task).borrow().searches.is_used_up(Instant::now) {
            return Err(Reason::Limit.into());
        }
        self.label_sockets_for(attempt.call)?;
        let purpose = if attempt.task.is_hurried() { Purpose::HurriedConnect } else { Purpose::Connect };
        let settings = Settings::read(&attempt.socket, attempt.ipv6, purpose, &mut self.defaults)?;
        let place = self.place(attempt.task, attempt.call.fd(), attempt.socket.as_fd())??;
        if settings.barred || place.flags & libc::O_ASYNC != 0 {
            return Err(Reason::SocketOption.into());
        }
        Ok((settings, place))
    }

    /// A new socket with the plan's label and options, and the guard's pin.
    fn host_socket(&self, plan: &Plan<'_>, guard: Guard) -> Result<Socket, Reason> {
        let socket = switched::tcp_socket(plan.ipv6 || plan.label.as_ipv4).map_err(|_| Reason::Limit)?;
        guard.pin(&socket).and_then(|()| self.view.labels.write(&socket, plan.label)).map_err(|_| Reason::Limit)?;
        if plan.settings.apply(&socket) { Ok(socket) } else { Err(Reason::SocketOption) }
    }

    /// With a `leg`, the socket goes to another node's port.
    pub(super) fn switch(&mut self, attempt: Attempt<'_>, route: Route, leg: Option<&Leg>) -> Result<Reply, Stop> {
        let (settings, place) = self.inspect(&attempt)?;
        let Attempt { call, task, socket: old, ipv6, to, bound: (address, port) } = attempt;
        let blocking = place.is_blocking();
        let timed = blocking && settings.has(libc::SOL_SOCKET, libc::SO_SNDTIMEO);
        if self.outbound.deputy && (timed || port != 0) {
            return Ok(Reply::Pass);
        }
        let (target, way, outcome) = match leg {
            Some(leg) => (leg.node, Way::Remote(to), Outcome::RemoteOut),
            None => (to, Way::Host, Outcome::SwitchedOut),
        };
        let as_ipv4 = !ipv6 && target.is_ipv6();
        let label = Label { bound: address.is_some(), as_ipv4, ..Label::new((route.source, port).into(), false, way) };
        let guard = Guard::new(route, self.seal_port());
        let plan = Plan { route, guard, label, settings: &settings, leg, target, ipv6, blocking };
        let new = match self.start_in_place(call, task, &plan, to, (place, old))? {
            Ok(new) => new,
            Err(error) => {
                let code = error.raw_os_error().unwrap_or(libc::EHOSTUNREACH);
                let reason = if code == libc::EADDRNOTAVAIL { Reason::Limit } else { Reason::HostRoute };
                return Ok(self.refuse(call, code, reason));
            }
        };
        self.tally.count(call.source.row.get(), outcome);
        if port != 0 {
            self.outbound.bound.note(label.address, &new, target, guard.interface());
        }
        task.repeats.owe(call, Debt::Started);
        // Our copy closes before the answer: while it is open, the program's `close` would not end its epoll entries.
        if timed {
            return Ok(self.under_way(call, &new)?);
        }
        Ok(if blocking { Reply::Continue } else { Reply::Fail(libc::EINPROGRESS) })
    }

    /// Starts the connection, and puts it in the place of the program's socket. The inner error is that of `connect`.
    fn start_in_place(
        &mut self,
        call: &Call,
        task: &Task,
        plan: &Plan<'_>,
        to: SocketAddr,
        (place, old): (Place, Socket),
    ) -> Result<io::Result<Socket>, Stop> {
        self.expose();
        let new = match self.outbound.started.take(call, to) {
            Some(earlier) => {
                // After `EINTR`, the program may have made the call again with a new socket.
                plan.settings.apply(&earlier);
                earlier.set_nonblocking(!plan.blocking).and_then(|()| plan.guard.apply(&earlier)).map(|()| earlier)?
            }
            None => {
                let new = self.host_socket(plan, plan.guard)?;
                plan.shape(&new).map_err(|_| Reason::HostRoute)?;
                if task.may_share() {
                    return self.start_behind_stand_in(call, task, plan, to, (place, old), new);
                }
                if let Err(error) = plan.start(&new) {
                    return Ok(Err(error));
                }
                plan.finish(&new, plan.guard).map(|()| new)?
            }
        };
        match self.swap(call, task, (place, old.into()), new.as_fd(), Shared::GiveBack) {
            Ok(Ok(places)) => {
                self.rewatch(&places, new.as_fd());
                Ok(Ok(new))
            }
            Ok(Err(reason)) => {
                task.note_swap(true);
                tcp::reset(new);
                Err(reason.into())
            }
            Err(error) => {
                match task.displaced.take() {
                    // The swap was half done. At the next call, a closed socket makes way for the displaced one.
                    displaced @ Some(_) => {
                        task.displaced.set(displaced);
                        tcp::disconnect(&new)?;
                    }
                    None if !call.is_waiting() => self.outbound.started.keep(call, to, new),
                    None => {}
                }
                Err(error.into())
            }
        }
    }

    fn start_behind_stand_in(
        &mut self,
        call: &Call,
        task: &Task,
        plan: &Plan<'_>,
        to: SocketAddr,
        (place, old): (Place, Socket),
        new: Socket,
    ) -> Result<io::Result<Socket>, Stop> {
        let stand_in = self.host_socket(plan, Guard::DEAD)?;
        plan.finish(&stand_in, Guard::DEAD)?;
        let swapped = self.swap(call, task, (place, old.into()), stand_in.as_fd(), Shared::GiveBack)?;
        task.note_swap(swapped.is_err());
        let places = swapped?;
        if let Err(error) = plan.start(&new).and_then(|()| plan.finish(&new, plan.guard)) {
            self.rewatch(&places, stand_in.as_fd());
            return Ok(Err(error));
        }
        // The caller's own descriptor comes last: while it holds the stand-in, a repeated call starts afresh.
        if let Err(error) = places.iter().rev().try_for_each(|place| place.fill(call, new.as_fd())) {
            self.rewatch(&places, stand_in.as_fd());
            self.outbound.started.keep(call, to, new);
            return Err(error.into());
        }
        self.rewatch(&places, new.as_fd());
        Ok(Ok(new))
    }
}
