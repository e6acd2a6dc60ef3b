//! What this node knows of one cluster: its own membership and containers, and the other nodes. The methods that change
//! it also update what is derived from it: the saved files, the supervisors' table, the node port and the status.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bypassd_sys::lock;
use bypassd_tunnel::keys::PrivateKeys;
use socket2::Socket;
use tokio::sync::mpsc;
use tracing::{info, warn};

use super::Signals;
use super::containers::{ContainerRecord, LocalContainers};
use super::reach::Reach;
use crate::cluster::Handles;
use crate::cluster::consul::store::ConsulStore;
use crate::cluster::error::{Error, Result};
use crate::cluster::port::replay::{self, UsedTickets};
use crate::cluster::port::{self, HandlerConfig, NodePort, SharedConfig, TicketHandler};
use crate::cluster::saved::{KnownPeer, Membership};
use crate::cluster::status::Report;
use crate::shared::peers::node::{Container, FORMAT, Health, Node};
use crate::shared::peers::table::{NodeRoute, Table};
use crate::shared::peers::ticket::{Key, Signer, Ticket};
use crate::shared::peers::{Id, Peer, RecentAddresses};

pub(crate) struct State {
    membership: Membership,
    signer: Arc<Signer>,
    /// This node's record, as Consul should have it.
    own: Arc<Peer>,
    containers: LocalContainers,
    peers: BTreeMap<Id, KnownPeer>,
    recent: RecentAddresses,
    reach: Reach,
    /// How the latest session with Consul has started or failed. `None` before the first.
    session: Option<Result<()>>,
    catalog_error: Option<Error>,
    tunnel_error: Option<String>,
    /// The first release has saved the membership, and its containers have not been given routes to the tunnel yet.
    pub(crate) lacks_routes: bool,
    port: Option<NodePort>,
    port_config: SharedConfig,
    handles: Handles,
    signals: Arc<Signals>,
    notices: mpsc::Sender<Ticket>,
}

fn keys(membership: &Membership) -> Vec<Key> {
    membership.secrets.iter().map(|secret| Key::new(&secret.0)).collect()
}

fn renewed(signer: &Signer, membership: &Membership, handles: &Handles) -> Arc<Signer> {
    let own = membership.keys_known.then(|| PrivateKeys::new(&membership.seed.0));
    let tls = membership.encrypt.then(|| handles.paths.tunnel_socket(&membership.id.to_string()));
    Arc::new(signer.with_keys(keys(membership), own, tls))
}

fn own_record(membership: &Membership, boot: u64, signer: &Signer, containers: Vec<Container>) -> Arc<Peer> {
    let (name, address, subnets) = (membership.name.clone(), membership.address, membership.subnets.clone());
    let (key, keys) = (signer.keys()[0].id(), Some(PrivateKeys::new(&membership.seed.0).public));
    let node = Node { format: FORMAT, name, address, subnets, boot, key, keys, containers };
    Arc::new(Peer::new(membership.id, node.truncate_to_limits(), Health::Up))
}

impl State {
    pub(crate) fn new(
        mut membership: Membership,
        handles: Handles,
        signals: Arc<Signals>,
        notices: mpsc::Sender<Ticket>,
    ) -> io::Result<Self> {
        // The clock makes the run number grow even if the file could not be written, or has come back from a backup.
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64);
        membership.run = now.max(membership.run + 1);
        let boot = replay::boot_number(&replay::directory(&handles.paths, membership.id), membership.run)?;
        let signer = renewed(&Signer::new(membership.id, membership.run, Vec::new()), &membership, &handles);
        Ok(Self {
            own: own_record(&membership, boot, &signer, Vec::new()),
            containers: LocalContainers::default(),
            peers: membership.load_peers(),
            recent: RecentAddresses::default(),
            reach: Reach::default(),
            session: None,
            catalog_error: None,
            tunnel_error: None,
            lacks_routes: !membership.keys_known,
            port: None,
            port_config: SharedConfig::default(),
            membership,
            signer,
            handles,
            signals,
            notices,
        })
    }

    pub(crate) fn membership(&self) -> &Membership {
        &self.membership
    }

    pub(crate) fn own(&self) -> Arc<Peer> {
        Arc::clone(&self.own)
    }

    pub(crate) fn containers(&self) -> &LocalContainers {
        &self.containers
    }

    pub(crate) fn peers(&self) -> &BTreeMap<Id, KnownPeer> {
        &self.peers
    }

    pub(crate) fn live_peers(&self) -> impl Iterator<Item = &Arc<Peer>> {
        self.peers.values().map(|known| &known.peer).filter(|peer| peer.is_live())
    }

    pub(crate) fn route_to(&self, peer: &Arc<Peer>, server: SocketAddr, container: Option<Id>) -> NodeRoute {
        NodeRoute::new(&self.signer, peer, server, container)
    }

    pub(crate) fn has_lease_conflict(&self) -> bool {
        matches!(self.session, Some(Err(Error::LeaseConflict(_))))
    }

    /// Changes the membership and saves it. The change takes effect even if it cannot be saved.
    pub(crate) fn try_update(&mut self, edit: impl FnOnce(&mut Membership)) -> io::Result<()> {
        let before = self.membership.clone();
        edit(&mut self.membership);
        if self.membership == before {
            return Ok(());
        }
        self.signer = renewed(&self.signer, &self.membership, &self.handles);
        self.rebuild_own();
        self.membership.save()
    }

    pub(crate) fn update(&mut self, edit: impl FnOnce(&mut Membership)) {
        let saved = self.try_update(edit);
        self.warn_if_unsaved(saved);
    }

    pub(crate) fn note_keys_known(&mut self) {
        if !self.membership.keys_known {
            self.update(|membership| membership.keys_known = true);
        }
    }

    pub(crate) fn set_tunnel_error(&mut self, error: Option<String>) {
        if self.tunnel_error != error {
            error
                .as_ref()
                .inspect(|error| warn!("network {}: its tunnel does not work: {error}", self.membership.network));
            self.tunnel_error = error;
            self.publish();
        }
    }

    pub(crate) fn has_session(&self) -> bool {
        self.session == Some(Ok(()))
    }

    /// A file that cannot be written matters only if the daemon restarts while Consul is down.
    pub(crate) fn warn_if_unsaved(&self, saved: io::Result<()>) {
        if let Err(error) = saved {
            warn!("network {}: a change will not outlive a restart: {error}", self.membership.network);
        }
    }

    /// Reads the token and certificate files again, and makes a Consul client with them.
    pub(crate) fn open_store(&mut self) -> Result<ConsulStore> {
        let mut access = self.membership.access.clone();
        access.refresh().map_err(Error::Other)?;
        self.update(|membership| membership.access = access.clone());
        ConsulStore::open(access, &self.membership.network)
    }

    /// Opens the node port unless it is open. `stored` is the socket that an earlier daemon has left with systemd.
    pub(crate) fn open_port(&mut self, stored: Option<Socket>) -> io::Result<()> {
        if self.port.is_some() {
            return Ok(());
        }
        self.configure_port();
        let Membership { id, advertise, address, .. } = self.membership;
        let (given, is_new) = (advertise.map_or(0, |given| given.port()), stored.is_none());
        let listener = stored.map_or_else(|| port::listen(given, address.port()), Ok)?;
        let used = UsedTickets::new(replay::directory(&self.handles.paths, id));
        let handler =
            TicketHandler::new(id, self.own.node.boot, Arc::clone(&self.port_config), used, self.notices.clone());
        let port = NodePort::serve(&self.handles.inboxes, listener, handler)?;
        let number = port.number()?;
        if is_new {
            port.store(id);
        }
        self.port = Some(port);
        self.update(|membership| membership.address.set_port(number));
        Ok(())
    }

    /// Stops serving the node port, and leaves it open for the next daemon.
    pub(crate) fn pause_port(&mut self) {
        self.port = None;
    }

    /// Closes the node port and removes the supervisors' table, so that no new connection crosses in either direction.
    pub(crate) fn close(&mut self) {
        if let Some(port) = self.port.take() {
            port.close(self.membership.id);
        }
        self.handles.tables.install(&self.membership.network_id, None);
        self.handles.status.set(&self.membership.network_id, None);
    }

    fn configure_port(&self) {
        let senders = self.peers.iter().map(|(&id, known)| (id, Arc::clone(&known.peer))).collect();
        let config =
            HandlerConfig { signer: Some(Arc::clone(&self.signer)), senders, containers: self.containers.by_address() };
        *lock(&self.port_config) = Arc::new(config);
    }

    /// Takes the containers that are now on the network, each with its network namespace.
    pub(crate) fn set_containers(&mut self, found: Vec<(ContainerRecord, &OwnedFd)>) {
        if self.containers.replace(found) {
            self.rebuild_own();
            self.signals.names.notify_one();
            self.signals.ports.notify_one();
        }
    }

    /// A program in the namespace of `owner` is about to listen.
    pub(crate) fn note_listen(&mut self, owner: &str) {
        if self.containers.note_listen(owner) {
            self.signals.ports.notify_one();
        }
    }

    /// Reads which ports listen: in `all` containers, or in those with a recent `listen`. Gives the CPU time used.
    pub(crate) fn scan_ports(&mut self, all: bool, now: Instant) -> Duration {
        let (changed, cost) = self.containers.scan(all, now);
        if changed {
            self.rebuild_own();
        }
        cost
    }

    fn rebuild_own(&mut self) {
        let own = own_record(&self.membership, self.own.node.boot, &self.signer, self.containers.listed());
        if own.node != self.own.node {
            self.own = own;
            self.signals.own_record.send_replace(());
        }
        self.publish();
    }

    /// Replaces or removes another node's record. Call [`Self::publish`] after the last of a batch.
    pub(crate) fn set_peer(&mut self, id: Id, known: Option<KnownPeer>) {
        self.warn_if_unsaved(self.membership.save_peer(id, known.as_ref()));
        let new = known.as_ref().map(|known| Arc::clone(&known.peer));
        let old = match known {
            Some(known) => self.peers.insert(id, known),
            None => self.peers.remove(&id),
        };
        let [old, new] = [old.map(|known| known.peer), new].map(|peer| peer.filter(|peer| peer.is_live()));
        match (&old, &new) {
            (Some(old), Some(new)) if old.node.has_same_names(&new.node) => return,
            (Some(old), None) => {
                info!("network {}: node {} is down or has left", self.membership.network, old.node.name)
            }
            _ => {}
        }
        old.inspect(|old| self.recent.reserve(old, new.as_deref(), Instant::now()));
        self.signals.names.notify_one();
    }

    pub(crate) fn reach(&mut self) -> &mut Reach {
        &mut self.reach
    }

    /// Takes in which live nodes have answered a ping, and logs each that has begun not to.
    pub(crate) fn note_pings(&mut self, pings: impl IntoIterator<Item = (Id, bool)>) {
        let is_live = |id| self.peers.get(&id).is_some_and(|known| known.peer.is_live());
        let mut changed = self.reach.expire(is_live, Instant::now());
        for (id, answered) in pings {
            let Some(known) = self.peers.get(&id).filter(|known| known.peer.is_live()) else { continue };
            let is_news = self.reach.note_ping(id, answered);
            if is_news && !answered {
                warn!(
                    "network {}: node {} is alive but does not answer at {}; let that port through its firewall, or \
                     create its network with -o advertise",
                    self.membership.network, known.peer.node.name, known.peer.node.address
                );
            }
            changed |= is_news;
        }
        if changed {
            self.publish();
        }
    }

    /// Records that a session with Consul has started or failed. A run of errors of one kind is logged once.
    pub(crate) fn set_session_result(&mut self, result: Result<()>) {
        let kind = |result: &Result<()>| result.as_ref().err().map(std::mem::discriminant);
        match (self.session.as_ref().map(kind), &result) {
            (Some(before), _) if before == kind(&result) => {}
            (_, Err(error)) => warn!("network {}: {error}", self.membership.network),
            (Some(_), Ok(())) => info!("network {}: in step with Consul again", self.membership.network),
            (None, Ok(())) => {}
        }
        if self.session.as_ref() != Some(&result) {
            self.session = Some(result);
            self.signals.names.notify_one();
            self.publish();
        }
    }

    pub(crate) fn set_catalog_error(&mut self, error: Option<Error>) {
        if let (None, Some(error)) = (&self.catalog_error, &error) {
            warn!("network {}: its endpoints work, but the catalog is out of date: {error}", self.membership.network);
        }
        if self.catalog_error != error {
            self.catalog_error = error;
            self.publish();
        }
    }

    /// Gives the supervisors a new table, and the status a new report. Does nothing before the first lease.
    pub(crate) fn publish(&self) {
        let (membership, conflict) = (&self.membership, self.has_lease_conflict());
        if membership.generation.is_none() {
            return;
        }
        self.configure_port();
        self.signals.tunnel.notify_one();
        let peers = self.peers.values().map(|known| &known.peer);
        let table = (!conflict).then(|| Table::new(Arc::clone(&self.signer), peers.clone(), self.recent.clone()));
        self.handles.tables.install(&membership.network_id, table);
        let error = self.session.as_ref().and_then(|result| result.as_ref().err());
        let report = Report {
            network: membership.network.clone(),
            joined: self.port.is_some() && !conflict,
            consul: membership.access.address.to_string(),
            consul_reachable: conflict || self.has_session(),
            error: error.or(self.catalog_error.as_ref()).map(Error::to_string),
            tunnel_error: self.tunnel_error.clone(),
            nodes: [&self.own].into_iter().chain(peers).cloned().collect(),
            unreachable: self.reach.unreachable(membership.id),
        };
        self.handles.status.set(&membership.network_id, Some(report));
    }
}
