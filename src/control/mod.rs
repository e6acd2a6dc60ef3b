//! The daemon's API for `bypassctl` and other clients. `dbus` and `varlink` are two servers for the same calls. Both
//! take the status from one [`Model`], and leave each other call to the module of its name.
//!
//! All of it runs on the main thread or in blocking tasks. It changes state only through the registry's methods.

mod authority;
mod changes;
mod cluster;
mod connections;
mod dbus;
mod explain;
mod explain_client;
mod log;
mod lookup;
mod model;
mod modes;
mod names;
mod phases;
mod policy;
mod ports;
mod status;
mod traffic;
mod varlink;

use std::io;
use std::sync::Arc;

use bypassd_dbus::Error;
use socket2::Socket;
use tokio::io::unix::AsyncFd;

use crate::cluster::Clusters;
use crate::registry::SharedRegistry;
use crate::registry::helpers::Helpers;
use crate::shared::warnings::Warnings;
use model::Model;

/// Returns at once: containers never wait for the bus.
pub(crate) fn start(
    registry: SharedRegistry,
    helpers: Arc<Helpers>,
    clusters: Arc<Clusters>,
    warnings: Warnings,
    varlink: AsyncFd<Socket>,
) {
    tokio::spawn(async move {
        let model = Model::start(registry, helpers, clusters);
        tokio::spawn(dbus::serve(Arc::clone(&model)));
        tokio::spawn(policy::expire_rules(Arc::clone(&model)));
        varlink::serve(model, warnings, varlink).await;
    });
}

/// Only the user who runs the daemon may call it.
fn is_owner(uid: u32) -> bool {
    uid == nix::unistd::geteuid().as_raw()
}

/// Runs work that reads `/proc` or netlink, off the main thread. `what` names the work for an error.
async fn run_blocking<T: Send + 'static>(
    what: &str,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    let done = tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(error.into()));
    done.map_err(|error| Error::Failed(format!("cannot {what}: {error}")))
}
