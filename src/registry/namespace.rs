//! What the main thread holds for one network namespace: its supervisor, and its descriptors, whose copies in
//! systemd's store it keeps up to date.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use bypassd_core::ports::PublishedPort;
use bypassd_core::record::Record;
use nix::sys::stat::fstat;

use super::link::Link;
use super::state::State;
use crate::shared::inbox::InboxOwner;
use crate::shared::journal::Journal;
use crate::shared::meter::Account;
use crate::shared::store::{Stored, short};
use crate::supervisor::{self, Context, Order, Published};

/// What an earlier daemon has left of a namespace in systemd's store.
#[derive(Default)]
pub(super) struct StoredFds {
    pub(crate) journal: Option<OwnedFd>,
    pub(crate) crash_store: Option<OwnedFd>,
    /// The container's network namespace, and Podman's.
    pub(crate) netns: [Option<OwnedFd>; 2],
    /// Each with its serial number, and the short ID of its container.
    pub(crate) listeners: Vec<(u64, String, OwnedFd)>,
}

pub(crate) struct Namespace {
    state: State,
    journal: Arc<Journal>,
    account: Arc<Account>,
    published: Arc<Published>,
    netns_fds: Option<Arc<[OwnedFd; 2]>>,
    podman_inode: u64,
    link: Arc<Link>,
    _inbox_owner: InboxOwner,
}

impl Namespace {
    /// Starts the supervisor, with the `stored` journal and crash store if there are any.
    pub(super) fn start(state: State, stored: &StoredFds, context: &Arc<Context>) -> io::Result<Self> {
        let owner = state.record().owner.clone();
        let copy = |fd: &Option<OwnedFd>| fd.as_ref().map(OwnedFd::try_clone).transpose();
        let (journal, crash_store) = (copy(&stored.journal)?, copy(&stored.crash_store)?);
        let log = |error: &io::Error| tracing::error!("calls in flight in {owner:.12} hang until a signal: {error}");
        let journal = Arc::new(match journal.and_then(|file| Journal::open(file.as_fd()).inspect_err(log).ok()) {
            Some(journal) => journal,
            None => {
                let (journal, file) = Journal::create()?;
                Stored::Journal { owner: owner.clone() }.replace(file.as_fd());
                journal
            }
        });
        let inbox_owner = InboxOwner::new(context.inboxes(), &owner, crash_store)?;
        if stored.crash_store.is_none() {
            Stored::CrashStore { owner: owner.clone() }.replace(inbox_owner.crash_store());
        }
        let (published, account) = (Arc::<Published>::default(), Account::new(state.record(), Arc::clone(&journal)));
        let handles = supervisor::Handles {
            context: Arc::clone(context),
            journal: Arc::clone(&journal),
            account: Arc::clone(&account),
            published: Arc::clone(&published),
            inbox: inbox_owner.inbox_handle(),
        };
        let link = Arc::new(Link::new(supervisor::spawn(short(&owner).to_owned(), handles)?, owner)?);
        Ok(Self {
            state,
            journal,
            account,
            published,
            netns_fds: None,
            podman_inode: 0,
            link,
            _inbox_owner: inbox_owner,
        })
    }

    pub(crate) fn state(&self) -> &State {
        &self.state
    }

    pub(super) fn state_mut(&mut self) -> &mut State {
        &mut self.state
    }

    pub(crate) fn record(&self) -> &Record {
        self.state.record()
    }

    pub(crate) fn journal(&self) -> &Journal {
        &self.journal
    }

    pub(crate) fn account(&self) -> &Arc<Account> {
        &self.account
    }

    pub(crate) fn link(&self) -> &Arc<Link> {
        &self.link
    }

    /// The container's network namespace and Podman's, once the plugin has run.
    pub(crate) fn netns_fds(&self) -> Option<&Arc<[OwnedFd; 2]>> {
        self.netns_fds.as_ref()
    }

    /// 0 until the plugin has run.
    pub(super) fn podman_inode(&self) -> u64 {
        self.podman_inode
    }

    /// The inode of Podman's namespace, with [`Self::netns_fds`].
    pub(crate) fn podman_netns(&self) -> Option<(u64, Arc<[OwnedFd; 2]>)> {
        Some((self.podman_inode, Arc::clone(self.netns_fds.as_ref()?)))
    }

    /// The published ports that the port helper has handed over.
    pub(crate) fn ports(&self) -> Vec<PublishedPort> {
        self.published.list()
    }

    pub(crate) fn has_ports(&self) -> bool {
        !self.published.is_empty()
    }

    pub(super) fn order(&self, order: Order, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.link.order(order, fds)
    }

    pub(super) fn send_record(&self) -> io::Result<()> {
        self.account.follow(self.record());
        let fds: Vec<_> = self.netns_fds.iter().flat_map(|both| both.iter().map(AsFd::as_fd)).collect();
        self.order(Order::Record(Box::new(self.record().clone())), &fds)
    }

    pub(super) fn set_netns_fds(&mut self, fds: [OwnedFd; 2]) -> io::Result<()> {
        for (index, (name, new)) in self.netns_names().iter().zip(&fds).enumerate() {
            match &self.netns_fds {
                None => name.keep(new.as_fd()),
                Some(old) if fstat(&old[index])?.st_ino != fstat(new)?.st_ino => name.replace(new.as_fd()),
                Some(_) => {}
            }
        }
        self.hold_netns_fds(fds)
    }

    fn hold_netns_fds(&mut self, fds: [OwnedFd; 2]) -> io::Result<()> {
        (self.podman_inode, self.netns_fds) = (fstat(&fds[1])?.st_ino, Some(Arc::new(fds)));
        Ok(())
    }

    pub(super) fn add_listener(&mut self, serial: u64, container: &str, listener: BorrowedFd<'_>) -> io::Result<()> {
        self.send_listener(serial, container.to_owned(), listener)?;
        self.listener_name(serial, container).keep(listener);
        Ok(())
    }

    /// Gives whether the listener's container has ended, or `None` if there is no such listener.
    pub(super) fn remove_listener(&mut self, serial: u64) -> Option<bool> {
        let (container, ended) = self.state.remove_listener(serial)?;
        self.listener_name(serial, &container).forget();
        Some(ended)
    }

    /// Takes up the record and the network namespaces that an earlier daemon left.
    pub(super) fn restore(&mut self, record: &Record, stored: &mut StoredFds) -> io::Result<()> {
        if self.netns_fds.is_none() {
            // Between two tries, a `podman exec` may have started the namespace with an empty record.
            self.state.restore(record);
            match std::mem::take(&mut stored.netns) {
                [Some(own), Some(podman)] => self.hold_netns_fds([own, podman])?,
                _ => self.netns_names().iter().for_each(Stored::forget),
            }
        }
        Ok(())
    }

    /// Gives the supervisor the rest, and lets it start. What has been given leaves `stored`.
    pub(super) fn resume(&mut self, stored: &mut StoredFds) -> io::Result<()> {
        self.send_record()?;
        while let Some((serial, short_id, listener)) = stored.listeners.last() {
            let known = self.record().containers.iter().find(|known| short(&known.id) == short_id);
            self.send_listener(*serial, known.map_or(short_id, |known| &known.id).clone(), listener.as_fd())?;
            stored.listeners.pop();
        }
        self.order(Order::Start { recovering: true }, &[])
    }

    /// Lets the supervisor end, and takes the namespace's descriptors out of systemd's store.
    pub(super) fn end(self) {
        self.link.close();
        let listeners = self.state.listeners().iter().map(|(&serial, container)| self.listener_name(serial, container));
        let owner = || self.record().owner.clone();
        let others = [Stored::Journal { owner: owner() }, Stored::CrashStore { owner: owner() }];
        listeners.chain(self.netns_names()).chain(others).for_each(|name| name.forget());
    }

    fn send_listener(&mut self, serial: u64, container: String, listener: BorrowedFd<'_>) -> io::Result<()> {
        self.order(Order::Listener { serial, container: container.clone() }, &[listener])?;
        self.state.add_listener(serial, container);
        Ok(())
    }

    fn netns_names(&self) -> [Stored; 2] {
        let owner = || self.record().owner.clone();
        [Stored::OwnNamespace { owner: owner() }, Stored::PodmanNamespace { owner: owner() }]
    }

    fn listener_name(&self, serial: u64, container: &str) -> Stored {
        Stored::Listener { owner: self.record().owner.clone(), container: container.to_owned(), serial }
    }
}
