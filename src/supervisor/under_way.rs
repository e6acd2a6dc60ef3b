//! The switches that receivers are carrying out without the supervisor's lock, so that other work can wait for them.
//! A switch never takes that lock, so waiting with it held cannot deadlock.

use std::sync::Arc;

use bypassd_sys::process::TargetFd;
use parking_lot::{ArcMutexGuard, Mutex, RawMutex};

use super::process::Task;

/// The switch has ended once this is dropped.
pub(crate) type Running = ArcMutexGuard<RawMutex, ()>;

struct Entry {
    table: usize,
    fd: TargetFd,
    running: Arc<Mutex<()>>,
}

#[derive(Default)]
pub(crate) struct UnderWay(Vec<Entry>);

impl UnderWay {
    /// Notes that the task's descriptor `fd` is about to be replaced.
    pub(crate) fn begin(&mut self, task: &Task, fd: TargetFd) -> Running {
        let running = Arc::new(Mutex::new(()));
        self.0.retain(|entry| entry.running.is_locked());
        self.0.push(Entry { table: task.table_id(), fd, running: Arc::clone(&running) });
        running.lock_arc()
    }

    /// Waits until no other thread's call is replacing this descriptor.
    pub(crate) fn wait_for(&self, task: &Task, fd: TargetFd) {
        let is_same = |entry: &&Entry| entry.fd == fd && entry.running.is_locked() && entry.table == task.table_id();
        self.0.iter().filter(is_same).for_each(|entry| drop(entry.running.lock()));
    }

    pub(crate) fn wait_for_all(&self) {
        self.0.iter().for_each(|entry| drop(entry.running.lock()));
    }
}
