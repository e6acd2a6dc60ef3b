//! The daemon's main thread: start-up, the loop that accepts connections from runtimes and from Podman's programs, and
//! shutdown. `parent` and `keeper` are the two small processes that run beside the daemon.

pub mod handshake;
mod interception;
pub mod keeper;
pub mod parent;
mod reports;
mod requests;
mod seal;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bypassd_ipc::Paths;
use bypassd_sys::features;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::Type;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tracing::{error, info, warn};

use crate::cluster::{self, Clusters};
use crate::registry::helpers::Helpers;
use crate::registry::{Registry, SharedRegistry, podman_watch, recovery, sweeper};
use crate::shared::meter::MeterOwner;
use crate::shared::sockets::{accept, take_listener};
use crate::shared::store::{self, MAX_HANDSHAKES, Stored};
use crate::shared::warnings::Warnings;
use crate::supervisor;

/// How long supervisors get to finish the call at hand. One that is stuck in a page fault never does.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_REQUESTS: usize = 1024;

/// The handles that each of the main thread's tasks gets.
#[derive(Clone)]
struct Daemon {
    registry: SharedRegistry,
    clusters: Arc<Clusters>,
    helpers: Arc<Helpers>,
    warnings: Warnings,
}

fn raise_descriptor_limit() -> nix::Result<()> {
    let limit = getrlimit(Resource::RLIMIT_NOFILE)?.1;
    setrlimit(Resource::RLIMIT_NOFILE, limit, limit)
}

pub fn run() -> Result<()> {
    let passed = store::inherited().context("cannot take the descriptors that systemd has passed")?;
    raise_descriptor_limit()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(serve(passed));
    runtime.shutdown_background();
    served
}

async fn serve(mut passed: Vec<(String, OwnedFd)>) -> Result<()> {
    let paths = Paths::from_env().context("XDG_RUNTIME_DIR is not set; run the daemon as a systemd user service")?;
    ensure!(
        std::env::var_os("NOTIFY_SOCKET").is_some(),
        "systemd starts the daemon: run `systemctl --user start bypassd`"
    );
    store::mirror::reconcile(&paths, &mut passed);
    let (mut stored, mut sockets, mut node_ports) = (Vec::new(), Vec::new(), BTreeMap::new());
    for (name, fd) in passed {
        match Stored::parse(&name) {
            Some(Stored::NodePort { node }) => drop(node_ports.insert(node, fd)),
            Some(name) => stored.push((name, fd)),
            None if store::is_stored(&name) => {
                error!("a newer bypassd stored {name}; its container may hang until it is restarted");
            }
            None => sockets.push(fd),
        }
    }
    let runtimes = take_listener(&mut sockets, &paths.seccomp_socket(), Type::STREAM)?;
    let podman = take_listener(&mut sockets, &paths.podman_socket(), Type::SEQPACKET)?;
    let varlink = take_listener(&mut sockets, &paths.varlink_socket(), Type::STREAM)?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

    let missing_feature = features::missing_feature()
        .inspect(|feature| warn!("new containers will run unswitched: the kernel lacks {feature}"));
    let meter = MeterOwner::open(&stored).context("cannot start the meter")?;
    let context = Arc::new(supervisor::Context::new(seal::start(&stored), Arc::clone(meter.meter())));
    let (inboxes, tables) = (context.inboxes().clone(), context.peers().clone());
    let handles = cluster::Handles { paths: paths.clone(), inboxes, tables, status: Default::default() };
    let (link_sender, mut new_links) = mpsc::unbounded_channel();
    let registry = SharedRegistry::new(Registry::new(paths.clone(), missing_feature, (context, meter), link_sender));
    // The peer tables are filled before supervisors answer the calls that have waited for this daemon.
    let restored = cluster::restore(&handles);
    let unread = recovery::recover(&registry, &paths, stored);
    registry.lock().meter().start().context("cannot start the meter")?;
    let clusters = Clusters::start(registry.clone(), handles, restored, node_ports);
    let daemon =
        Daemon { helpers: Helpers::start(registry.clone()), registry, clusters, warnings: Warnings::default() };

    let (mut handshakes, mut supervisors, mut requests) = (JoinSet::new(), JoinSet::new(), JoinSet::new());
    for (connection, serial) in unread {
        handshakes.spawn(handshake::serve(daemon.clone(), connection, serial));
    }
    tokio::spawn(sweeper::run(daemon.registry.clone()));
    tokio::spawn(podman_watch::run(daemon.registry.clone()));
    crate::control::start(
        daemon.registry.clone(),
        Arc::clone(&daemon.helpers),
        Arc::clone(&daemon.clusters),
        daemon.warnings.clone(),
        varlink,
    );
    store::notify("READY=1", &[]).context("cannot reach systemd")?;
    let taken_over = daemon.registry.lock().namespaces().len();
    info!("version {} is ready, and has taken over {taken_over} containers", env!("CARGO_PKG_VERSION"));

    let outcome = loop {
        tokio::select! {
            connection = accept(&daemon.warnings, &runtimes), if handshakes.len() < MAX_HANDSHAKES => {
                if let Some(serial) = handshake::store(connection.as_fd()) {
                    handshakes.spawn(handshake::serve(daemon.clone(), connection, serial));
                }
            }
            connection = accept(&daemon.warnings, &podman), if requests.len() < MAX_REQUESTS => {
                requests.spawn(requests::serve(daemon.clone(), connection));
            }
            Some(link) = new_links.recv() => drop(supervisors.spawn(reports::follow(daemon.clone(), link))),
            Some(ended) = supervisors.join_next() => if let Ok(Some(owner)) = ended {
                // Its listeners are safe in systemd's store, and only a new daemon can get them back.
                error!("the supervisor of container {owner:.12} has ended; restarting");
                break Err(anyhow!("a supervisor has failed"));
            },
            Some(_) = requests.join_next() => {}
            Some(_) = handshakes.join_next() => {}
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
        }
    };
    // A client whose request is dropped tries again, and reaches the next daemon.
    requests.shutdown().await;
    daemon.clusters.pause();
    let vacant = MAX_HANDSHAKES.saturating_sub(handshakes.len());
    handshakes.shutdown().await;
    // If the socket unit stops too, what waits in its backlog is lost, and with it a container's listener.
    for (connection, _) in std::iter::from_fn(|| runtimes.get_ref().accept().ok()).take(vacant) {
        handshake::store(connection.as_fd());
    }
    while let Ok(link) = new_links.try_recv() {
        supervisors.spawn(reports::follow(daemon.clone(), link));
    }
    stop(&daemon.registry, supervisors, &paths).await;
    outcome
}

async fn stop(registry: &SharedRegistry, supervisors: JoinSet<Option<String>>, paths: &Paths) {
    registry.lock().stop_supervisors();
    let _ = tokio::time::timeout(STOP_TIMEOUT, supervisors.join_all()).await;
    registry.lock().save_unsaved();
    let running = registry.lock().namespaces().filter(|found| !found.state().listeners().is_empty()).count();
    registry.lock().meter().stop(running > 0);
    if running > 0 {
        info!(
            "stopping with {running} containers running. Their socket calls wait for the next daemon, which starts \
             at once unless bypassd.socket is stopped too; then run `systemctl --user start bypassd`"
        );
        // A connection that waits on the socket unit makes systemd start the next daemon.
        let _ = bypassd_ipc::protocol::connect(paths);
    }
}
