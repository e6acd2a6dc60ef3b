//! Carrying out the plan to give a `connect` a host socket. This is most of a supervisor's work, and it needs none of
//! its state, so receivers do it side by side.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use bypassd_core::policy::{Connect, Reason, Route};
use parking_lot::Mutex;
use socket2::Socket;

use super::bound::Bound;
use super::host::HostSocket;
use super::remote::FirstHop;
use super::started::Started;
use super::swap::{Descriptor, Swapper};
use super::{Stop, in_progress};
use crate::net::switched::{Defaults, Guard, Label, Labels, PathKind, Purpose, Settings};
use crate::shared::journal::Outcome;
use crate::supervisor::call::{Call, Reply};
use crate::supervisor::counters::Counters;
use crate::supervisor::process::{PendingReply, Task};
use crate::supervisor::under_way::Running;

/// What all of a supervisor's switches share.
pub(super) struct Common {
    pub(super) counters: Arc<Counters>,
    pub(super) swapper: Swapper,
    pub(super) started: Started,
    pub(super) bound: Mutex<Bound>,
}

/// All that has to be carried over from the program's socket.
pub(super) fn inspect(
    call: &Call,
    task: &Task,
    socket: &Socket,
    defaults: &Defaults,
) -> Result<(Settings, Descriptor), Stop> {
    if task.epolls().is_over_allowance() {
        return Err(Reason::Limit.into());
    }
    let settings = Settings::read(socket, Purpose::Replace, defaults)?;
    let descriptor = Descriptor::of(task, call.fd(), socket.as_fd())??;
    if settings.prevents_switch || descriptor.flags() & libc::O_ASYNC != 0 {
        return Err(Reason::SocketOption.into());
    }
    Ok((settings, descriptor))
}

/// Where a host socket goes.
pub(super) enum Target {
    /// To the program's destination.
    Itself,
    Node(FirstHop),
    Loopback(SocketAddr),
    /// This one is connected already, through the proxy at this address.
    Proxy(Socket, SocketAddr),
    /// So is this one, to the node at this address.
    Encrypted(Socket, SocketAddr),
}

/// One switch that has been decided on.
pub(crate) struct Switch {
    pub(super) common: Arc<Common>,
    pub(super) labels: Labels,
    pub(super) defaults: Arc<Defaults>,
    /// Our copy of the program's socket.
    pub(super) socket: Socket,
    pub(super) ipv6: bool,
    pub(super) connect: Connect,
    pub(super) route: Route,
    pub(super) guard: Guard,
    pub(super) target: Target,
    pub(super) _running: Running,
}

impl Switch {
    /// `None` for a blocking call with a time limit. Handled again, that finds its connection under way, and is parked.
    pub(crate) fn run(self, call: &Call, task: &Task) -> Option<Reply> {
        let counters = Arc::clone(&self.common.counters);
        self.try_run(call, task)
            .unwrap_or_else(|stop| Some(stop.reply(call, &counters, || Ok(task.file(call.fd())?.into()))))
    }

    fn try_run(self, call: &Call, task: &Task) -> Result<Option<Reply>, Stop> {
        let Self { ref common, ref labels, ipv6, route, guard, .. } = self;
        let Connect { to, bound_address, bound_port, .. } = self.connect;
        let (settings, descriptor) = inspect(call, task, &self.socket, &self.defaults)?;
        let (target, first_hop, kind, outcome) = match &self.target {
            Target::Itself => (to, None, PathKind::Host, Outcome::SwitchedOut),
            Target::Node(first_hop) => (first_hop.node(), Some(first_hop), PathKind::Remote(to), Outcome::RemoteOut),
            &Target::Loopback(server) => (server, None, PathKind::HostPort(to), Outcome::SwitchedOut),
            &Target::Encrypted(_, node) => (node, None, PathKind::Remote(to), Outcome::RemoteOut),
            &Target::Proxy(_, proxy) => (proxy, None, PathKind::Proxy(to), Outcome::Proxied),
        };
        let (bound, as_ipv4) = (bound_address.is_some(), !ipv6 && target.is_ipv6());
        let label = Label { bound, as_ipv4, ..Label::new((route.source, bound_port).into(), false, kind) };
        let (settings, blocking) = (&settings, descriptor.is_blocking());
        let host = HostSocket { labels, route, guard, label, settings, first_hop, to, target, ipv6, blocking };
        if let Target::Proxy(socket, _) | Target::Encrypted(socket, _) = &self.target {
            labels.write(socket, label)?;
            common.started.keep(call, to, socket.try_clone()?);
        }
        // Our copy closes before the answer: while it is open, the program's `close` would not end its epoll entries.
        let new =
            host.start(&common.swapper, &common.started, call, task, (descriptor, self.socket))?.map_err(|error| {
                let code = error.raw_os_error().unwrap_or(libc::EHOSTUNREACH);
                Stop::Refuse(code, if code == libc::EADDRNOTAVAIL { Reason::Limit } else { Reason::HostRoute })
            })?;
        common.counters.switched(call, outcome, &new, [label.address, to]);
        if bound_port != 0 {
            common.bound.lock().note(label.address, &new, target, guard.interface());
        }
        task.remember(call, PendingReply::Started);
        let is_timed = blocking && settings.has(libc::SOL_SOCKET, libc::SO_SNDTIMEO);
        Ok((!is_timed).then(|| in_progress(blocking)))
    }
}
