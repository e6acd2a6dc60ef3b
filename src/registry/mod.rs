//! All namespaces, and the changes that Podman's programs make to them.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bypassd_core::record::{Container, Record, is_id};
use bypassd_ipc::protocol::{Answer, Attach, Channel};
use bypassd_ipc::{Paths, records};
use bypassd_sys::lock;
use ipnet::IpNet;
use tokio::sync::{Notify, mpsc, watch};
use tracing::warn;

use crate::registry::settings::Settings;
use crate::shared::peers::Id;
use crate::shared::store::{MAX_LISTENERS, MAX_NAMESPACES};
use crate::supervisor::{Context, Order};

mod admission;
pub(crate) mod definitions;
mod link;
mod namespace;
pub mod recovery;
pub mod settings;

pub use link::Link;
pub use namespace::Namespace;

/// For one namespace. Each running `podman exec` and health check has a listener.
const MAX_OWN_LISTENERS: usize = 512;
const MAX_ADDRESSES: usize = 1024;
/// How long Podman may take from one step of a start to the next.
pub const GRACE: Duration = Duration::from_secs(30);

/// Whose seccomp listener an OCI runtime has brought.
#[derive(Debug, PartialEq, Eq)]
pub struct RuntimeHello {
    pub owner: String,
    pub container: String,
}

/// The registry, for the main thread's tasks. No supervisor ever takes this lock.
#[derive(Clone)]
pub struct SharedRegistry(Arc<Mutex<Registry>>);

impl SharedRegistry {
    pub fn new(registry: Registry) -> Self {
        Self(Arc::new(Mutex::new(registry)))
    }

    pub fn lock(&self) -> MutexGuard<'_, Registry> {
        lock(&self.0)
    }
}

/// A record for a namespace that has none.
fn new_record(owner: &str) -> Record {
    Record::new(owner, [Id::random().0, Id::random().0])
}

pub struct Registry {
    pub paths: Paths,
    /// What the kernel lacks, if it does.
    pub lack: Option<String>,
    pub supervisors: Arc<Context>,
    /// By owner.
    pub namespaces: BTreeMap<String, Namespace>,
    /// Marked at every change but that of a counter.
    pub changed: watch::Sender<()>,
    /// See [`Context::report_next_count`].
    pub counted: Arc<Notify>,
    pub settings: Settings,
    new_links: mpsc::UnboundedSender<(String, Arc<Link>)>,
}

impl Registry {
    pub fn new(
        paths: Paths,
        lack: Option<String>,
        supervisors: Arc<Context>,
        new_links: mpsc::UnboundedSender<(String, Arc<Link>)>,
    ) -> Self {
        let (namespaces, changed, counted) = Default::default();
        Self { paths, lack, supervisors, namespaces, changed, counted, settings: Settings::load(), new_links }
    }

    /// Is marked at every change but that of a counter.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Each record for which the plugin has run, with the container's network namespace.
    pub fn attached(&self) -> impl Iterator<Item = (&Record, &OwnedFd)> {
        self.namespaces.values().filter_map(|found| Some((&found.record, &found.descriptors.as_ref()?[0])))
    }

    pub fn insert(&mut self, namespace: Namespace) -> &mut Namespace {
        let owner = namespace.record.owner.clone();
        let _ = self.new_links.send((owner.clone(), Arc::clone(&namespace.link)));
        self.namespaces.entry(owner).or_insert(namespace)
    }

    pub fn namespace(&mut self, owner: &str) -> io::Result<&mut Namespace> {
        if !is_id(owner) {
            return Err(io::Error::other(format!("{owner:?} is not a container ID")));
        }
        if !self.namespaces.contains_key(owner) {
            if self.namespaces.len() >= MAX_NAMESPACES {
                return Err(io::Error::other(format!("the daemon holds {MAX_NAMESPACES} containers already")));
            }
            self.insert(Namespace::start(new_record(owner), None, None, &self.supervisors)?)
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
        let saved = records::save(&self.paths, &namespace.record);
        namespace.unsaved = saved.is_err();
        namespace.brief().and(saved)
    }

    /// For a change that has happened whether we like it or not, and after which more is to be done.
    pub fn commit_or_warn(&mut self, owner: &str) {
        if let Err(error) = self.commit(owner) {
            warn!("container {owner:.12}: {error}");
        }
    }

    /// A last try, so that the next daemon does not undo what this one could not save.
    pub fn save_unsaved(&self) {
        for namespace in self.namespaces.values().filter(|namespace| namespace.unsaved) {
            if let Err(error) = records::save(&self.paths, &namespace.record) {
                warn!("the next daemon gets an old record of {}: {error}", namespace.label(0));
            }
        }
    }

    pub fn attach(&mut self, mut request: Attach, descriptors: [OwnedFd; 2]) -> io::Result<()> {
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
            if !record.addresses.contains(&address) && record.addresses.len() < MAX_ADDRESSES {
                record.addresses.push(address);
            }
        }
        record.attachments.push(request.attachment);
        if let Some(owner) = record.containers.iter_mut().find(|container| container.id == record.owner) {
            owner.name.clone_from(&record.name);
        }
        self.commit(&request.owner)
    }

    pub fn listeners(&self) -> usize {
        self.namespaces.values().map(|namespace| namespace.listeners.len()).sum()
    }

    /// Answers on `plugin`, once the connections to be cut are.
    pub fn detach(&mut self, owner: &str, network_id: String, cut: bool, plugin: &Channel) -> io::Result<()> {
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

    pub fn add_listener(&mut self, greeting: &RuntimeHello, serial: u64, listener: OwnedFd) -> io::Result<()> {
        let crowded = self.listeners() >= MAX_LISTENERS;
        // Even with no record, the calls have to be answered.
        let namespace = self.namespace(&greeting.owner)?;
        if namespace.listeners.contains_key(&serial) {
            return Ok(());
        }
        if crowded || namespace.listeners.len() >= MAX_OWN_LISTENERS {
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

    pub fn remove_listener(&mut self, owner: &str, serial: u64) {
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

    pub fn remove_if_unused(&mut self, owner: &str) {
        let torn_down = |found: &Namespace| found.descriptors.is_some() && found.record.attachments.is_empty();
        if self
            .namespaces
            .get(owner)
            .is_some_and(|found| torn_down(found) && found.listeners.is_empty() && !found.is_publishing())
        {
            self.remove(owner);
        }
    }

    pub fn unused(&self) -> impl Iterator<Item = &Namespace> {
        self.namespaces.values().filter(|found| found.listeners.is_empty() && !found.is_publishing())
    }

    /// Drops namespaces whose teardown never came, as when Podman was killed. Gives whether others may be next.
    pub fn sweep(&mut self) -> bool {
        let (stale, young): (Vec<_>, Vec<_>) = self.unused().partition(|found| found.touched.elapsed() >= GRACE);
        let again = !young.is_empty();
        let gone = stale.into_iter().filter(|found| found.record.attachments.is_empty() || !found.is_in_use());
        for owner in gone.map(|found| found.record.owner.clone()).collect::<Vec<_>>() {
            self.remove(&owner);
        }
        again
    }

    pub fn remove(&mut self, owner: &str) {
        if let Some(namespace) = self.namespaces.remove(owner) {
            let _ = std::fs::remove_file(self.paths.record(owner));
            namespace.end();
            self.changed.send_replace(());
        }
    }
}
