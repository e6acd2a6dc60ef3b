//! Starting the seal, and keeping its ports in systemd's store, where they outlive the daemon.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use tracing::warn;

use crate::net::switched::Seal;
use crate::net::view;
use crate::shared::store::Stored;

/// Takes the port of an earlier daemon if it still serves. Sockets that were sealed with it may be open.
pub(super) fn start(stored: &[(Stored, OwnedFd)]) -> Seal {
    let held = stored.iter().filter_map(|(name, _)| if let Stored::Seal { port } = name { Some(*port) } else { None });
    let seal = Seal::start(held.collect(), view::has_vrf(), |port, holder| keep(port, holder.as_fd()));
    seal.lack().inspect(|lack| warn!("host sockets are pinned to an interface, not sealed: {lack}"));
    seal
}

/// The port stays held for as long as the user's systemd runs.
pub(super) fn keep(port: u16, holder: BorrowedFd<'_>) {
    Stored::Seal { port }.keep(holder);
    // Should systemd refuse it, this copy holds the port while the daemon lives.
    std::mem::forget(holder.try_clone_to_owned());
}
