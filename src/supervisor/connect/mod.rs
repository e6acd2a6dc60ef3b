//! `connect`: finding out whether the call would start a connection, and carrying out the plan for it.

mod bound;
mod host;
mod pair;
mod proxy;
mod remote;
mod restore;
mod started;
mod swap;
mod switch;
mod timed;
mod tls;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bypassd_core::policy::{self, Connect, Plan, Reason, Route};
use bypassd_core::ports::Transport;
use bypassd_forward::host_ports::Loopback;
use bypassd_sys::sockaddr::{canonical, for_family};
use bypassd_sys::{procfs, selinux, tcp};
use socket2::Socket;

use super::Context;
use super::call::{Call, Reply, errno};
use super::counters::Counters;
use super::events::Events;
use super::network::{Network, Origin};
use super::parked::Wait;
use super::process::{Landlock, PendingReply, Task, Tasks};
use crate::net::switched::{Guard, Settings};
use crate::shared::access::Announced;
use crate::shared::journal::Outcome;
use crate::shared::meter::Details;
use crate::shared::peers::table::NodeRoute;
use crate::shared::peers::ticket;
use pair::Pairs;
use proxy::{Dial, Dialling, Dials};
use remote::{FirstHop, Probe, Probes, Probing};
use swap::{Shared, Swapper};
use switch::{Common, Switch, Target, inspect};
use timed::TimedConnects;
use tls::{Handshake, Handshakes};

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

impl Attempt<'_> {
    /// Whether the call is meant to block for as long as it takes.
    fn is_patient(&self) -> io::Result<bool> {
        Ok(!self.socket.nonblocking()? && self.socket.write_timeout()?.is_none())
    }

    /// Comes before a handshake on its behalf: the server must not see a connection that the program then cannot get.
    fn check_switchable(&self, network: &mut Network) -> Result<(), Stop> {
        inspect(self.call, self.task, &self.socket, &*network.defaults(self.ipv6)?).map(drop)
    }

    /// The `errno` for a server's refusal. A non-blocking program expects that later, so its socket connects to port 0 of
    /// the container, where nothing listens.
    fn refusal(&self, route: Route) -> io::Result<i32> {
        let nobody = for_family((route.source, 0).into(), self.ipv6);
        let later = self.socket.nonblocking()? && tcp::start(&self.socket, nobody).is_ok();
        Ok(if later { libc::EINPROGRESS } else { libc::ECONNREFUSED })
    }

    /// Leaves it to the kernel, and tells the filter what no packet says. The filter counts it.
    fn divert(&self, network: &Network, route: Option<Route>) -> Step {
        let announced = Announced { row: self.call.source.row(), program: procfs::program(self.call.tid).ok(), route };
        network
            .enforcement()
            .of(network.view().owner())
            .for_each(|subject| subject.announce(self.connect.to, announced));
        Reply::Continue.into()
    }
}

/// Why an attempt is not switched.
enum Stop {
    Leave(Reason),
    /// The call fails with this `errno`.
    Refuse(i32, Reason),
    Failed(io::Error),
}

impl Stop {
    /// Counts it, and gives the call's answer.
    fn reply(self, call: &Call, counters: &Counters, socket: impl FnOnce() -> io::Result<Socket>) -> Reply {
        let (reply, outcome) = match self {
            Self::Leave(reason) => (Reply::Continue, Outcome::Left(reason)),
            Self::Refuse(errno, reason) => (Reply::Fail(errno), Outcome::Refused(reason)),
            Self::Failed(error) => match (call.after(&error), error.raw_os_error()) {
                (Reply::Continue, Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => {
                    (Reply::Continue, Outcome::Left(Reason::Limit))
                }
                (Reply::Continue, _) => (Reply::Continue, Outcome::Left(Reason::Unreadable)),
                (reply, _) => return reply,
            },
        };
        counters.unswitched(call, outcome, socket);
        reply
    }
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

pub(super) fn is_unconnected_tcp(socket: &Socket) -> bool {
    tcp::is_tcp(socket) && tcp::Info::of(socket).is_ok_and(|info| info.is_unconnected())
}

/// A blocking call goes on in the kernel, which waits for the connection that we have started.
fn in_progress(blocking: bool) -> Reply {
    if blocking { Reply::Continue } else { Reply::Fail(libc::EINPROGRESS) }
}

/// What is left to do for a call once it has been decided on.
pub(crate) enum Step {
    Reply(Reply),
    Switch(Box<Switch>),
}

impl From<Reply> for Step {
    fn from(reply: Reply) -> Self {
        Self::Reply(reply)
    }
}

pub(crate) struct Connector {
    events: Arc<Events>,
    common: Arc<Common>,
    /// The SELinux label of the sockets that `pairs` has made ahead of need.
    selinux_label: Option<String>,
    probes: Probes,
    dials: Dials,
    handshakes: Handshakes,
    timed: TimedConnects,
    pairs: Pairs,
    loopback: Option<Loopback>,
}

impl Connector {
    pub(crate) fn new(
        context: &Context,
        network: &Network,
        events: Arc<Events>,
        counters: Arc<Counters>,
    ) -> io::Result<Self> {
        let (selinux_label, bound, started, probes, dials, handshakes, timed, loopback) = Default::default();
        let pairs = Pairs::new(context.inboxes().clone(), Arc::clone(&counters));
        let common = Arc::new(Common { counters, swapper: Swapper::new(network.netns_inode())?, started, bound });
        Ok(Self { events, common, selinux_label, probes, dials, handshakes, timed, loopback, pairs })
    }

    /// `resumed` is what the call has been parked for, if it has.
    pub(crate) fn connect(
        &mut self,
        call: &Call,
        resumed: Option<Wait>,
        network: &mut Network,
        tasks: &mut Tasks,
        landlock: &Landlock,
    ) -> Step {
        let decided = self.try_connect(call, resumed, network, tasks, landlock);
        decided.unwrap_or_else(|stop| stop.reply(call, &self.common.counters, || Ok(tasks.socket(call)?.1)).into())
    }

    fn try_connect(
        &mut self,
        call: &Call,
        resumed: Option<Wait>,
        network: &mut Network,
        tasks: &mut Tasks,
        landlock: &Landlock,
    ) -> Result<Step, Stop> {
        network.follow_seal(&self.common.counters)?;
        if let Some(wait) = resumed.filter(|wait| !self.is_dialling(wait.cookie)) {
            return Ok(self.timed.wait_on(&self.events, call, wait, tasks)?.into());
        }
        // A closed host socket has to be taken back first, wherever it is to connect.
        if !network.has_had_host_sockets()
            && let Some(to) = call.address()
        {
            let inside = policy::stays_inside(network.view().attachments(), canonical(to));
            inside.filter(|&why| why == Reason::Loopback || !network.has_policy()).map_or(Ok(()), Err)?;
        }
        network.under_way().wait_for(&*tasks.get(call)?, call.fd());
        let (task, mut socket) = tasks.socket(call)?;
        match network.origin(&socket) {
            Origin::Own => {}
            Origin::Switched => {
                if call.recovered && call.note().load(Relaxed) == WAS_BLOCKING {
                    socket.set_nonblocking(false)?;
                }
                let info = tcp::Info::of(&socket)?;
                if info.state == tcp::SYN_SENT && task.pending(call) == Some(PendingReply::Started) {
                    return Ok(self.timed.under_way(&self.events, call, &socket)?.into());
                }
                if !info.is_unconnected() {
                    // Connecting, connected or failed: the kernel starts no new connection on any of those.
                    return Ok(Reply::Continue.into());
                }
                socket = self.restore(call, &task, socket, network)?;
            }
            Origin::Nested if tcp::is_tcp(&socket) => return Err(Reason::NestedNamespace.into()),
            Origin::Nested | Origin::Other => return Ok(Reply::Continue.into()),
        }
        let Some(given) = is_unconnected_tcp(&socket).then(|| call.address()).flatten() else {
            return Ok(Reply::Continue.into());
        };
        let to = canonical(given);
        // The plan would say the same, but for `localhost` gathering its input would be most of the work.
        policy::by_address(to.ip()).filter(|&why| why == Reason::Loopback).map_or(Ok(()), Err)?;
        let own = tcp::local_address(&socket)?;
        let bound_address = Some(own.ip().to_canonical()).filter(|address| !address.is_unspecified());
        if own.is_ipv6() != given.is_ipv6() || bound_address.is_some_and(|address| address.is_ipv6() != to.is_ipv6()) {
            return Ok(Reply::Continue.into());
        }
        let (max_mode, restricted) = (call.source.max_mode(), !landlock.allow_connect(call.tid, to.port()));
        let hides_peer = call.source.traps().has_peer_name();
        let connect = Connect { to, bound_address, bound_port: own.port(), max_mode, restricted, hides_peer };
        self.follow_plan(Attempt { call, task: &task, socket, ipv6: own.is_ipv6(), connect }, network)
    }

    fn follow_plan(&mut self, attempt: Attempt<'_>, network: &mut Network) -> Result<Step, Stop> {
        let (call, connect) = (attempt.call, attempt.connect);
        let (probe, dial) = (self.probes.take((call.tid, connect.to)), self.dials.take((call.tid, connect.to)));
        let handshake = self.handshakes.take((call.tid, connect.to));
        let (plan, ruling) = network.plan(connect);
        // What an audit leaves to the bridge is logged there.
        if let Some(ruling) = ruling.filter(|ruling| ruling.refuses() || (plan.source().is_some() && dial.is_none())) {
            let own =
                SocketAddr::new(connect.bound_address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), connect.bound_port);
            self.common.counters.objection(Some(call), ruling, Details::new(false, [own, connect.to]));
        }
        match plan {
            Plan::Refuse(errno, Reason::Policy) => Ok(Reply::Fail(errno).into()),
            Plan::Host(route) => self.switch(attempt, route, Target::Itself, network),
            Plan::Remote(..) | Plan::HostPort(_) | Plan::Proxy(_)
                if attempt.ipv6 && connect.to.is_ipv4() && attempt.socket.only_v6()? =>
            {
                Ok(Reply::Continue.into())
            }
            Plan::HostPort(route) => {
                let loopback = self.loopback.take().map_or_else(Loopback::open, Ok)?;
                let server = self.loopback.insert(loopback).server(Transport::Tcp, connect.to.port());
                self.switch(attempt, route, Target::Loopback(server), network)
            }
            Plan::Remote(route, node) => self.dial_node(attempt, (route, &node), (probe, handshake), network),
            Plan::Pair { source, local, neighbour } => {
                self.label_sockets_for(call)?;
                let inspected = inspect(call, attempt.task, &attempt.socket, &*network.defaults(attempt.ipv6)?)?;
                let (reply, to) = (in_progress(inspected.1.is_blocking()), (source, local, &neighbour));
                self.pairs.connect(attempt, inspected, to, network, &self.common.swapper).map(|()| reply.into())
            }
            Plan::Proxy(route) => self.through_proxy(attempt, route, dial, network),
            Plan::Divert(_, route) => Ok(attempt.divert(network, route)),
            Plan::Bridge(reason) => Err(reason.into()),
            Plan::Refuse(errno, reason) => Err(Stop::Refuse(errno, reason)),
        }
    }

    /// Whether a call that is parked for this socket has not been switched yet.
    fn is_dialling(&self, cookie: u64) -> bool {
        self.probes.has(cookie) || self.dials.has(cookie) || self.handshakes.has(cookie)
    }

    /// The probe and the handshake are those that an earlier try of the call has begun.
    fn dial_node(
        &mut self,
        attempt: Attempt<'_>,
        (route, node): (Route, &NodeRoute),
        (probe, handshake): (Option<Probe>, Option<Handshake>),
        network: &mut Network,
    ) -> Result<Step, Stop> {
        let probing = if handshake.is_some() {
            Probing::Dial
        } else {
            self.probes.ask(&self.events, &attempt, route, node, probe)?
        };
        match probing {
            Probing::Dial => {}
            Probing::Tunnel => return Err(Reason::Tunnel.into()),
            Probing::Wait(reply) => return Ok(reply.into()),
            Probing::Refuse(errno, reason) => return Err(Stop::Refuse(errno, reason)),
        }
        let Some(process) = node.tls() else {
            let first_hop =
                FirstHop::new(node, ticket::Purpose::Connect, (route.source, attempt.connect.bound_port).into());
            return self.switch(attempt, route, Target::Node(first_hop), network);
        };
        if handshake.is_none() {
            attempt.check_switchable(network)?;
        }
        let handshake =
            handshake.or_else(|| Handshake::begin(&attempt, route, node, process).ok()).ok_or(Reason::Tunnel)?;
        match self.handshakes.advance(&self.events, handshake)? {
            Ok(socket) => self.switch(attempt, route, Target::Encrypted(socket, node.node), network),
            Err(reply) => Ok(reply.into()),
        }
    }

    fn through_proxy(
        &mut self,
        attempt: Attempt<'_>,
        route: Route,
        earlier: Option<Dial>,
        network: &mut Network,
    ) -> Result<Step, Stop> {
        let (call, to, enforcement) = (attempt.call, attempt.connect.to, network.enforcement());
        let subject = enforcement.sending_from(network.view().owner(), route.source).ok_or(Reason::Unreadable)?;
        self.label_sockets_for(call)?;
        if earlier.is_none() {
            attempt.check_switchable(network)?;
        }
        match self.dials.advance(&self.events, &attempt, subject, earlier)? {
            Dialling::Open(socket, proxy) => self.switch(attempt, route, Target::Proxy(socket, proxy), network),
            Dialling::Wait(reply) => Ok(reply.into()),
            Dialling::Relay => Ok(attempt.divert(network, None)),
            Dialling::Refused(why) => {
                let details = Details::new(false, [(route.source, attempt.connect.bound_port).into(), to]);
                self.common.counters.objection(Some(call), subject.proxy_refusal(to, why), details);
                Ok(Reply::Fail(attempt.refusal(route)?).into())
            }
        }
    }

    /// Gives the sockets that this thread makes from now on the SELinux label of the caller's container.
    fn label_sockets_for(&mut self, call: &Call) -> Result<(), Reason> {
        let Some(wanted) = selinux::is_enabled().then(|| call.source.selinux_label()) else { return Ok(()) };
        if !selinux::makes_sockets_as(wanted.as_deref()) {
            selinux::make_sockets_as(wanted.as_deref()).map_err(|_| Reason::Selinux)?;
        }
        if wanted != self.selinux_label {
            self.selinux_label = wanted;
            self.pairs.forget_sockets();
        }
        Ok(())
    }

    /// Gathers all that giving the call a host socket needs of the supervisor's state.
    fn switch(
        &mut self,
        Attempt { call, task, socket, ipv6, connect }: Attempt<'_>,
        route: Route,
        target: Target,
        network: &mut Network,
    ) -> Result<Step, Stop> {
        self.label_sockets_for(call)?;
        network.expect_host_socket();
        let (common, labels, defaults) =
            (Arc::clone(&self.common), network.view().labels().clone(), network.defaults(ipv6)?);
        let (guard, _running) = (Guard::new(route, network.seal_port()), network.under_way().begin(task, call.fd()));
        let switch = Switch { common, labels, defaults, socket, ipv6, connect, route, guard, target, _running };
        Ok(Step::Switch(Box::new(switch)))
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
        let own = labelled.and_then(|()| restore::replace(call, task, host, network, &self.common.swapper).ok());
        own.ok_or_else(|| errno(libc::ENOBUFS))
    }

    /// Puts a listener from `open` in the place of the program's socket. Gives whether it has.
    pub(crate) fn replace_listener(
        &mut self,
        (call, task): (&Call, &Task),
        socket: Socket,
        network: &mut Network,
        open: impl FnOnce(&Socket, &Settings, &mut Network) -> io::Result<Socket>,
    ) -> bool {
        let replace = || -> Result<(), Stop> {
            self.label_sockets_for(call)?;
            let defaults = network.defaults(tcp::local_address(&socket)?.is_ipv6())?;
            let (settings, descriptor) = inspect(call, task, &socket, &defaults)?;
            let (new, swapper) = (open(&socket, &settings, network)?, &self.common.swapper);
            new.set_nonblocking(!descriptor.is_blocking())?;
            network.expect_host_socket();
            let descriptors =
                swapper.swap(call, task, (descriptor, socket.into()), new.as_fd(), Shared::GiveBack)??;
            swapper.rewatch(&descriptors, new.as_fd());
            Ok(())
        };
        replace().is_ok()
    }

    /// Whether this `bind` would fail if the switched sockets were still the container's.
    pub(crate) fn holds_port_of(&self, call: &Call, socket: &Socket) -> bool {
        self.common.bound.lock().conflicts(socket, || call.address())
    }

    pub(crate) fn guard_stream(&mut self, call: &Call, network: &Network, tasks: &mut Tasks) -> Reply {
        self.pairs.guard_stream(call, network, tasks)
    }

    /// Resets the connections whose interrupted call has not come back, and gives when the next is due.
    pub(crate) fn expire(&self, now: Instant) -> Option<Instant> {
        self.common.started.expire(now)
    }
}
