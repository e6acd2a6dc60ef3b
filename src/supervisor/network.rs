//! What a supervisor knows of its container's network: the routes and rules, and whose each socket is.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use bypassd_core::policy::{Connect, Plan};
use bypassd_core::record::Record;
use bypassd_sys::{netns, tcp};
use socket2::Socket;

use super::call::errno;
use super::counters::Counters;
use super::events::{Events, Token};
use super::under_way::UnderWay;
use super::{Context, Handles, Published, Report};
use crate::net::switched::{self, Defaults, DefaultsCache, Label, Purpose, Settings, SwitchedSocket, seal};
use crate::net::view::{Scope, View};
use crate::shared::access::{Enforcement, Ruling};
use crate::shared::inbox::Neighbour;
use crate::shared::peers::table::NodeRoute;

/// Whose socket it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// Of the container's network namespace.
    Own,
    /// A host socket or the end of a pair, which we gave to the container.
    Switched,
    /// Of a namespace that a program in the container has made.
    Nested,
    /// No socket, or a host socket that the user passed in.
    Other,
}

pub(crate) struct Network {
    context: Arc<Context>,
    published: Arc<Published>,
    view: View,
    netns_inode: u64,
    defaults: DefaultsCache,
    under_way: UnderWay,
    /// The port that this namespace's sealed sockets have.
    seal_port: u16,
    /// The container may hold a switched socket that a change to the network concerns.
    has_host_sockets: bool,
    /// It may hold any, be it closed or hidden from a search.
    has_had_host_sockets: bool,
    /// The cookie of the last namespace that turned out to be a pair's.
    pair_namespace: Cell<u64>,
    /// The view's event sockets that have reported, and are not watched until it has read them.
    unwatched: Vec<usize>,
}

impl Network {
    /// `namespaces` are the container's and Podman's.
    pub(crate) fn open(namespaces: [OwnedFd; 2], handles: &Handles) -> io::Result<Self> {
        let netns_inode = nix::sys::stat::fstat(&namespaces[0])?.st_ino;
        let view = handles.context.view(namespaces)?;
        Ok(Self {
            context: Arc::clone(&handles.context),
            published: Arc::clone(&handles.published),
            netns_inode,
            under_way: UnderWay::default(),
            defaults: DefaultsCache::new(&view.namespace().enter(|| tcp::tcp_socket(false))?),
            seal_port: handles.context.seal().first_port(),
            has_host_sockets: false,
            has_had_host_sockets: false,
            pair_namespace: Cell::default(),
            unwatched: (0..view.event_sockets().count()).collect(),
            view,
        })
    }

    pub(crate) fn view(&self) -> &View {
        &self.view
    }

    pub(crate) fn view_mut(&mut self) -> &mut View {
        &mut self.view
    }

    pub(crate) fn netns_inode(&self) -> u64 {
        self.netns_inode
    }

    pub(crate) fn configure(&mut self, record: &Record) {
        self.view.configure(record, self.context.seal().problem().is_none());
    }

    /// Podman makes its rootless namespace anew when the last container leaves, as a reload does for a moment.
    pub(crate) fn follow_podman(&mut self, namespaces: [OwnedFd; 2]) -> io::Result<()> {
        if nix::sys::stat::fstat(&namespaces[1])?.st_ino != self.view.podman_inode() {
            self.view = self.context.view(namespaces)?;
            self.unwatched = (0..self.view.event_sockets().count()).collect();
            self.view.request_recheck();
        }
        Ok(())
    }

    /// The view's event socket with this index has reported. Gives the namespace that it is in.
    pub(crate) fn note_change(&mut self, index: usize) -> Scope {
        self.unwatched.push(index);
        self.view.invalidate();
        self.view.event_sockets().nth(index).map_or(Scope::Own, |socket| socket.1)
    }

    /// Watches the event sockets again once they have been read. Until then an idle container's thread sleeps
    /// through further changes.
    pub(crate) fn watch_changes(&mut self, events: &Events) {
        if self.view.take_drained() {
            let sockets: Vec<_> = self.view.event_sockets().collect();
            let watch = |index, (socket, _)| events.once(socket, Token::Change(index), libc::EPOLLIN).is_ok();
            self.unwatched.retain(|&index| sockets.get(index).is_some_and(|&socket| !watch(index, socket)));
        }
    }

    pub(crate) fn plan(&mut self, connect: Connect) -> (Plan<NodeRoute, Neighbour>, Option<Ruling>) {
        self.context.plan(&mut self.view, connect, false)
    }

    pub(crate) fn enforcement(&self) -> Arc<Enforcement> {
        self.context.enforcement().current()
    }

    /// Whether one of its networks has a policy, or a container with rules of its own.
    pub(crate) fn has_policy(&self) -> bool {
        self.enforcement().of(self.view.owner()).next().is_some()
    }

    /// See [`Context::forbids_sockets`].
    pub(crate) fn forbids_sockets(&self) -> bool {
        self.context.forbids_sockets(&self.view)
    }

    /// The options that a program has set on its socket.
    pub(crate) fn read_settings(&mut self, socket: &Socket, ipv6: bool, purpose: Purpose) -> io::Result<Settings> {
        Settings::read(socket, purpose, &*self.defaults(ipv6)?)
    }

    pub(crate) fn defaults(&mut self, ipv6: bool) -> io::Result<Arc<Defaults>> {
        self.defaults.of(ipv6)
    }

    pub(crate) fn under_way(&mut self) -> &mut UnderWay {
        &mut self.under_way
    }

    pub(crate) fn origin(&self, socket: &Socket) -> Origin {
        match tcp::namespace(socket) {
            Ok(namespace) if namespace == self.view.cookie() => Origin::Own,
            Ok(namespace) if namespace != self.view.host_cookie() => match self.is_paired(socket, namespace) {
                true => Origin::Switched,
                false => Origin::Nested,
            },
            Ok(_) if self.view.labels().is_ours(socket) => Origin::Switched,
            _ => Origin::Other,
        }
    }

    /// Whether a socket of a third namespace is one end of a pair. A guard alone could be a nested sandbox's forgery.
    fn is_paired(&self, socket: &Socket, namespace: u64) -> bool {
        let paired = self.pair_namespace.get() == namespace
            || (self.view.labels().is_ours(socket)
                && netns::is_in_pair_namespace(socket, self.view.podman_namespace()).unwrap_or(false));
        if paired {
            self.pair_namespace.set(namespace);
        }
        paired
    }

    /// The label of a switched socket, or what can be told without one.
    pub(crate) fn label_of(&self, socket: &Socket) -> Option<Label> {
        self.view.labels().read(socket).or_else(|| {
            let paired = tcp::namespace(socket).ok()? != self.view.host_cookie();
            self.view.labels().infer(socket, paired, |port| self.published.container_port(port))
        })
    }

    pub(crate) fn has_host_sockets(&self) -> bool {
        self.has_host_sockets
    }

    pub(crate) fn has_had_host_sockets(&self) -> bool {
        self.has_had_host_sockets
    }

    /// The container is about to hold a switched socket. If it is the only one, no earlier change concerns it.
    pub(crate) fn expect_host_socket(&mut self) {
        self.has_had_host_sockets = true;
        if !std::mem::replace(&mut self.has_host_sockets, true) {
            self.view.begin_recheck();
        }
    }

    /// Notes what a check of all open connections has found.
    pub(crate) fn set_has_host_sockets(&mut self, found: bool) {
        self.has_host_sockets = found;
    }

    /// Shows `each` every switched socket that the namespace's processes hold. A guarded socket of a namespace that
    /// cannot be identified counts as a pair's.
    pub(crate) fn scan_sockets(&mut self, mut each: impl FnMut(&mut Self, SwitchedSocket)) -> io::Result<()> {
        // A switch that was planned before a change must not put its socket in place after the search.
        self.under_way.wait_for_all();
        let (labels, podman) = (self.view.labels().clone(), self.view.podman_namespace().try_clone()?);
        let is_paired = |socket: &_| netns::is_in_pair_namespace(socket, &podman).unwrap_or(true);
        switched::scan_sockets(self.netns_inode, &labels, is_paired, |found| each(self, found))
    }

    /// The port to seal with, if the seal holds in this namespace.
    pub(crate) fn seal_port(&self) -> Option<u16> {
        self.view.is_sealed().then_some(self.seal_port)
    }

    /// Seals the container's sockets anew if the held port has moved. This comes before any call that could give
    /// one of them a port.
    pub(crate) fn follow_seal(&mut self, counters: &Counters) -> io::Result<()> {
        if self.context.seal().problem().is_some() {
            return Ok(());
        }
        let keep = |port, holder: Socket| counters.send(&Report::SealPort { port }, holder.as_fd());
        let port = self.context.seal().port(keep).map_err(|_| errno(libc::ENOBUFS))?;
        if port != self.seal_port {
            let renewed = self.scan_sockets(|_, found| {
                if !found.paired && seal::is_sealed(&found.socket) {
                    let _ = seal::seal(&found.socket, port);
                }
            });
            renewed.map_err(|_| errno(libc::ENOBUFS))?;
            self.seal_port = port;
        }
        Ok(())
    }
}
