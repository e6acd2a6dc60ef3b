//! What all supervisors share with each other and with the main thread.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use bypassd_core::nftables::policy::DNS_PORT;
use bypassd_core::policy::{self, Connect, Facts, Lookups, Plan, Reason, Route};
use bypassd_core::ports::Transport;
use bypassd_core::record::Attachment;
use bypassd_sys::netns::NetNs;
use bypassd_sys::selinux;

use crate::net::switched::Seal;
use crate::net::view::{Layer, RulesetCache, View};
use crate::shared::access::{Ruling, SharedEnforcement, Subject, Target};
use crate::shared::inbox::{Directory, Neighbour};
use crate::shared::meter::Meter;
use crate::shared::peers::table::{NodeRoute, Tables};

pub(crate) struct Context {
    seal: Seal,
    meter: Arc<Meter>,
    enforcement: SharedEnforcement,
    inboxes: Directory,
    peers: Tables,
    podman_rules: RulesetCache,
    running: AtomicUsize,
    /// The main thread wants to hear when a counter next moves.
    count_awaited: AtomicBool,
}

impl Context {
    pub(crate) fn new(seal: Seal, meter: Arc<Meter>) -> Self {
        let (enforcement, inboxes, peers, podman_rules, running, count_awaited) = Default::default();
        Self { seal, meter, enforcement, inboxes, peers, podman_rules, running, count_awaited }
    }

    pub(crate) fn seal(&self) -> &Seal {
        &self.seal
    }

    pub(crate) fn meter(&self) -> &Arc<Meter> {
        &self.meter
    }

    pub(crate) fn enforcement(&self) -> &SharedEnforcement {
        &self.enforcement
    }

    pub(crate) fn inboxes(&self) -> &Directory {
        &self.inboxes
    }

    pub(crate) fn peers(&self) -> &Tables {
        &self.peers
    }

    /// A new view of the container's network namespace and of Podman's.
    pub(crate) fn view(&self, [own, podman]: [OwnedFd; 2]) -> io::Result<View> {
        View::open(own, podman, self.podman_rules.clone())
    }

    /// The routes and rules of Podman's namespace alone.
    pub(crate) fn podman_layer(&self, namespace: OwnedFd) -> io::Result<Layer> {
        Layer::open(NetNs::new(namespace)?, Some(self.podman_rules.clone()))
    }

    /// The path that a `connect` in the namespace of `view` would take now, and what a policy has against it. With
    /// `explains`, there is a ruling also where a rule allows it.
    pub(crate) fn plan(
        &self,
        view: &mut View,
        connect: Connect,
        explains: bool,
    ) -> (Plan<NodeRoute, Neighbour>, Option<Ruling>) {
        let (plan, to) = (policy::plan_connect(&mut LiveLookups { context: self, view }, connect), connect.to);
        let plan = match plan {
            Plan::Remote(route, node) => {
                wants_tunnel(view, route, &node).map_or(Plan::Remote(route, node), Plan::Bridge)
            }
            plan => plan,
        };
        let enforcement = self.enforcement.current();
        if enforcement.of(view.owner()).next().is_none() {
            return (plan, None);
        }
        let source = plan.source().or_else(|| view.source_towards(to, connect.bound_address));
        let subject = source.and_then(|source| enforcement.sending_from(view.owner(), source));
        let is_lookup = |subject: Subject<'_>| subject.has_rules(false) && subject.container_names(to.ip()).is_empty();
        if to.port() == DNS_PORT && subject.is_some_and(is_lookup) {
            return (Plan::Bridge(Reason::Dns), None);
        }
        let ruling = subject.and_then(|subject| subject.outbound(Target::server(Some(Transport::Tcp), to), explains));
        let is_proxied = subject.and_then(Subject::interception).is_some_and(|found| found.proxy.is_some());
        let plan = match (plan, subject.and_then(|subject| subject.diversion(to))) {
            _ if ruling.as_ref().is_some_and(Ruling::refuses) => Plan::Refuse(libc::EACCES, Reason::Policy),
            (_, Some(Reason::Proxy)) => policy::plan_proxied(&mut LiveLookups { context: self, view }, connect),
            (Plan::Host(route), Some(why)) => Plan::Divert(why, Some(route)),
            (Plan::Bridge(why @ (Reason::PodmanNetwork | Reason::HostAddress)), _) if !is_proxied => Plan::Bridge(why),
            (_, Some(why)) => Plan::Divert(why, None),
            (plan, None) if plan.source().is_some() && self.forbids_sockets(view) => Plan::Bridge(Reason::Unsealed),
            (plan, None) => plan,
        };
        (plan, ruling)
    }

    /// Whether a policy keeps host sockets from the namespace, where they could be connected a second time.
    pub(crate) fn forbids_sockets(&self, view: &View) -> bool {
        !view.is_sealed() && self.enforcement.current().needs_seal(view.owner())
    }

    /// Has the next count of any supervisor reported, so that the main thread needs no timer while none moves.
    pub(crate) fn report_next_count(&self) {
        self.count_awaited.store(true, Relaxed);
    }

    /// Whether the caller is the one to make that report.
    pub(super) fn take_count_request(&self) -> bool {
        self.count_awaited.load(Relaxed) && self.count_awaited.swap(false, Relaxed)
    }

    /// How many supervisors there are.
    pub(super) fn running(&self) -> usize {
        self.running.load(Relaxed)
    }

    /// Counts a supervisor that starts, or one that ends.
    pub(super) fn count_running(&self, change: isize) {
        self.running.fetch_add(change as usize, Relaxed);
    }
}

/// Why a connection that could be switched takes the tunnel. A socket for TLS is made by another process and may end within
/// the host, so it can have neither a pin nor a container's SELinux label.
fn wants_tunnel(view: &mut View, route: Route, node: &NodeRoute) -> Option<Reason> {
    let lacks_tls = node.tls().is_some() && (route.pinned || selinux::is_enabled());
    let why = view.filtered_by().or((lacks_tls || node.is_unswitched()).then_some(Reason::Tunnel));
    why.filter(|_| node.has_tunnel())
}

struct LiveLookups<'a> {
    context: &'a Context,
    view: &'a mut View,
}

impl Lookups for LiveLookups<'_> {
    type Node = NodeRoute;
    type Neighbour = Neighbour;

    fn attachments(&self) -> &[Attachment] {
        self.view.attachments()
    }

    fn node(&self, network_id: &str, to: SocketAddr) -> Option<(IpAddr, NodeRoute)> {
        self.context.peers.route_to(network_id, to).map(|route| (route.node.ip(), route))
    }

    fn neighbour(&self, network_id: &str, to: SocketAddr) -> Option<Neighbour> {
        self.context.inboxes.neighbour(network_id, to)
    }

    fn facts(&mut self, to: SocketAddr, bound: Option<IpAddr>) -> Option<Facts<'_>> {
        self.view.outbound_facts(to, bound).ok()
    }

    fn remote_facts(&mut self, peer: IpAddr, node: IpAddr) -> Option<Facts<'_>> {
        self.view.peer_facts(peer, node).ok()
    }
}
