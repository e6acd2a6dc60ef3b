//! How a thread finds another network namespace's inbox: by its owner, or by an address at which it takes pairs.
//! No lock here is held across anything that can wait.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use bypassd_sys::lock;
use bypassd_sys::process::{PidFd, TargetFd, Tid};

use super::{CrashStore, MessageQueue};

/// For one namespace: pairs that wait for `accept`, and ports whose listeners are known.
const MAX_OFFERS: usize = 4096;
const MAX_PORTS: usize = 4096;

/// Every namespace's inbox, for the threads that send to one. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct Directory(Arc<Entries>);

#[derive(Default)]
struct Entries {
    owners: Mutex<BTreeMap<Arc<str>, Arc<InboxHandle>>>,
    /// Each inbox comes with its network's ID. Two networks never share an address: Podman routes between them.
    addresses: Mutex<BTreeMap<IpAddr, (String, Arc<InboxHandle>)>>,
    /// How many descriptors all crash stores hold together.
    stored: Arc<AtomicUsize>,
}

impl Directory {
    pub(super) fn of_owner(&self, owner: &str) -> Option<Arc<InboxHandle>> {
        lock(&self.0.owners).get(owner).cloned()
    }

    /// The container that takes a pair for `to`, which must not be IPv4-mapped. Its listener may have closed since
    /// it was added, which the connection over the bridge will show.
    pub(crate) fn neighbour(&self, network_id: &str, to: SocketAddr) -> Option<Neighbour> {
        let handle = lock(&self.0.addresses)
            .get(&to.ip())
            .filter(|entry| entry.0 == network_id)
            .map(|entry| Arc::clone(&entry.1))?;
        let ranked = |listener: &PairListener| Some((listener.rank(to.ip())?, *listener));
        let (_, listener) =
            lock(&handle.listeners).get(&to.port())?.iter().filter_map(ranked).max_by_key(|found| found.0)?;
        let selinux_label = lock(&handle.selinux_label).clone();
        listener.takes_pairs.then(|| Neighbour {
            netns_cookie: handle.netns_cookie.load(Relaxed),
            ipv6: listener.address.is_ipv6(),
            guards_streams: handle.guards_streams.load(Relaxed),
            selinux_label,
            may_defer: listener.may_defer,
            handle,
        })
    }
}

/// A handle on the main thread's descriptor table.
pub(super) fn main_table() -> io::Result<PidFd> {
    PidFd::of_process(Tid(std::process::id() as i32))
}

/// A program's listener, as far as a neighbour's supervisor needs to know it to offer a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PairListener {
    pub(crate) address: SocketAddr,
    pub(crate) only_v6: bool,
    /// It has `TCP_DEFER_ACCEPT`, or may have by now.
    pub(crate) may_defer: bool,
    pub(crate) takes_pairs: bool,
}

impl PairListener {
    /// `None` if it gets no client of `to`. The kernel picks the listener for which this is highest.
    fn rank(&self, to: IpAddr) -> Option<(bool, bool)> {
        let bound = self.address.ip().to_canonical();
        let wildcard = bound.is_unspecified() && if to.is_ipv4() { !self.only_v6 } else { bound.is_ipv6() };
        (bound == to || wildcard).then_some((bound == to, self.address.is_ipv4()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OfferState {
    /// The client is still trying its connection over the bridge.
    Open,
    Confirmed,
    /// Withdrawn by the client, or claimed by the server.
    Closed,
}

/// What a namespace's supervisor shares with the threads that send to its inbox.
#[derive(Default)]
pub(crate) struct InboxHandle {
    directory: Directory,
    last_offer: AtomicU64,
    /// The inbox and the crash store in the main thread's table, for as long as they are open there.
    queues: Mutex<Option<[TargetFd; 2]>>,
    netns_cookie: AtomicU64,
    guards_streams: AtomicBool,
    selinux_label: Mutex<Option<String>>,
    listeners: Mutex<HashMap<u16, Vec<PairListener>>>,
    offers: Mutex<HashMap<u64, OfferState>>,
}

impl InboxHandle {
    fn copy_queue(&self, main: &PidFd, index: usize) -> io::Result<MessageQueue> {
        let queues = lock(&self.queues);
        main.copy(queues.ok_or(io::ErrorKind::NotFound)?[index]).map(MessageQueue::from)
    }

    pub(super) fn inbox(&self, main: &PidFd) -> io::Result<MessageQueue> {
        self.copy_queue(main, 0)
    }

    pub(super) fn crash_store(&self, main: &PidFd) -> io::Result<MessageQueue> {
        self.copy_queue(main, 1)
    }

    /// Copies the inbox and the crash store into the supervisor's descriptor table.
    pub(crate) fn open(&self) -> io::Result<(MessageQueue, Arc<CrashStore>)> {
        let main = main_table()?;
        Ok((self.inbox(&main)?, CrashStore::new(self.crash_store(&main)?, Arc::clone(&self.directory.0.stored))))
    }

    /// Names the addresses at which the namespace takes pairs from now on, each with its network's ID.
    pub(crate) fn advertise(self: &Arc<Self>, netns_cookie: u64, addresses: &[(String, IpAddr)]) {
        self.netns_cookie.store(netns_cookie, Relaxed);
        let mut all = lock(&self.directory.0.addresses);
        all.retain(|_, (_, handle)| !Arc::ptr_eq(handle, self));
        if lock(&self.queues).is_some() {
            all.extend(addresses.iter().map(|(network, address)| (*address, (network.clone(), Arc::clone(self)))));
        }
    }

    /// Whether every container here that can accept a pair has the traps that one joined by sockmap needs.
    pub(crate) fn set_guards_streams(&self, guards: bool) {
        self.guards_streams.store(guards, Relaxed);
    }

    /// The SELinux label that the server's end of a pair has to carry.
    pub(crate) fn set_selinux_label(&self, label: Option<String>) {
        *lock(&self.selinux_label) = label;
    }

    /// A `close` is not trapped, so a listener added `at_listen` replaces those that it could not listen beside.
    pub(crate) fn add_listener(&self, listener: PairListener, at_listen: bool) {
        let mut ports = lock(&self.listeners);
        // Each listener is added again at its next `accept`.
        if ports.len() >= MAX_PORTS {
            ports.clear();
        }
        let known = ports.entry(listener.address.port()).or_default();
        let covers = |one: &PairListener, other: &PairListener| one.rank(other.address.ip().to_canonical()).is_some();
        known.retain(|old| {
            old.address != listener.address && !(at_listen && (covers(old, &listener) || covers(&listener, old)))
        });
        known.push(listener);
    }

    /// No more pairs are offered for this port until a listener is added.
    pub(crate) fn remove_listeners(&self, port: u16) {
        lock(&self.listeners).remove(&port);
    }

    pub(super) fn open_offer(&self) -> io::Result<u64> {
        let (mut offers, number) = (lock(&self.offers), self.last_offer.fetch_add(1, Relaxed) + 1);
        if offers.len() >= MAX_OFFERS {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        offers.insert(number, OfferState::Open);
        Ok(number)
    }

    pub(super) fn confirm(&self, offer: u64) {
        lock(&self.offers).entry(offer).and_modify(|state| *state = OfferState::Confirmed);
    }

    pub(crate) fn offer_state(&self, offer: u64) -> OfferState {
        lock(&self.offers).get(&offer).copied().unwrap_or(OfferState::Closed)
    }

    /// The server calls this to claim an offer, and the client to withdraw it. Only the first gets `true`.
    pub(crate) fn close_offer(&self, offer: u64) -> bool {
        lock(&self.offers).remove(&offer).is_some()
    }
}

/// Keeps a namespace's inbox and crash store open in the main thread. Nothing can be sent once this is dropped.
pub(crate) struct InboxOwner {
    handle: Arc<InboxHandle>,
    queues: [MessageQueue; 2],
}

impl InboxOwner {
    /// `crash_store` is the one that an earlier daemon stored, if there is one.
    pub(crate) fn new(directory: &Directory, owner: &str, crash_store: Option<OwnedFd>) -> io::Result<Self> {
        let queues = [MessageQueue::new()?, crash_store.map_or_else(MessageQueue::new, |stored| Ok(stored.into()))?];
        let numbers = queues.each_ref().map(|queue| TargetFd(queue.as_fd().as_raw_fd()));
        let handle = Arc::new(InboxHandle {
            directory: directory.clone(),
            queues: Mutex::new(Some(numbers)),
            ..Default::default()
        });
        lock(&directory.0.owners).insert(owner.into(), Arc::clone(&handle));
        Ok(Self { handle, queues })
    }

    pub(crate) fn inbox_handle(&self) -> Arc<InboxHandle> {
        Arc::clone(&self.handle)
    }

    pub(crate) fn crash_store(&self) -> BorrowedFd<'_> {
        self.queues[1].as_fd()
    }
}

impl Drop for InboxOwner {
    fn drop(&mut self) {
        *lock(&self.handle.queues) = None;
        self.handle.advertise(0, &[]);
        lock(&self.handle.directory.0.owners).retain(|_, handle| !Arc::ptr_eq(handle, &self.handle));
    }
}

/// A container on this host whose listener can take a pair.
#[derive(Clone)]
pub(crate) struct Neighbour {
    pub(crate) netns_cookie: u64,
    /// The listener's family, which the server's end must have.
    pub(crate) ipv6: bool,
    pub(crate) guards_streams: bool,
    pub(crate) selinux_label: Option<String>,
    pub(super) may_defer: bool,
    pub(super) handle: Arc<InboxHandle>,
}
