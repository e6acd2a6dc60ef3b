//! The main thread's handle on one network namespace and its supervisor.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use bypassd_core::record::Record;
use bypassd_sys::process::Tid;
use bypassd_sys::procfs;

use super::link::Link;
use crate::shared::inbox::InboxOwner;
use crate::shared::journal::Journal;
use crate::shared::store::{Stored, short};
use crate::supervisor::{self, Context, Order, Published};

/// Podman's helpers and our own children enter a network namespace too. Only the container's own processes have files
/// such as `/etc/hostname` mounted from its bundle, `…/ID/userdata`.
pub fn processes_of(record: &Record, container: &str) -> impl Iterator<Item = Tid> + use<> {
    let bundle = format!("/{container}/userdata/");
    procfs::processes_in(record.netns_inode).filter(move |process| {
        let mounts = std::fs::read(format!("/proc/{}/mountinfo", process.0)).unwrap_or_default();
        String::from_utf8_lossy(&mounts)
            .lines()
            .filter_map(|mount| mount.split(' ').nth(3))
            .any(|root| root.contains(&bundle))
    })
}

pub struct Namespace {
    pub record: Record,
    pub journal: Arc<Journal>,
    pub published: Arc<Published>,
    /// The container's and Podman's network namespaces, once the plugin has run.
    pub descriptors: Option<Arc<[OwnedFd; 2]>>,
    /// The container of each seccomp listener, by serial number.
    pub listeners: BTreeMap<u64, String>,
    /// The record's file is behind, because it could not be written.
    pub unsaved: bool,
    pub link: Arc<Link>,
    _inbox_owner: InboxOwner,
    pub touched: Instant,
}

impl Namespace {
    /// `journal` and `crash_store` are those that an earlier daemon stored, if it did.
    pub fn start(
        record: Record,
        journal: Option<OwnedFd>,
        crash_store: Option<OwnedFd>,
        context: &Arc<Context>,
    ) -> io::Result<Self> {
        let complain =
            |error: &io::Error| tracing::error!("calls in flight in {:.12} hang until a signal: {error}", record.owner);
        let journal = Arc::new(match journal.and_then(|file| Journal::open(file.as_fd()).inspect_err(complain).ok()) {
            Some(journal) => journal,
            None => {
                let (journal, file) = Journal::create()?;
                let name = Stored::Journal { owner: record.owner.clone() };
                name.forget();
                name.keep(file.as_fd());
                journal
            }
        });
        let (fresh, inbox_owner) =
            (crash_store.is_none(), InboxOwner::new(context.inboxes(), &record.owner, crash_store)?);
        if fresh {
            let name = Stored::CrashStore { owner: record.owner.clone() };
            name.forget();
            name.keep(inbox_owner.crash_store());
        }
        let published = Arc::<Published>::default();
        let name = short(&record.owner).to_owned();
        let handles = supervisor::Handles {
            context: Arc::clone(context),
            journal: Arc::clone(&journal),
            published: Arc::clone(&published),
            inbox: inbox_owner.inbox_handle(),
        };
        let link = Arc::new(Link::new(supervisor::spawn(name, handles)?)?);
        Ok(Self {
            record,
            journal,
            published,
            descriptors: None,
            listeners: BTreeMap::new(),
            unsaved: false,
            link,
            _inbox_owner: inbox_owner,
            touched: Instant::now(),
        })
    }

    pub fn order(&self, order: Order, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.link.order(order, fds)
    }

    /// Tells the supervisor what the record now says.
    pub fn brief(&self) -> io::Result<()> {
        let fds: Vec<_> = self.descriptors.iter().flat_map(|both| both.iter().map(AsFd::as_fd)).collect();
        self.order(Order::Record(Box::new(self.record.clone())), &fds)
    }

    pub fn stored_namespaces(&self) -> [Stored; 2] {
        let owner = || self.record.owner.clone();
        [Stored::OwnNamespace { owner: owner() }, Stored::PodmanNamespace { owner: owner() }]
    }

    pub fn stored_listener(&self, serial: u64, container: &str) -> Stored {
        Stored::Listener { owner: self.record.owner.clone(), container: container.to_owned(), serial }
    }

    pub fn is_supervising(&self, container: &str) -> bool {
        self.listeners.values().any(|id| id == container)
    }

    pub fn is_publishing(&self) -> bool {
        !self.published.is_empty()
    }

    /// Whether Podman still has its file for the namespace, or a process is in it.
    pub fn is_in_use(&self) -> bool {
        self.record.netns_path.exists() || self.has_processes()
    }

    fn has_processes(&self) -> bool {
        // Our own children step in for a moment, to make sockets there.
        let is_foreign = |process| procfs::status(process, "PPid", 0).is_ok_and(|parent| parent != std::process::id());
        procfs::processes_in(self.record.netns_inode).any(is_foreign)
    }

    /// Whether this container has a process in the namespace.
    pub fn runs(&self, container: &str) -> bool {
        processes_of(&self.record, container).next().is_some()
    }

    /// Whether it has one under a seccomp filter, which the runtime installs shortly before the program starts.
    pub fn runs_filtered(&self, container: &str) -> bool {
        let is_filtered =
            |process| procfs::status(process, "Seccomp", 0).is_ok_and(|mode| mode == libc::SECCOMP_MODE_FILTER);
        processes_of(&self.record, container).any(is_filtered)
    }

    /// A container's name for the log, or the start of its ID.
    pub fn label(&self, row: usize) -> &str {
        let container = self.record.containers.iter().find(|container| container.row == row);
        let (name, id) = container.map_or((&self.record.name, &self.record.owner), |found| (&found.name, &found.id));
        if name.is_empty() { short(id) } else { name }
    }

    /// Lets the supervisor end, and takes all that is the namespace's out of systemd's store.
    pub fn end(self) {
        self.link.close();
        let listeners = self.listeners.iter().map(|(&serial, container)| self.stored_listener(serial, container));
        let journal = Stored::Journal { owner: self.record.owner.clone() };
        let crash_store = Stored::CrashStore { owner: self.record.owner.clone() };
        listeners.chain(self.stored_namespaces()).chain([journal, crash_store]).for_each(|name| name.forget());
    }
}
