//! Copies of waiting clients' sockets, in a queue that systemd's store keeps open while the daemon is away.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{InboxMessage, Queue};

/// For all vaults together. The kernel counts queued descriptors for each user, and any program of that user can
/// pass no more once they exceed its `RLIMIT_NOFILE`, which is commonly 1024.
const MAX_DESCRIPTORS: usize = 512;

#[derive(Debug)]
pub struct CrashStore {
    queue: Queue,
    /// The descriptors in all crash stores.
    total: Arc<AtomicUsize>,
    /// The numbers of the deposits, in the queue's order.
    order: RefCell<VecDeque<u64>>,
    last: Cell<u64>,
    /// What it holds is for the next daemon.
    closed: Cell<bool>,
}

/// Dropping it takes the copies out of the vault.
#[derive(Debug)]
pub struct StoredClient {
    crash_store: Rc<CrashStore>,
    number: u64,
    descriptors: usize,
}

impl CrashStore {
    pub fn new(queue: Queue, total: Arc<AtomicUsize>) -> Rc<Self> {
        let (order, last, closed) = Default::default();
        Rc::new(Self { queue, total, order, last, closed })
    }

    /// Takes out what an earlier daemon left. Call it before the first deposit.
    pub fn leftovers(&self) -> impl Iterator<Item = (Option<InboxMessage>, Vec<OwnedFd>)> {
        std::iter::from_fn(|| self.queue.receive())
    }

    /// `None` if there is no room. For the moment of a restart, only the queue's own size counts.
    pub fn put(self: &Rc<Self>, message: &InboxMessage, sockets: &[BorrowedFd<'_>]) -> Option<StoredClient> {
        let held = self.total.fetch_add(sockets.len(), Relaxed) + sockets.len();
        let number = self.last.replace(self.last.get() + 1);
        let deposit = StoredClient { crash_store: Rc::clone(self), number, descriptors: sockets.len() };
        let sent = (held <= MAX_DESCRIPTORS || self.closed.get()) && self.queue.send(message, sockets).is_ok();
        sent.then(|| self.order.borrow_mut().push_back(number)).map(|()| deposit)
    }

    /// From now on nothing is taken out.
    pub fn close(&self) {
        self.closed.set(true);
    }

    /// Guests mostly leave in the order in which they came. Otherwise those ahead go round to the back.
    fn remove(&self, number: u64) {
        let mut order = self.order.borrow_mut();
        let Some(ahead) = order.iter().position(|&other| other == number).filter(|_| !self.closed.get()) else {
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
