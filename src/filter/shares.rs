//! Bounds the work that is under way for each address, so that no container crowds another out.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(super) struct Shares {
    each: usize,
    in_use: RefCell<HashMap<IpAddr, Arc<Semaphore>>>,
}

impl Shares {
    pub(super) fn new(each: usize) -> Self {
        Self { each, in_use: RefCell::default() }
    }

    pub(super) fn admit(&self, client: IpAddr) -> Option<OwnedSemaphorePermit> {
        let mut in_use = self.in_use.borrow_mut();
        in_use.retain(|_, share| Arc::strong_count(share) > 1);
        Arc::clone(in_use.entry(client).or_insert_with(|| Arc::new(Semaphore::new(self.each)))).try_acquire_owned().ok()
    }
}
