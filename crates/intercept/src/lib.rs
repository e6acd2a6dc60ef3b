//! The interceptor: one process for a network with `proxy` or `inspect`, which carries the connections that the daemon
//! diverts. The daemon connects to each server and makes each decision, so this only moves bytes and opens TLS. It
//! outlives a restart of the daemon, and ends once it has been idle for a while.

mod authority;
mod capture;
mod connection;
mod daemon;
pub mod hello;
mod monitor;
pub mod secrets;
mod service;
mod tls;
pub mod trust;
mod wire;

use std::time::SystemTime;

pub use service::serve;

fn now_usec() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}
