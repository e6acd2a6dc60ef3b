//! This node's state in one cluster. It belongs to the main thread, and all others get copies.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Instant, SystemTime};

use bypassd_ipc::Paths;
use bypassd_sys::lock;
use socket2::Socket;
use tokio::sync::{Notify, mpsc, watch};
use tracing::{info, warn};

use super::Handles;
use super::fault::{Fault, Result};
use super::ledger::ConsulStore;
use super::port::{self, NodePort, Roster, TicketHandler};
use super::replay::{self, Used};
use super::resident::{ContainerRecord, LocalContainer};
use super::saved::{Known, Membership};
use super::status::{MembershipInfo, Shown};
use crate::shared::peers::Id;
use crate::shared::peers::node::{Container, FORMAT, Health, Node};
use crate::shared::peers::table::{Peer, RecentAddresses, Signer, Table};
use crate::shared::peers::ticket::{Key, Ticket};

const MAX_NOTICES: usize = 256;

pub struct State {
    pub saved: Membership,
    pub signer: Arc<Signer>,
    /// This node as it should be in Consul.
    pub own: Arc<Peer>,
    /// The index of its key, and what that holds unless it has been flagged or damaged.
    pub stored: (u64, Option<Node>),
    pub peers: BTreeMap<Id, Known>,
    /// Every namespace on the network.
    pub tenancies: Vec<ContainerRecord>,
    /// Those that other nodes can reach, by owner, with what was last seen of each.
    pub residents: BTreeMap<String, (Arc<LocalContainer>, Container)>,
    /// The owners in whose namespace a port may have just opened or closed.
    pub stirred: BTreeSet<String>,
    /// `None` until Consul has been tried.
    pub standing: Option<Result<()>>,
    pub catalog_fault: Option<Fault>,
    vacated: RecentAddresses,
    port: Option<NodePort>,
}

impl State {
    pub fn is_displaced(&self) -> bool {
        matches!(self.standing, Some(Err(Fault::Displaced(_))))
    }
}

pub struct Member {
    pub id: Id,
    pub network_id: String,
    pub network: String,
    pub boot: u64,
    /// In the runtime directory.
    notes: PathBuf,
    handles: Handles,
    state: Mutex<State>,
    roster: Arc<Mutex<Arc<Roster>>>,
    notices: mpsc::Sender<Ticket>,
    /// Marked when [`State::own`] or [`State::stored`] changes.
    pub outdated: watch::Sender<()>,
    pub stirred: Notify,
    /// A name, or who may ask for it, has changed.
    pub renamed: Notify,
    /// Another node may have changed this one's part of the catalog.
    pub recheck: Notify,
}

fn signer(saved: &Membership) -> Arc<Signer> {
    let keys = saved.secrets.iter().map(|secret| Key::new(&secret.0)).collect();
    Arc::new(Signer { id: saved.id, run: saved.run, keys })
}

fn describe(saved: &Membership, boot: u64, signer: &Signer, containers: Vec<Container>) -> Arc<Peer> {
    let (name, address, subnets, key) = (saved.name.clone(), saved.address, saved.subnets.clone(), signer.keys[0].id);
    let node = Node { format: FORMAT, name, address, subnets, boot, key, containers };
    Arc::new(Peer::new(saved.id, node.within_limits(), Health::Up))
}

pub fn notes(paths: &Paths, id: Id) -> PathBuf {
    paths.root().join(format!("tickets/{id}"))
}

impl Member {
    /// Also gives the node port's notices.
    pub fn new(mut saved: Membership, handles: &Handles) -> io::Result<(Arc<Self>, mpsc::Receiver<Ticket>)> {
        // The clock makes it grow even if the file could not be written, or has come back from a backup.
        saved.run = (saved.run + 1).max(SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64));
        let notes = notes(&handles.paths, saved.id);
        let (boot, signer) = (replay::boot(&notes, saved.run)?, signer(&saved));
        let (id, network_id, network) = (saved.id, saved.network_id.clone(), saved.network.clone());
        let (own, peers) = (describe(&saved, boot, &signer, Vec::new()), saved.peers());
        let (stored, tenancies, residents, stirred, standing, catalog_fault, vacated, port) = Default::default();
        let state = State {
            saved,
            signer,
            own,
            stored,
            peers,
            tenancies,
            residents,
            stirred,
            standing,
            catalog_fault,
            vacated,
            port,
        };
        let ((notices, received), state) = (mpsc::channel(MAX_NOTICES), Mutex::new(state));
        let (roster, outdated, stirred, renamed, recheck) = Default::default();
        let member = Self {
            id,
            network_id,
            network,
            boot,
            notes,
            handles: handles.clone(),
            state,
            roster,
            notices,
            outdated,
            stirred,
            renamed,
            recheck,
        };
        Ok((Arc::new(member), received))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn own(&self) -> Arc<Peer> {
        Arc::clone(&self.state().own)
    }

    /// Changes what is saved. The change takes effect even if it cannot be written.
    pub fn amend(&self, state: &mut State, edit: impl FnOnce(&mut Membership)) -> io::Result<()> {
        let before = state.saved.clone();
        edit(&mut state.saved);
        if state.saved == before {
            return Ok(());
        }
        state.signer = signer(&state.saved);
        self.brief_port(state);
        self.own_changed(state);
        state.saved.save()
    }

    /// A file that cannot be written costs nothing until a restart during an outage.
    pub fn tolerate(&self, written: io::Result<()>) {
        if let Err(error) = written {
            warn!("network {}: a change will not outlive a restart: {error}", self.network);
        }
    }

    pub fn ledger(&self) -> Result<ConsulStore> {
        let state = &mut *self.state();
        let mut access = state.saved.access.clone();
        access.refresh().map_err(Fault::Other)?;
        self.tolerate(self.amend(state, |saved| saved.access = access.clone()));
        ConsulStore::open(access, &self.network)
    }

    /// Opens the node port unless it is open. `stored` is the one that an earlier daemon has left.
    pub fn open_port(&self, stored: Option<Socket>) -> io::Result<()> {
        let state = &mut *self.state();
        if state.port.is_some() {
            return Ok(());
        }
        self.brief_port(state);
        let (given, fresh) = (state.saved.advertise.map_or(0, |address| address.port()), stored.is_none());
        let listener = stored.map_or_else(|| port::listen(given, state.saved.address.port()), Ok)?;
        let (roster, used, notices) = (Arc::clone(&self.roster), Used::new(self.notes.clone()), self.notices.clone());
        let port = NodePort::serve(
            &self.handles.inboxes,
            listener,
            TicketHandler { id: self.id, boot: self.boot, roster, used, notices },
        )?;
        let number = port.number()?;
        if fresh {
            port::keep(self.id, &port.listener);
        }
        state.port = Some(port);
        self.tolerate(self.amend(state, |saved| saved.address.set_port(number)));
        Ok(())
    }

    /// For the next daemon to take over.
    pub fn pause_port(&self) {
        self.state().port = None;
    }

    /// Nothing reaches this node any more, and it reaches nothing.
    pub fn retire(&self) {
        if let Some(listener) = self.state().port.take().map(|port| Arc::clone(&port.listener)) {
            port::close(self.id, &listener);
        }
        self.handles.tables.install(&self.network_id, None);
        self.handles.status.show(&self.network_id, None);
    }

    fn brief_port(&self, state: &State) {
        let residents = state.residents.values().map(|(resident, _)| resident);
        let residents = residents.flat_map(|found| found.tenancy.addresses.iter().map(|&ip| (ip, Arc::clone(found))));
        let roster = Arc::new(Roster { keys: state.signer.keys.clone(), residents: residents.collect() });
        *lock(&self.roster) = roster;
    }

    /// Takes the namespaces that are now on the network, each with its descriptor.
    pub fn house(&self, found: Vec<(ContainerRecord, &OwnedFd)>) {
        let state = &mut *self.state();
        if state.tenancies.iter().eq(found.iter().map(|(tenancy, _)| tenancy)) {
            return;
        }
        let mut earlier = std::mem::take(&mut state.residents);
        for (tenancy, netns) in found.iter().filter(|(tenancy, _)| tenancy.reachable) {
            let kept = earlier.remove(&tenancy.owner).filter(|(resident, _)| resident.tenancy == *tenancy);
            let admit = || LocalContainer::new(tenancy.clone(), netns).map(|new| (new.describe(), Arc::new(new)));
            match kept.map_or_else(|| admit().map(|(listed, new)| (new, listed)), Ok) {
                Ok(resident) => drop(state.residents.insert(tenancy.owner.clone(), resident)),
                Err(error) => warn!("other hosts cannot reach container {:.12}; restart it: {error}", tenancy.owner),
            }
        }
        state.tenancies = found.into_iter().map(|(tenancy, _)| tenancy).collect();
        self.brief_port(state);
        self.own_changed(state);
        self.renamed.notify_one();
        self.stirred.notify_one();
    }

    pub fn stir(&self, owner: &str) {
        let state = &mut *self.state();
        if state.residents.contains_key(owner) {
            state.stirred.insert(owner.to_owned());
            self.stirred.notify_one();
        }
    }

    pub fn own_changed(&self, state: &mut State) {
        let containers = state.residents.values().map(|(_, listed)| listed.clone()).collect();
        let own = describe(&state.saved, self.boot, &state.signer, containers);
        if own.node != state.own.node {
            state.own = own;
            self.outdated.send_replace(());
        }
        self.spread(state);
    }

    /// Takes what Consul says of another node, or forgets that node. [`Self::spread`] must follow.
    pub fn learn(&self, state: &mut State, id: Id, known: Option<Known>) {
        self.tolerate(state.saved.save_peer(id, known.as_ref()));
        let new = known.as_ref().map(|known| Arc::clone(&known.peer));
        let old = match known {
            Some(known) => state.peers.insert(id, known),
            None => state.peers.remove(&id),
        };
        let [old, new] = [old.map(|known| known.peer), new].map(|peer| peer.filter(|peer| peer.health != Health::Down));
        match (&old, &new) {
            (Some(old), Some(new)) if old.node.has_names_of(&new.node) => return,
            (Some(old), None) => info!("network {}: node {} is down or has left", self.network, old.node.name),
            _ => {}
        }
        old.inspect(|old| state.vacated.note(old, new.as_deref(), Instant::now()));
        self.renamed.notify_one();
    }

    /// Notes how the last try to reach Consul has gone, and logs it if that is news.
    pub fn stand(&self, standing: Result<()>) {
        let state = &mut *self.state();
        let kind = |standing: &Result<()>| standing.as_ref().err().map(std::mem::discriminant);
        match (state.standing.as_ref().map(kind), &standing) {
            (Some(before), _) if before == kind(&standing) => {}
            (_, Err(fault)) => warn!("network {}: {fault}", self.network),
            (Some(_), Ok(())) => info!("network {}: in step with Consul again", self.network),
            (None, Ok(())) => {}
        }
        if state.standing.as_ref() != Some(&standing) {
            state.standing = Some(standing);
            self.renamed.notify_one();
            self.spread(state);
        }
    }

    /// Gives the supervisors and the status what is now known.
    pub fn spread(&self, state: &State) {
        // Not before the lease is taken.
        if state.saved.generation.is_none() {
            return;
        }
        let (peers, saved) = (state.peers.values().map(|known| &known.peer), &state.saved);
        let table = (!state.is_displaced())
            .then(|| Table::new(Arc::clone(&state.signer), peers.clone(), state.vacated.clone()));
        self.handles.tables.install(&self.network_id, table);
        let nodes: Vec<_> = [&state.own].into_iter().chain(peers).cloned().collect();
        let fault = state.standing.as_ref().and_then(|standing| standing.as_ref().err());
        let membership = MembershipInfo {
            network_id: self.network_id.clone(),
            network: self.network.clone(),
            node_id: self.id.to_string(),
            node_name: saved.name.clone(),
            address: saved.address,
            subnets: saved.subnets.clone(),
            joined: state.port.is_some() && !state.is_displaced(),
            consul: saved.access.place.to_string(),
            consul_reachable: matches!(state.standing, Some(Ok(()) | Err(Fault::Displaced(_)))),
            error: fault.or(state.catalog_fault.as_ref()).map(Fault::to_string),
            endpoints: nodes.iter().filter(|peer| peer.health != Health::Down).map(|peer| peer.endpoints).sum(),
        };
        self.handles.status.show(&self.network_id, Some(Shown { membership, nodes }));
    }
}
