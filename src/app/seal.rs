//! Reserving the seal's port. A sealed host socket may connect from that port alone, and cannot while another socket
//! holds it. So the holder goes into systemd's store, where it outlives the daemon.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use tracing::{info, warn};

use crate::net::switched::Seal;
use crate::net::view;
use crate::shared::store::Stored;

/// Takes the port of an earlier daemon if it still serves. Sockets that were sealed with it may be open.
pub(super) fn start(stored: &[(Stored, OwnedFd)]) -> Seal {
    let held = stored.iter().filter_map(|(name, _)| if let Stored::Seal { port } = name { Some(*port) } else { None });
    let seal = Seal::start(held.collect(), view::has_vrf(), |port, holder| keep(port, holder.as_fd()));
    seal.problem().inspect(|why| warn!("host sockets are pinned to an interface, not sealed: {why}"));
    seal
}

pub(super) fn moved(port: u16, holder: BorrowedFd<'_>) {
    info!("net.ipv4.ip_local_port_range has changed, so the seal moves to port {port}");
    keep(port, holder);
}

/// The port stays held for as long as the user's systemd runs.
fn keep(port: u16, holder: BorrowedFd<'_>) {
    Stored::Seal { port }.keep(holder);
    // Should systemd refuse it, this copy holds the port while the daemon lives.
    std::mem::forget(holder.try_clone_to_owned());
}
