//! All namespaces, and the changes that Podman's programs make to them.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use tokio::sync::{Notify, mpsc, watch};
use tracing::warn;

use super::handshake::Greeting;
use super::link::Link;
use super::namespace::Namespace;
use crate::protocol::{Answer, Attach, Channel};
use crate::state::settings::Settings;
use crate::state::store::{MOST_LISTENERS, MOST_NAMESPACES};
use crate::state::{Container, Paths, Record, is_id};
use crate::supervisor::Order;
use crate::switched::Seal;

/// For one namespace. Each running `podman exec` and health check has a listener.
const MOST_OWN_LISTENERS: usize = 512;
const MOST_ADDRESSES: usize = 1024;
/// How long Podman may take from one step of a start to the next.
pub const GRACE: Duration = Duration::from_secs(30);

pub struct Registry {
    pub paths: Paths,
    /// What the kernel lacks, if it does.
    pub lack: Option<String>,
    pub seal: Arc<Seal>,
    /// By owner.
    pub namespaces: BTreeMap<String, Namespace>,
    /// Marked at every change but that of a counter.
    pub changed: watch::Sender<()>,
    /// See [`crate::supervisor::report_next_count`].
    pub counted: Arc<Notify>,
    pub settings: Settings,
    new_links: mpsc::UnboundedSender<(String, Arc<Link>)>,
}

impl Registry {
    pub(super) fn new(
        paths: Paths,
        lack: Option<String>,
        seal: Seal,
        new_links: mpsc::UnboundedSender<(String, Arc<Link>)>,
    ) -> Self {
        let (namespaces, changed, counted) = Default::default();
        Self { paths, lack, seal: Arc::new(seal), namespaces, changed, counted, settings: Settings::load(), new_links }
    }

    pub(super) fn insert(&mut self, namespace: Namespace) -> &mut Namespace {
        let owner = namespace.record.owner.clone();
        let _ = self.new_links.send((owner.clone(), Arc::clone(&namespace.link)));
        self.namespaces.entry(owner).or_insert(namespace)
    }

    pub(super) fn namespace(&mut self, owner: &str) -> io::Result<&mut Namespace> {
        if !is_id(owner) {
            return Err(io::Error::other(format!("{owner:?} is not a container ID")));
        }
        if !self.namespaces.contains_key(owner) {
            if self.namespaces.len() >= MOST_NAMESPACES {
                return Err(io::Error::other(format!("the daemon holds {MOST_NAMESPACES} containers already")));
            }
            self.insert(Namespace::start(Record::new(owner), None, None, Arc::clone(&self.seal))?)
                .order(Order::Start { recovering: false }, &[])?;
        }
        let namespace = self.namespaces.get_mut(owner).ok_or(io::ErrorKind::NotFound)?;
        namespace.touched = Instant::now();
        Ok(namespace)
    }

    /// Saves a changed record, and tells its supervisor and whoever watches. The change holds even if it is not saved.
    pub fn commit(&mut self, owner: &str) -> io::Result<()> {
        self.changed.send_replace(());
        let Some(namespace) = self.namespaces.get_mut(owner) else { return Ok(()) };
        let saved = namespace.record.save(&self.paths);
        namespace.unsaved = saved.is_err();
        namespace.brief().and(saved)
    }

    /// For a change that has happened whether we like it or not, and after which more is to be done.
    pub(super) fn commit_or_warn(&mut self, owner: &str) {
        if let Err(error) = self.commit(owner) {
            warn!("container {owner:.12}: {error}");
        }
    }

    /// A last try, so that the next daemon does not undo what this one could not save.
    pub(super) fn save_unsaved(&self) {
        for namespace in self.namespaces.values().filter(|namespace| namespace.unsaved) {
            if let Err(error) = namespace.record.save(&self.paths) {
                warn!("the next daemon gets an old record of {}: {error}", namespace.label(0));
            }
        }
    }

    pub(super) fn attach(&mut self, mut request: Attach, descriptors: [OwnedFd; 2]) -> io::Result<()> {
        self.settings.apply(&mut request.attachment.network);
        let inode_of = |fd: &OwnedFd| nix::sys::stat::fstat(fd).map(|found| found.st_ino);
        let inode = inode_of(&descriptors[0])?;
        // The container has been started anew. Only while we hold the old namespace open is its inode not used again.
        let is_earlier = |old: &Namespace| match old.descriptors {
            Some(_) => old.record.netns_inode != inode,
            None => old.record.netns_inode != 0 && old.record.netns_path != request.netns_path,
        };
        if self.namespaces.get(&request.owner).is_some_and(is_earlier) {
            self.remove(&request.owner);
        }
        let namespace = self.namespace(&request.owner)?;
        for (index, name) in namespace.stored_namespaces().iter().enumerate() {
            let old = namespace.descriptors.as_ref().map(|old| inode_of(&old[index])).transpose()?;
            if old != Some(inode_of(&descriptors[index])?) {
                old.inspect(|_| name.forget());
                name.keep(descriptors[index].as_fd());
            }
        }
        namespace.descriptors = Some(Arc::new(descriptors));
        let record = &mut namespace.record;
        (record.name, record.netns_path, record.netns_inode) = (request.name, request.netns_path, inode);
        record.publishes_tcp |= request.publishes_tcp;
        record.attachments.retain(|old| old.network.id != request.attachment.network.id);
        for address in request.attachment.addresses.iter().map(IpNet::addr) {
            if !record.addresses.contains(&address) && record.addresses.len() < MOST_ADDRESSES {
                record.addresses.push(address);
            }
        }
        record.attachments.push(request.attachment);
        if let Some(owner) = record.containers.iter_mut().find(|container| container.id == record.owner) {
            owner.name.clone_from(&record.name);
        }
        self.commit(&request.owner)
    }

    pub(super) fn listeners(&self) -> usize {
        self.namespaces.values().map(|namespace| namespace.listeners.len()).sum()
    }

    /// Answers on `plugin`, once the connections to be cut are.
    pub(super) fn detach(&mut self, owner: &str, network_id: String, cut: bool, plugin: &Channel) -> io::Result<()> {
        let Some(namespace) = self.namespaces.get_mut(owner) else { return plugin.send(&Answer::Done, &[]) };
        namespace.record.attachments.retain(|attachment| attachment.network.id != network_id);
        if namespace.record.attachments.is_empty() && namespace.listeners.is_empty() && !namespace.is_publishing() {
            self.remove(owner);
            return plugin.send(&Answer::Done, &[]);
        }
        if !cut {
            namespace.order(Order::Away { network_id }, &[])?;
        }
        self.commit_or_warn(owner);
        match self.namespaces.get(owner).filter(|_| cut) {
            Some(namespace) => namespace.order(Order::Cut, &[plugin.as_fd()]),
            None => plugin.send(&Answer::Done, &[]),
        }
    }

    pub(super) fn add_listener(&mut self, greeting: &Greeting, serial: u64, listener: OwnedFd) -> io::Result<()> {
        let crowded = self.listeners() >= MOST_LISTENERS;
        // Even with no record, the calls have to be answered.
        let namespace = self.namespace(&greeting.owner)?;
        if namespace.listeners.contains_key(&serial) {
            return Ok(());
        }
        if crowded || namespace.listeners.len() >= MOST_OWN_LISTENERS {
            return Err(io::Error::other(format!(
                "too many `podman exec` sessions run; one in {} has no network",
                namespace.label(0)
            )));
        }
        let first = !namespace.is_supervising(&greeting.container);
        namespace.order(Order::Listener { serial, container: greeting.container.clone() }, &[listener.as_fd()])?;
        namespace.stored_listener(serial, &greeting.container).keep(listener.as_fd());
        namespace.listeners.insert(serial, greeting.container.clone());
        if first {
            self.commit_or_warn(&greeting.owner);
        }
        Ok(())
    }

    pub(super) fn remove_listener(&mut self, owner: &str, serial: u64) {
        let Some(namespace) = self.namespaces.get_mut(owner) else { return };
        let Some(id) = namespace.listeners.remove(&serial) else { return };
        namespace.stored_listener(serial, &id).forget();
        // Of a container that has lost its own listener, this was only a `podman exec`.
        let is_lost = namespace.record.container(&id).is_some_and(Container::has_lost_listener);
        if !namespace.is_supervising(&id) && !is_lost {
            namespace.record.containers.retain(|container| container.id != id || container.id == owner);
            self.commit_or_warn(owner);
        }
        self.remove_if_unused(owner);
    }

    pub(super) fn remove_if_unused(&mut self, owner: &str) {
        let torn_down = |found: &Namespace| found.descriptors.is_some() && found.record.attachments.is_empty();
        if self
            .namespaces
            .get(owner)
            .is_some_and(|found| torn_down(found) && found.listeners.is_empty() && !found.is_publishing())
        {
            self.remove(owner);
        }
    }

    pub(super) fn unused(&self) -> impl Iterator<Item = &Namespace> {
        self.namespaces.values().filter(|found| found.listeners.is_empty() && !found.is_publishing())
    }

    /// Drops namespaces whose teardown never came, as when Podman was killed. Gives whether others may be next.
    pub(super) fn sweep(&mut self) -> bool {
        let (stale, young): (Vec<_>, Vec<_>) = self.unused().partition(|found| found.touched.elapsed() >= GRACE);
        let again = !young.is_empty();
        let gone = stale.into_iter().filter(|found| found.record.attachments.is_empty() || !found.is_in_use());
        for owner in gone.map(|found| found.record.owner.clone()).collect::<Vec<_>>() {
            self.remove(&owner);
        }
        again
    }

    pub(super) fn remove(&mut self, owner: &str) {
        if let Some(namespace) = self.namespaces.remove(owner) {
            let _ = std::fs::remove_file(self.paths.record(owner));
            namespace.end();
            self.changed.send_replace(());
        }
    }
}
