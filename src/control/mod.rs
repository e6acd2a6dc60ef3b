//! Showing and steering the daemon: one [`Model`], and a D-Bus and a varlink server over it.
//!
//! All of it runs on the main thread or in blocking tasks, and none of it talks to a supervisor.

mod changes;
mod cluster;
mod connections;
mod dbus;
mod explain;
mod model;
mod modes;
mod names;
mod sockmap;
mod status;
mod traffic;
mod varlink;

use std::sync::Arc;

use socket2::Socket;
use tokio::io::unix::AsyncFd;

use crate::cluster::ClusterStatus;
use crate::registry::SharedRegistry;
use crate::shared::warnings::Warnings;
use model::Model;

/// Returns at once: containers never wait for the bus.
pub fn start(registry: SharedRegistry, clusters: ClusterStatus, warnings: Warnings, varlink: AsyncFd<Socket>) {
    tokio::spawn(async move {
        let model = Model::start(registry, clusters);
        tokio::spawn(dbus::serve(Arc::clone(&model)));
        varlink::serve(model, warnings, varlink).await;
    });
}

fn is_owner(uid: u32) -> bool {
    uid == nix::unistd::geteuid().as_raw()
}
