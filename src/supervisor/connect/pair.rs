//! `connect` to a neighbour, on a network with `local=pair` or `local=sockmap`.
//!
//! Both programs get an end of a loopback pair. A real connection over the bridge checks that the two may talk, and
//! makes the server's listener readable.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;

use bypassd_core::policy::{LOOPBACK_INTERFACE, Local, Reason};
use bypassd_core::ports::Transport;
use bypassd_sys::spares::Spares;
use bypassd_sys::tcp;
use socket2::Socket;

use super::host::make_blocking;
use super::swap::{Descriptor, Shared, Swapper};
use super::{Attempt, Stop, restore};
use crate::net::pair_namespace::{HANDSHAKE_TIMEOUT, PairNamespace};
use crate::net::sockmap::{self, SockmapClient, UnsafeCall};
use crate::net::switched::{Guard, Label, PathKind, Settings};
use crate::net::view::View;
use crate::shared::inbox::{Directory, InboxSender, Neighbour};
use crate::shared::journal::Outcome;
use crate::supervisor::call::{Call, Kind, Reply};
use crate::supervisor::counters::Counters;
use crate::supervisor::network::{Network, Origin};
use crate::supervisor::process::Tasks;

const MAX_NAMESPACES: usize = 64;
/// The pair's namespace picks the client's port, which may be taken in the container.
const TRIES: usize = 4;

/// Identifies a pair's namespace: the neighbour's namespace cookie, our address and the neighbour's.
type Key = (u64, IpAddr, IpAddr);

struct Ends {
    client: Socket,
    label: Label,
    server: Socket,
    /// A socket of the container's, bound to the client's address.
    bridge_check: Socket,
    from: SocketAddr,
}

pub(crate) struct Pairs {
    inboxes: Directory,
    counters: Arc<Counters>,
    /// The most recent comes last.
    namespaces: Vec<(Key, PairNamespace)>,
    /// Sockets of the container's, for the connections over the bridge.
    spares: Spares,
    sender: Option<InboxSender>,
    sockmap: SockmapClient,
}

impl Pairs {
    pub(crate) fn new(inboxes: Directory, counters: Arc<Counters>) -> Self {
        let (namespaces, spares, sender, sockmap) = Default::default();
        Self { inboxes, counters, namespaces, spares, sender, sockmap }
    }

    /// Drops the sockets that were made ahead of need.
    pub(crate) fn forget_sockets(&mut self) {
        (self.namespaces, self.spares) = Default::default();
    }

    /// The namespace for pairs between these two addresses, listening like the neighbour.
    fn namespace(&mut self, neighbour: &Neighbour, source: IpAddr, to: SocketAddr) -> io::Result<&mut PairNamespace> {
        let key = (neighbour.netns_cookie, source, to.ip());
        let label = neighbour.selinux_label.as_deref();
        let known = self
            .namespaces
            .iter()
            .rposition(|namespace| namespace.0 == key)
            .map(|index| self.namespaces.remove(index).1);
        let usable = known
            .and_then(|mut namespace| namespace.listen(to.port(), neighbour.ipv6, label).is_ok().then_some(namespace));
        let namespace = match usable {
            Some(namespace) => namespace,
            None => {
                // Open pairs keep their namespace alive.
                self.namespaces.retain(|namespace| namespace.0.2 != to.ip());
                if self.namespaces.len() == MAX_NAMESPACES {
                    self.namespaces.remove(0);
                }
                let mut namespace = PairNamespace::open(source, to.ip())?;
                self.counters.hear_closes_in(namespace.namespace())?;
                namespace.listen(to.port(), neighbour.ipv6, label).map(|()| namespace)?
            }
        };
        let last = self.namespaces.len();
        self.namespaces.push((key, namespace));
        Ok(&mut self.namespaces[last].1)
    }

    /// Gives the program its end of a pair, and offers the neighbour the other.
    pub(crate) fn connect(
        &mut self,
        attempt: Attempt<'_>,
        (settings, descriptor): (Settings, Descriptor),
        (source, local, neighbour): (IpAddr, Local, &Neighbour),
        network: &mut Network,
        swapper: &Swapper,
    ) -> Result<(), Stop> {
        let joining = local == Local::Sockmap && attempt.call.source.traps().stream && neighbour.guards_streams;
        let ends = self.make_ends(&attempt, &settings, neighbour, source, joining, network.view())?;
        let (Attempt { call, task, socket: old, connect, .. }, flags) = (attempt, descriptor.flags());
        if descriptor.is_blocking() {
            make_blocking(&ends.client)?;
        }
        network.expect_host_socket();
        // The server hears nothing until the client's end is in place, so a repeated call never connects twice.
        let descriptors =
            swapper.swap(call, task, (descriptor, old.into()), ends.client.as_fd(), Shared::GiveBack)??;
        // Joining is slow, so it follows the swap. Before it, frequent signals would restart the call for ever.
        let joined = joining
            && self.sockmap.join(ends.client.as_fd(), ends.server.as_fd()).is_ok()
            && network.view().labels().write(&ends.client, Label { path: PathKind::Sockmap, ..ends.label }).is_ok();
        if !self.check_bridge(&ends, neighbour, connect.to, joined) {
            // If a signal comes now, the next call finds a closed socket and starts afresh.
            tcp::disconnect(&ends.client)?;
            restore::undo_swap(call, task, (&ends.client, flags), &descriptors, network, swapper)?;
            return Err(Reason::Unproven.into());
        }
        swapper.rewatch(&descriptors, ends.client.as_fd());
        let outcome = if joined { Outcome::Joined } else { Outcome::Paired };
        self.counters.switched(call, outcome, &ends.client, [ends.from, connect.to]);
        Ok(())
    }

    fn make_ends(
        &mut self,
        attempt: &Attempt<'_>,
        settings: &Settings,
        neighbour: &Neighbour,
        source: IpAddr,
        joining: bool,
        view: &View,
    ) -> Result<Ends, Reason> {
        let to = attempt.connect.to;
        let bridge_check =
            self.spares.take(view.namespace(), Transport::Tcp, to.is_ipv6()).map_err(|_| Reason::Limit)?;
        let namespace = self.namespace(neighbour, source, to).map_err(|error| match error.raw_os_error() {
            // AppArmor lets the namespace be made, and denies the first use of a capability in it.
            Some(libc::EPERM) => Reason::UserNamespace,
            _ => Reason::Limit,
        })?;
        let label = Label {
            bound: attempt.connect.bound_address.is_some(),
            ..Label::new((source, 0).into(), false, PathKind::Pair)
        };
        for _ in 0..TRIES {
            let client = namespace.socket(attempt.ipv6).map_err(|_| Reason::Limit)?;
            let guard = Guard::pinned(LOOPBACK_INTERFACE, namespace.seal_port().filter(|_| view.is_sealed()));
            guard.pin(&client).and_then(|()| view.labels().write(&client, label)).map_err(|_| Reason::Limit)?;
            if joining {
                namespace.listener().into_iter().chain([&client]).for_each(sockmap::limit_window);
            }
            if !settings.apply(&client) {
                return Err(Reason::SocketOption);
            }
            let (from, server) = namespace.pair(&client, attempt.ipv6, to).map_err(|_| Reason::Limit)?;
            guard.finish(&client).map_err(|_| Reason::Limit)?;
            if tcp::reset_on_close(&bridge_check).and_then(|()| bridge_check.bind(&from.into())).is_ok() {
                return Ok(Ends { client, label, server, bridge_check, from });
            }
        }
        Err(Reason::Limit)
    }

    /// Offers the server its end, and gives whether the bridge lets the test connection through.
    fn check_bridge(&mut self, ends: &Ends, neighbour: &Neighbour, to: SocketAddr, joined: bool) -> bool {
        let sender = &mut self.sender;
        *sender = sender.take().or_else(|| InboxSender::new(&self.inboxes).ok());
        let offer = |sender: &InboxSender| {
            sender.offer(neighbour, ends.server.as_fd(), ends.bridge_check.as_fd(), ends.from, to, joined).ok()
        };
        let Some(offer) = sender.as_ref().and_then(offer) else { return false };
        if tcp::start(&ends.bridge_check, to).is_ok() && tcp::await_handshake(&ends.bridge_check, HANDSHAKE_TIMEOUT) {
            offer.confirm();
            return true;
        }
        let withdrawn = offer.withdraw();
        if withdrawn {
            // The neighbour's supervisor has a copy, with which the handshake would go on.
            let _ = tcp::disconnect(&ends.bridge_check);
        }
        !withdrawn
    }

    /// `splice`, `shutdown` and reads with `MSG_WAITALL`, which the kernel gets wrong on a socket that sockmap has
    /// joined. Whatever is wrong with the call's arguments is the kernel's to report.
    pub(crate) fn guard_stream(&mut self, call: &Call, network: &Network, tasks: &mut Tasks) -> Reply {
        let unsafe_call = match call.kind {
            Kind::Splice => UnsafeCall::Splice,
            Kind::Shutdown => UnsafeCall::Shutdown,
            // `socketcall` brings every read here.
            Kind::Receive { flags } if call.args[flags] & libc::MSG_WAITALL as u64 != 0 => UnsafeCall::WaitAll,
            _ => return Reply::Continue,
        };
        let Ok((_, socket)) = tasks.socket(call) else { return Reply::Continue };
        // A join whose answer came too late leaves the label of a plain pair.
        let is_pair = |label: Label| label.path.is_pair();
        if network.origin(&socket) != Origin::Switched || !network.label_of(&socket).is_some_and(is_pair) {
            return Reply::Continue;
        }
        match self.sockmap.prepare_for(unsafe_call, socket.as_fd()) {
            Ok(()) => Reply::Continue,
            Err(errno) => Reply::Fail(errno as i32),
        }
    }
}
