//! The main thread's handle on one network namespace and its supervisor.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::unix::AsyncFd;

use crate::protocol::Channel;
use crate::state::store::Stored;
use crate::state::{Journal, Record};
use crate::supervisor::{self, Order, Published};
use crate::sys::{procfs, reactor};

/// How long a supervisor with a full inbox may hold up the main thread.
const PATIENCE: Duration = Duration::from_millis(100);

pub struct Namespace {
    pub record: Record,
    pub journal: Arc<Journal>,
    pub published: Arc<Published>,
    /// The container's and Podman's network namespaces, once the plugin has run.
    pub descriptors: Option<Arc<[OwnedFd; 2]>>,
    /// The container of each seccomp listener, by serial number.
    pub listeners: BTreeMap<u64, String>,
    pub(super) link: Arc<AsyncFd<Channel>>,
    pub(super) touched: Instant,
}

impl Namespace {
    /// `journal` is the one that an earlier daemon stored, if there is one.
    pub fn start(record: Record, journal: Option<OwnedFd>) -> io::Result<Self> {
        let journal = Arc::new(match journal.and_then(|file| Journal::open(file.as_fd()).ok()) {
            Some(journal) => journal,
            None => {
                let (journal, file) = Journal::create()?;
                let name = Stored::Journal { owner: record.owner.clone() };
                name.forget();
                name.keep(file.as_fd());
                journal
            }
        });
        let published = Arc::<Published>::default();
        let name = record.owner.chars().take(12).collect();
        let link = Arc::new(reactor::register(supervisor::spawn(name, Arc::clone(&journal), Arc::clone(&published))?)?);
        Ok(Self {
            record,
            journal,
            published,
            descriptors: None,
            listeners: BTreeMap::new(),
            link,
            touched: Instant::now(),
        })
    }

    pub fn order(&self, order: &Order, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let start = Instant::now();
        loop {
            match self.link.get_ref().send(order, fds) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && start.elapsed() < PATIENCE => {
                    std::thread::sleep(Duration::from_millis(1));
                }
                sent => return sent,
            }
        }
    }

    /// Tells the supervisor what the record now says.
    pub fn brief(&self) -> io::Result<()> {
        let fds: Vec<_> = self.descriptors.iter().flat_map(|both| both.iter().map(AsFd::as_fd)).collect();
        self.order(&Order::Record(Box::new(self.record.clone())), &fds)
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
        self.published.lock().is_ok_and(|ports| !ports.is_empty())
    }

    /// Whether Podman still has its file for the namespace, or a process is in it.
    pub fn is_in_use(&self) -> bool {
        self.record.netns_path.exists()
            || procfs::processes().any(|process| procfs::network_of(process) == Some(self.record.netns_inode))
    }

    /// A container's name for the log, or the start of its ID.
    pub fn label(&self, row: usize) -> &str {
        let container = self.record.containers.iter().find(|container| container.row == row);
        let (name, id) = container.map_or((&self.record.name, &self.record.owner), |found| (&found.name, &found.id));
        if name.is_empty() { id.get(..12).unwrap_or(id) } else { name }
    }

    /// Lets the supervisor end, and takes all that is the namespace's out of systemd's store.
    pub fn end(self) {
        let _ = self.link.get_ref().socket().shutdown(std::net::Shutdown::Both);
        let listeners = self.listeners.iter().map(|(&serial, container)| self.stored_listener(serial, container));
        let journal = Stored::Journal { owner: self.record.owner.clone() };
        listeners.chain(self.stored_namespaces()).chain([journal]).for_each(|name| name.forget());
    }
}
