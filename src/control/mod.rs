//! Showing and steering the daemon: one [`Model`], and a D-Bus and a varlink server over it.
//!
//! All of it runs on the main thread or in blocking tasks, and none of it talks to a supervisor.

mod changes;
mod cluster;
mod connections;
mod dbus;
pub(crate) mod definitions;
mod explain;
mod model;
mod modes;
mod names;
mod sockmap;
mod status;
mod traffic;
mod varlink;

use std::sync::Arc;

use model::Model;
use socket2::Socket;
pub use status::STARTING;
use tokio::io::unix::AsyncFd;

use crate::daemon::Daemon;

/// Returns at once: containers never wait for the bus.
pub fn start(daemon: Daemon, varlink: AsyncFd<Socket>) {
    tokio::spawn(async move {
        let model = Model::start(daemon);
        tokio::spawn(dbus::serve(Arc::clone(&model)));
        varlink::serve(model, varlink).await;
    });
}

fn is_owner(uid: u32) -> bool {
    uid == nix::unistd::geteuid().as_raw()
}
