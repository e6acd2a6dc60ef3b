//! The main thread's table of containers' network namespaces. Every change to a namespace goes through [`Registry`],
//! which saves the record, sends it to the namespace's supervisor, and tells subscribers.
//!
//! The decisions are made without I/O, in `state` and `admission`. `namespace` holds the descriptors and the
//! supervisor, and `recovery` fills the table again after a restart.

mod admission;
pub(crate) mod definitions;
mod enforcer;
pub(crate) mod helpers;
mod link;
mod namespace;
pub(crate) mod podman_watch;
mod policies;
pub(crate) mod policy_files;
pub(crate) mod processes;
pub(crate) mod recovery;
pub mod settings;
mod state;
pub(crate) mod sweeper;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use bypassd_core::policy::{Mode, Unsupervised};
use bypassd_core::record::Record;
use bypassd_intercept::secrets;
use bypassd_ipc::protocol::{Announce, Answer, Attach, Channel};
use bypassd_ipc::{Paths, records};
use bypassd_sys::{lock, selinux};
use nix::sys::stat::fstat;
use tokio::sync::{Notify, mpsc, watch};
use tracing::{info, warn};

use crate::filter;
use crate::net::switched::listener;
use crate::shared::meter::MeterOwner;
use crate::shared::peers::Id;
use crate::supervisor::{Context, Order};
use admission::Host;
use definitions::Definitions;
use enforcer::Enforcer;
use namespace::StoredFds;
use policy_files::PolicyFiles;
use settings::{SetMode, Settings, Values};
use state::{State, Sweep};

pub(crate) use link::Link;
pub(crate) use namespace::Namespace;

/// An OCI runtime's first message, which says whose seccomp listener it brings.
#[derive(Debug, PartialEq, Eq)]
pub struct RuntimeHello {
    pub owner: String,
    pub container: String,
}

/// The registry, for the main thread's tasks. No supervisor ever takes this lock.
#[derive(Clone)]
pub(crate) struct SharedRegistry(Arc<Mutex<Registry>>);

impl SharedRegistry {
    pub(crate) fn new(registry: Registry) -> Self {
        Self(Arc::new(Mutex::new(registry)))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Registry> {
        lock(&self.0)
    }
}

fn new_record(owner: &str) -> Record {
    Record::new(owner, [Id::random().0, Id::random().0])
}

pub(crate) struct Registry {
    paths: Paths,
    missing_feature: Option<String>,
    supervisors: Arc<Context>,
    meter: MeterOwner,
    enforcer: Enforcer,
    policy_files: PolicyFiles,
    secrets: secrets::Sweeper,
    /// By owner: the ID of the container for which Podman made the namespace.
    namespaces: BTreeMap<String, Namespace>,
    changed: watch::Sender<()>,
    counted: Arc<Notify>,
    settings: Settings,
    /// Gets the link to each new supervisor, so that its reports are read.
    new_links: mpsc::UnboundedSender<Arc<Link>>,
}

impl Registry {
    pub(crate) fn new(
        paths: Paths,
        missing_feature: Option<String>,
        (supervisors, meter): (Arc<Context>, MeterOwner),
        new_links: mpsc::UnboundedSender<Arc<Link>>,
    ) -> Self {
        let (namespaces, changed, counted, policy_files, secrets) = Default::default();
        let (enforcement, shared_meter) = (supervisors.enforcement().clone(), Arc::clone(supervisors.meter()));
        let handles =
            filter::Handles { paths: paths.clone(), enforcement, meter: shared_meter, counted: Arc::clone(&counted) };
        let enforcer = Enforcer::new(paths.clone(), handles, supervisors.peers().clone());
        let settings = Settings::load();
        Self {
            paths,
            missing_feature,
            supervisors,
            meter,
            enforcer,
            policy_files,
            secrets,
            namespaces,
            changed,
            counted,
            settings,
            new_links,
        }
    }

    /// The kernel feature for want of which no new container is supervised.
    pub(crate) fn missing_feature(&self) -> Option<&str> {
        self.missing_feature.as_deref()
    }

    pub(crate) fn supervisors(&self) -> &Arc<Context> {
        &self.supervisors
    }

    pub(crate) fn meter(&mut self) -> &mut MeterOwner {
        &mut self.meter
    }

    pub(crate) fn paths(&self) -> &Paths {
        &self.paths
    }

    pub(crate) fn settings(&self) -> &Values {
        self.settings.values()
    }

    pub(crate) fn settings_problem(&self) -> Option<&str> {
        self.settings.problem()
    }

    pub(crate) fn get(&self, owner: &str) -> Option<&Namespace> {
        self.namespaces.get(owner)
    }

    pub(crate) fn namespaces(&self) -> impl ExactSizeIterator<Item = &Namespace> {
        self.namespaces.values()
    }

    /// The receiver is marked at every change but that of a counter.
    pub(crate) fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Is notified when a counter has moved since [`Context::report_next_count`].
    pub(crate) fn counted(&self) -> &Arc<Notify> {
        &self.counted
    }

    /// Adds a network, for the plugin. `netns_fds` are the container's network namespace and Podman's.
    pub(crate) fn attach(&mut self, mut request: Attach, netns_fds: [OwnedFd; 2]) -> io::Result<()> {
        self.settings.apply(&mut request.attachment.network);
        let (owner, inode) = (request.owner.clone(), fstat(&netns_fds[0])?.st_ino);
        if self.get(&owner).is_some_and(|old| old.state().is_earlier_run(&request, inode, old.netns_fds().is_some())) {
            self.remove(&owner);
        }
        let namespace = self.get_or_start(&owner)?;
        namespace.set_netns_fds(netns_fds)?;
        namespace.state_mut().attach(request, inode);
        self.commit(&owner)
    }

    /// Removes a network, and answers on `plugin`. With `reset`, the supervisor answers, once it has reset the
    /// connections that were switched through that network.
    pub(crate) fn detach(&mut self, owner: &str, network_id: String, reset: bool, plugin: &Channel) -> io::Result<()> {
        let Some(namespace) = self.namespaces.get_mut(owner) else { return plugin.send(&Answer::Done, &[]) };
        namespace.state_mut().detach(&network_id);
        if namespace.state().is_torn_down(namespace.has_ports()) {
            self.remove(owner);
            return plugin.send(&Answer::Done, &[]);
        }
        if !reset {
            namespace.order(Order::AwaitReload { network_id }, &[])?;
        }
        self.commit_or_warn(owner);
        match self.get(owner).filter(|_| reset) {
            Some(namespace) => namespace.order(Order::ResetDetached, &[plugin.as_fd()]),
            None => plugin.send(&Answer::Done, &[]),
        }
    }

    /// Records a container that is about to start, and tells the hook whether to add traps.
    pub(crate) fn announce(&mut self, mut request: Announce) -> io::Result<Answer> {
        admission::check_id(&request.id)?;
        let owner = request.owner.clone();
        if let Some(expected) = &mut request.expected {
            expected.networks.iter_mut().for_each(|network| self.settings.apply(network));
            // The plugin is yet to run, so a namespace that it has attached under this ID is an earlier run's.
            if self.get(&owner).is_some_and(|old| old.record().netns_inode != 0) {
                self.remove(&owner);
            }
        }
        let missing_feature = self.missing_feature.clone();
        let host = Host {
            has_features: missing_feature.is_none(),
            can_seal: self.supervisors.seal().problem().is_none(),
            can_guard_listeners: listener::can_be_guarded,
            listeners: self.listener_count(),
            rights: request.selinux_label.as_deref().map_or(selinux::Rights::ALL, selinux::rights_to),
        };
        let namespace = self.get_or_start(&owner)?;
        let Some((container, is_new_row)) = namespace.state_mut().admit(request, &host) else {
            return Ok(Answer::Leave(Unsupervised::Limit));
        };
        if is_new_row {
            namespace.journal().clear_row(container.row);
        }
        let name = namespace.state().name(container.row);
        match (container.unsupervised, missing_feature) {
            (Some(Unsupervised::Kernel), Some(feature)) => warn!("{name} runs unswitched: the kernel lacks {feature}"),
            (Some(_), _) => info!("{name} runs unswitched: {}", container.unsupervised_text().unwrap_or_default()),
            (None, _) => {}
        }
        self.commit(&owner)?;
        Ok(container.unsupervised.map_or(Answer::Supervise(container.traps), Answer::Leave))
    }

    /// The plugin has missed the answer to [`Self::attach`], so the hook will find no record, unless this one is just
    /// in time. Then its announcement replaces the entry, so nothing is logged here.
    pub(crate) fn note_unanswered_plugin(&mut self, owner: &str) {
        let Some(state) = self.state_mut(owner).filter(|state| state.record().containers.is_empty()) else { return };
        state.add_unsupervised_owner(Unsupervised::NoAnswer);
        self.commit_or_warn(owner);
    }

    /// Notes it if the owner ran before it had a bypass network: it has no filter, and cannot be given one. That takes a
    /// search of all processes, so call this only once the hook has had time to announce a container that is starting.
    pub(crate) fn check_hook(&mut self, owner: &str) {
        let is_missed = |record: &Record| record.container(owner).is_none() && processes::is_running(record, owner);
        let Some(state) = self.state_mut(owner).filter(|state| is_missed(state.record())) else { return };
        info!("{} runs unswitched: {}", state.name(0), Unsupervised::NoHook.text());
        state.add_unsupervised_owner(Unsupervised::NoHook);
        self.commit_or_warn(owner);
    }

    /// The hook has missed the answer to [`Self::announce`], so it adds no traps.
    pub(crate) fn note_unanswered_hook(&mut self, owner: &str, id: &str) {
        let Some(state) = self.state_mut(owner) else { return };
        let Some(row) = state.mark_unanswered(id) else { return };
        info!("{} runs unswitched: {}", state.name(row), Unsupervised::NoAnswer.text());
        self.commit_or_warn(owner);
    }

    /// Gives the port helper's connection to the supervisor. If there is none to take the ports, the helper relays
    /// their clients, and asks again later.
    pub(crate) fn publish_ports(&self, owner: &str, helper: &Channel) -> io::Result<()> {
        let attached = self.get(owner).filter(|found| found.netns_fds().is_some());
        attached.map_or(Ok(()), |found| found.order(Order::Helper, &[helper.as_fd()]))
    }

    pub(crate) fn note_ports_changed(&mut self, owner: &str) {
        self.changed.send_replace(());
        self.remove_if_torn_down(owner);
    }

    /// Takes a seccomp listener, even of a namespace that has no record: its calls have to be answered.
    pub(crate) fn add_listener(&mut self, hello: &RuntimeHello, serial: u64, listener: OwnedFd) -> io::Result<()> {
        let total = self.listener_count();
        let namespace = self.get_or_start(&hello.owner)?;
        if namespace.state().listeners().contains_key(&serial) {
            return Ok(());
        }
        admission::check_listener(namespace.state(), total)?;
        let is_first = !namespace.state().is_supervising(&hello.container);
        namespace.add_listener(serial, &hello.container, listener.as_fd())?;
        if is_first {
            self.commit_or_warn(&hello.owner);
        }
        Ok(())
    }

    pub(crate) fn remove_listener(&mut self, owner: &str, serial: u64) {
        let removed = self.namespaces.get_mut(owner).and_then(|found| found.remove_listener(serial));
        let Some(container_ended) = removed else { return };
        if container_ended {
            self.commit_or_warn(owner);
        }
        self.remove_if_torn_down(owner);
    }

    /// Saves a network's mode, and gives it to the containers that run on the network.
    pub(crate) fn set_network_mode(&mut self, network_id: &str, set: SetMode) -> io::Result<()> {
        self.settings.change(|values| values.set_mode(network_id, set))?;
        self.apply_mode(network_id, set.mode)
    }

    /// Gives whether there is such a container.
    pub(crate) fn set_container_mode(&mut self, owner: &str, id: &str, max_mode: Mode) -> io::Result<bool> {
        let found = self.state_mut(owner).is_some_and(|state| state.set_container_mode(id, max_mode));
        if found { self.commit(owner).map(|()| true) } else { Ok(false) }
    }

    /// Applies the saved modes again: an earlier daemon may have died before it had given one to every container.
    pub(crate) fn restore_modes(&mut self, definitions: &Definitions) {
        for mut network in definitions.networks.iter().map(|found| found.network.clone()) {
            self.settings.apply(&mut network);
            if let Err(error) = self.apply_mode(&network.id, network.options.mode) {
                warn!("a container on network {} may keep its old mode: {error}", network.name);
            }
        }
    }

    /// Notes a directory other than the usual one in which Podman stores networks.
    pub(crate) fn add_network_directory(&mut self, directory: PathBuf) -> io::Result<()> {
        self.settings.change(|values| values.network_directories.extend([directory]))?;
        self.changed.send_replace(());
        Ok(())
    }

    /// Drops the settings of networks and directories that no longer exist.
    pub(crate) fn forget_removed_networks(&mut self, definitions: &Definitions) {
        let attached = self.namespaces.values().flat_map(|namespace| &namespace.record().attachments);
        let networks = definitions.networks.iter().map(|found| &found.network).chain(attached.map(|to| &to.network));
        let ids: Vec<_> = networks.map(|network| &network.id).collect();
        self.policy_files.retain(|id| !definitions.complete || ids.contains(&id));
        if definitions.complete {
            self.secrets.sweep(ids.iter().map(|&id| id.clone()).collect());
        }
        let forgotten = self.settings.change(|values| {
            values.modes.retain(|id, _| !definitions.complete || ids.contains(&id));
            values.network_directories.retain(|directory| !matches!(directory.try_exists(), Ok(false)));
        });
        if let Err(error) = forgotten {
            warn!("the settings of a removed network stay: {error}");
        }
    }

    pub(crate) fn stop_supervisors(&self) {
        self.namespaces().for_each(|namespace| drop(namespace.order(Order::Stop, &[])));
    }

    /// A last try at shutdown, so that the next daemon does not undo what this one could not save.
    pub(crate) fn save_unsaved(&self) {
        for state in self.namespaces().map(Namespace::state).filter(|state| state.is_unsaved()) {
            if let Err(error) = records::save(&self.paths, state.record()) {
                warn!("the next daemon gets an old record of {}: {error}", state.name(0));
            }
        }
    }

    /// Serves a namespace of an earlier daemon. After a failure, another call goes on from where this one stopped.
    fn resume(&mut self, record: &Record, stored: &mut StoredFds) -> io::Result<()> {
        if !self.namespaces.contains_key(&record.owner) {
            self.start(record.clone(), stored)?;
        }
        self.changed.send_replace(());
        self.namespaces.get_mut(&record.owner).ok_or(io::ErrorKind::NotFound)?.restore(record, stored)
    }

    /// Lets the supervisor of a namespace that has been resumed answer calls. The policies must be published by then.
    fn release(&mut self, owner: &str, stored: &mut StoredFds) -> io::Result<()> {
        self.namespaces.get_mut(owner).ok_or(io::ErrorKind::NotFound)?.resume(stored)
    }

    /// Removes namespaces whose teardown never came. Gives whether there are unused ones that it is too early to judge.
    fn sweep(&mut self, now: Instant) -> bool {
        let judge = |found: &Namespace| found.state().sweep(found.has_ports(), now, processes::namespace_exists);
        let verdicts: Vec<_> = self.namespaces.iter().map(|(owner, found)| (owner.clone(), judge(found))).collect();
        verdicts.iter().filter(|(_, verdict)| *verdict == Sweep::Remove).for_each(|(owner, _)| self.remove(owner));
        verdicts.iter().any(|(_, verdict)| *verdict == Sweep::TooEarly)
    }

    fn state_mut(&mut self, owner: &str) -> Option<&mut State> {
        self.namespaces.get_mut(owner).map(Namespace::state_mut)
    }

    fn listener_count(&self) -> usize {
        self.namespaces().map(|namespace| namespace.state().listeners().len()).sum()
    }

    fn start(&mut self, record: Record, stored: &StoredFds) -> io::Result<&Namespace> {
        let owner = record.owner.clone();
        let namespace = Namespace::start(State::new(record, Instant::now()), stored, &self.supervisors)?;
        self.meter.resume(namespace.account());
        let _ = self.new_links.send(Arc::clone(namespace.link()));
        Ok(self.namespaces.entry(owner).or_insert(namespace))
    }

    /// For each step of a container's start, whichever comes first. It also puts the namespace's sweep off.
    fn get_or_start(&mut self, owner: &str) -> io::Result<&mut Namespace> {
        admission::check_id(owner)?;
        if !self.namespaces.contains_key(owner) {
            admission::check_namespace(self.namespaces.len())?;
            self.start(new_record(owner), &StoredFds::default())?.order(Order::Start { recovering: false }, &[])?;
        }
        let namespace = self.namespaces.get_mut(owner).ok_or(io::ErrorKind::NotFound)?;
        namespace.state_mut().touch(Instant::now());
        Ok(namespace)
    }

    /// Gives the mode to every namespace on the network, even if one of them fails.
    fn apply_mode(&mut self, network_id: &str, mode: Mode) -> io::Result<()> {
        let mut owners: Vec<_> = self.namespaces.keys().cloned().collect();
        owners.retain(|owner| self.state_mut(owner).is_some_and(|state| state.set_network_mode(network_id, mode)));
        owners.iter().map(|owner| self.commit(owner)).fold(Ok(()), Result::and)
    }

    /// Saves a changed record, and tells its supervisor and the subscribers. The change holds even if it is not saved.
    fn commit(&mut self, owner: &str) -> io::Result<()> {
        self.changed.send_replace(());
        // The policies come first, so that no supervisor knows of a network without them.
        let enforced = self.enforce(Some(owner));
        let Some(namespace) = self.namespaces.get_mut(owner) else { return Ok(()) };
        let saved = records::save(&self.paths, namespace.record());
        namespace.state_mut().set_unsaved(saved.is_err());
        namespace.send_record().and(saved).and(enforced)
    }

    /// For a change that cannot be refused, and whose caller has to go on.
    fn commit_or_warn(&mut self, owner: &str) {
        if let Err(error) = self.commit(owner) {
            warn!("container {owner:.12}: {error}");
        }
    }

    /// A namespace that the plugin has not attached yet is still starting, and is left to the sweep.
    fn remove_if_torn_down(&mut self, owner: &str) {
        let attached = self.get(owner).filter(|found| found.netns_fds().is_some());
        if attached.is_some_and(|found| found.state().is_torn_down(found.has_ports())) {
            self.remove(owner);
        }
    }

    fn remove(&mut self, owner: &str) {
        if let Some(namespace) = self.namespaces.remove(owner) {
            let _ = std::fs::remove_file(self.paths.record(owner));
            self.meter.end(namespace.account());
            namespace.end();
            let _ = self.enforce(Some(owner));
            self.changed.send_replace(());
        }
    }
}
