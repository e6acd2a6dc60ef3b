//! Copies of the sockets of clients that wait for `accept`, so that they outlive a crash or a restart of the daemon.
//! They lie in a Unix socket's queue, which systemd's descriptor store keeps open meanwhile.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use parking_lot::Mutex;

use super::{InboxMessage, MessageQueue};

/// For all crash stores together. The kernel counts queued descriptors for each user, and no program of that user
/// can pass any more once they exceed its `RLIMIT_NOFILE`, which is commonly 1024.
const MAX_DESCRIPTORS: usize = 512;

#[derive(Debug)]
pub(crate) struct CrashStore {
    queue: MessageQueue,
    /// The descriptors in all crash stores.
    total: Arc<AtomicUsize>,
    /// The numbers of the stored clients, in the queue's order.
    order: Mutex<VecDeque<u64>>,
    next_number: AtomicU64,
    /// The daemon is stopping, and what the queue holds is for the next one.
    frozen: AtomicBool,
}

/// One client's entry in a crash store. Dropping it takes the copies out.
#[derive(Debug)]
pub(crate) struct StoredClient {
    crash_store: Arc<CrashStore>,
    number: u64,
    descriptors: usize,
}

impl CrashStore {
    pub(crate) fn new(queue: MessageQueue, total: Arc<AtomicUsize>) -> Arc<Self> {
        let (order, next_number, frozen) = Default::default();
        Arc::new(Self { queue, total, order, next_number, frozen })
    }

    /// Takes out the next client that an earlier daemon left. Take them all before the first [`Self::put`].
    pub(crate) fn recover(&self) -> Option<(Option<InboxMessage>, Vec<OwnedFd>)> {
        self.queue.receive()
    }

    /// `None` if there is no room. Once frozen, for the moment of a restart, only the queue's own size limits it.
    pub(crate) fn put(self: &Arc<Self>, message: &InboxMessage, sockets: &[BorrowedFd<'_>]) -> Option<StoredClient> {
        let held = self.total.fetch_add(sockets.len(), Relaxed) + sockets.len();
        let number = self.next_number.fetch_add(1, Relaxed);
        let stored = StoredClient { crash_store: Arc::clone(self), number, descriptors: sockets.len() };
        let sent = (held <= MAX_DESCRIPTORS || self.frozen.load(Relaxed)) && self.queue.send(message, sockets).is_ok();
        sent.then(|| self.order.lock().push_back(number)).map(|()| stored)
    }

    /// From now on, dropping a [`StoredClient`] leaves its copies for the next daemon.
    pub(crate) fn freeze(&self) {
        self.frozen.store(true, Relaxed);
    }

    /// Only the head of the queue can be removed. Clients mostly leave in order; otherwise those ahead go to the back.
    fn remove(&self, number: u64) {
        let mut order = self.order.lock();
        let Some(ahead) = order.iter().position(|&other| other == number).filter(|_| !self.frozen.load(Relaxed)) else {
            return;
        };
        for _ in 0..ahead {
            let (other, Some((Some(message), sockets))) = (order.pop_front(), self.queue.receive()) else { continue };
            let sent = self.queue.send(&message, &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>());
            order.extend(other.filter(|_| sent.is_ok()));
        }
        order.pop_front();
        self.queue.discard();
    }
}

impl Drop for StoredClient {
    fn drop(&mut self) {
        self.crash_store.remove(self.number);
        self.crash_store.total.fetch_sub(self.descriptors, Relaxed);
    }
}
