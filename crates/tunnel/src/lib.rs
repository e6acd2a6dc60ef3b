//! One process for each multinode network that has containers here. It carries all that is not switched through
//! WireGuard, and under `encrypt=on` puts TLS on the connections that are. It outlives a restart of the daemon.

mod device;
mod kernel_tls;
pub mod keys;
pub mod protocol;
mod service;
mod streams;
mod tls;
mod wireguard;

pub use service::serve;
