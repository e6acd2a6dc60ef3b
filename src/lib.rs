//! Host-speed TCP for rootless Podman containers. `docs/architecture.md` is the map.

pub mod cluster;
pub mod containers_conf;
pub mod control;
pub mod ctl;
pub mod daemon;
pub mod local;
pub mod policy;
pub mod ports;
pub mod protocol;
pub mod state;
pub mod supervisor;
pub mod switched;
pub mod sys;
pub mod view;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A supervisor outlives its own panic, so a poisoned lock has to go on working.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
