//! What threads know of each other's namespaces. No lock here is held across anything that can wait.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use bypassd_sys::lock;
use bypassd_sys::process::{PidFd, TargetFd, Tid};

use super::{CrashStore, Queue};

/// For one namespace: pairs that wait for `accept`, and ports whose listeners are known.
const MAX_OFFERS: usize = 4096;
const MAX_PORTS: usize = 4096;

/// Every namespace's inbox, for the threads that send to one. Clones share it.
#[derive(Clone, Default)]
pub struct Directory(Arc<Entries>);

#[derive(Default)]
struct Entries {
    owners: Mutex<BTreeMap<Arc<str>, Arc<InboxHandle>>>,
    /// With the network's ID. Two networks never have one address at once, since Podman routes between them.
    addresses: Mutex<BTreeMap<IpAddr, (String, Arc<InboxHandle>)>>,
    /// How many descriptors all crash stores hold together.
    stored: Arc<AtomicUsize>,
}

impl Directory {
    pub(super) fn of_owner(&self, owner: &str) -> Option<Arc<InboxHandle>> {
        lock(&self.0.owners).get(owner).cloned()
    }

    /// `to` must not be mapped. The listener may have closed since it was noted: the bridge has the last word.
    pub fn neighbour(&self, network_id: &str, to: SocketAddr) -> Option<Neighbour> {
        let inbox_handle = lock(&self.0.addresses)
            .get(&to.ip())
            .filter(|entry| entry.0 == network_id)
            .map(|entry| Arc::clone(&entry.1))?;
        let ranked = |listener: &Listener| Some((listener.rank(to.ip())?, *listener));
        let (_, listener) =
            lock(&inbox_handle.listeners).get(&to.port())?.iter().filter_map(ranked).max_by_key(|found| found.0)?;
        let selinux_label = lock(&inbox_handle.selinux_label).clone();
        listener.takes_pairs.then(|| Neighbour {
            owner: Arc::clone(&inbox_handle.owner),
            netns_cookie: inbox_handle.netns_cookie.load(Relaxed),
            ipv6: listener.address.is_ipv6(),
            guards_streams: inbox_handle.guards_streams.load(Relaxed),
            selinux_label,
            deferring: listener.deferring,
            inbox_handle,
        })
    }
}

/// A handle on the main thread's descriptor table.
pub(super) fn main_table() -> io::Result<PidFd> {
    PidFd::of_process(Tid(std::process::id() as i32))
}

/// A program's listener, as far as a client's supervisor needs to know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub address: SocketAddr,
    pub only_v6: bool,
    pub deferring: bool,
    pub takes_pairs: bool,
}

impl Listener {
    /// `None` if it gets no client of `to`. The kernel picks the listener for which this is highest.
    fn rank(&self, to: IpAddr) -> Option<(bool, bool)> {
        let bound = self.address.ip().to_canonical();
        let wildcard = bound.is_unspecified() && if to.is_ipv4() { !self.only_v6 } else { bound.is_ipv6() };
        (bound == to || wildcard).then_some((bound == to, self.address.is_ipv4()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Open,
    Confirmed,
    /// Withdrawn, or claimed.
    Gone,
}

/// One namespace, to those who send to it.
pub struct InboxHandle {
    directory: Directory,
    last_offer: AtomicU64,
    owner: Arc<str>,
    /// The inbox and the vault in the main thread's table, for as long as they are open there.
    queues: Mutex<Option<[TargetFd; 2]>>,
    netns_cookie: AtomicU64,
    guards_streams: AtomicBool,
    selinux_label: Mutex<Option<String>>,
    listeners: Mutex<HashMap<u16, Vec<Listener>>>,
    offers: Mutex<HashMap<u64, Decision>>,
}

impl InboxHandle {
    fn borrow(&self, main: &PidFd, index: usize) -> io::Result<Queue> {
        let queues = lock(&self.queues);
        main.copy(queues.ok_or(io::ErrorKind::NotFound)?[index]).map(Queue::from)
    }

    pub(super) fn inbox(&self, main: &PidFd) -> io::Result<Queue> {
        self.borrow(main, 0)
    }

    pub(super) fn crash_store(&self, main: &PidFd) -> io::Result<Queue> {
        self.borrow(main, 1)
    }

    /// The inbox and the vault, for the supervisor.
    pub fn open(&self) -> io::Result<(Queue, Rc<CrashStore>)> {
        let main = main_table()?;
        Ok((self.inbox(&main)?, CrashStore::new(self.crash_store(&main)?, Arc::clone(&self.directory.0.stored))))
    }

    /// Names the addresses at which it takes pairs from now on, each with its network's ID.
    pub fn advertise(self: &Arc<Self>, netns_cookie: u64, addresses: &[(String, IpAddr)]) {
        self.netns_cookie.store(netns_cookie, Relaxed);
        let mut all = lock(&self.directory.0.addresses);
        all.retain(|_, (_, inbox_handle)| !Arc::ptr_eq(inbox_handle, self));
        if lock(&self.queues).is_some() {
            all.extend(addresses.iter().map(|(network, address)| (*address, (network.clone(), Arc::clone(self)))));
        }
    }

    /// Whether every container in it that can accept a pair has the traps that a joined one needs.
    pub fn set_guards_streams(&self, guards: bool) {
        self.guards_streams.store(guards, Relaxed);
    }

    /// The label that the server's end of a pair has to carry.
    pub fn set_selinux_label(&self, label: Option<String>) {
        *lock(&self.selinux_label) = label;
    }

    /// Notes a listener. We never learn of a `close`, so a `fresh` one puts out those that it could not listen beside.
    pub fn note(&self, listener: Listener, fresh: bool) {
        let mut ports = lock(&self.listeners);
        // Each is noted again at its next `accept`.
        if ports.len() >= MAX_PORTS {
            ports.clear();
        }
        let known = ports.entry(listener.address.port()).or_default();
        let covers = |one: &Listener, other: &Listener| one.rank(other.address.ip().to_canonical()).is_some();
        known.retain(|old| {
            old.address != listener.address && !(fresh && (covers(old, &listener) || covers(&listener, old)))
        });
        known.push(listener);
    }

    /// No more pairs are offered for this port until a listener is noted.
    pub fn forget(&self, port: u16) {
        lock(&self.listeners).remove(&port);
    }

    pub(super) fn open_offer(&self) -> io::Result<u64> {
        let (mut offers, number) = (lock(&self.offers), self.last_offer.fetch_add(1, Relaxed) + 1);
        if offers.len() >= MAX_OFFERS {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        offers.insert(number, Decision::Open);
        Ok(number)
    }

    pub(super) fn confirm(&self, offer: u64) {
        lock(&self.offers).entry(offer).and_modify(|decision| *decision = Decision::Confirmed);
    }

    pub fn decision(&self, offer: u64) -> Decision {
        lock(&self.offers).get(&offer).copied().unwrap_or(Decision::Gone)
    }

    /// Of the server that claims an offer and the client that withdraws it, only the first gets `true`.
    pub fn settle(&self, offer: u64) -> bool {
        lock(&self.offers).remove(&offer).is_some()
    }
}

/// The main thread's hold on a namespace's queues. Nothing reaches the namespace once this is dropped.
pub struct InboxOwner {
    inbox_handle: Arc<InboxHandle>,
    queues: [Queue; 2],
}

impl InboxOwner {
    /// `crash_store` is the one that an earlier daemon stored, if there is one.
    pub fn new(directory: &Directory, owner: &str, crash_store: Option<OwnedFd>) -> io::Result<Self> {
        let queues = [Queue::new()?, crash_store.map_or_else(Queue::new, |stored| Ok(stored.into()))?];
        let numbers = queues.each_ref().map(|queue| TargetFd(queue.as_fd().as_raw_fd()));
        let (netns_cookie, guards_streams, selinux_label, listeners, offers) = Default::default();
        let inbox_handle = Arc::new(InboxHandle {
            directory: directory.clone(),
            last_offer: AtomicU64::new(0),
            owner: owner.into(),
            queues: Mutex::new(Some(numbers)),
            netns_cookie,
            guards_streams,
            selinux_label,
            listeners,
            offers,
        });
        lock(&directory.0.owners).insert(owner.into(), Arc::clone(&inbox_handle));
        Ok(Self { inbox_handle, queues })
    }

    pub fn inbox_handle(&self) -> Arc<InboxHandle> {
        Arc::clone(&self.inbox_handle)
    }

    pub fn crash_store(&self) -> BorrowedFd<'_> {
        self.queues[1].as_fd()
    }
}

impl Drop for InboxOwner {
    fn drop(&mut self) {
        *lock(&self.inbox_handle.queues) = None;
        self.inbox_handle.advertise(0, &[]);
        lock(&self.inbox_handle.directory.0.owners)
            .retain(|_, inbox_handle| !Arc::ptr_eq(inbox_handle, &self.inbox_handle));
    }
}

/// A container on this host whose listener can take a pair.
#[derive(Clone)]
pub struct Neighbour {
    pub owner: Arc<str>,
    pub netns_cookie: u64,
    /// The listener's family, which the server's end must have.
    pub ipv6: bool,
    pub guards_streams: bool,
    pub selinux_label: Option<String>,
    pub(super) deferring: bool,
    pub(super) inbox_handle: Arc<InboxHandle>,
}
