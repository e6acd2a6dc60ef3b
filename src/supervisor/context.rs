//! What all supervisors share with each other and with the main thread.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use bypassd_core::policy::{self, Connect, Facts, Lookups, Plan};
use bypassd_core::record::Attachment;
use bypassd_sys::netns::NetNs;

use crate::net::switched::Seal;
use crate::net::view::{Layer, RulesetCache, View};
use crate::shared::inbox::{Directory, Neighbour};
use crate::shared::meter::Meter;
use crate::shared::peers::table::{NodeRoute, Tables};

pub(crate) struct Context {
    seal: Seal,
    meter: Arc<Meter>,
    inboxes: Directory,
    peers: Tables,
    podman_rules: RulesetCache,
    running: AtomicUsize,
    /// The main thread wants to hear when a counter next moves.
    count_awaited: AtomicBool,
}

impl Context {
    pub(crate) fn new(seal: Seal, meter: Arc<Meter>) -> Self {
        let (inboxes, peers, podman_rules, running, count_awaited) = Default::default();
        Self { seal, meter, inboxes, peers, podman_rules, running, count_awaited }
    }

    pub(crate) fn seal(&self) -> &Seal {
        &self.seal
    }

    pub(crate) fn meter(&self) -> &Arc<Meter> {
        &self.meter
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

    /// The path that a `connect` in the namespace of `view` would take now.
    pub(crate) fn plan(&self, view: &mut View, connect: Connect) -> Plan<NodeRoute, Neighbour> {
        policy::plan_connect(&mut LiveLookups { context: self, view }, connect)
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
