//! The main thread: it keeps the records, starts a supervisor for each namespace, and writes the log.

pub mod handshake;
pub mod keeper;
pub mod parent;
mod reports;
mod requests;
mod seal;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bypassd_ipc::Paths;
use bypassd_sys::{features, tcp};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::Type;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tracing::{error, info, warn};

use crate::cluster::{self, Clusters};
use crate::registry::{self, Registry, SharedRegistry, recovery};
use crate::shared::sockets::{accept, listening};
use crate::shared::store::{self, Stored};
use crate::shared::warnings::Warnings;
use crate::supervisor::{self, Order};

/// How long supervisors get to finish the call at hand. One that is stuck in a page fault never does.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);

const MAX_REQUESTS: usize = 1024;

struct Shared {
    registry: SharedRegistry,
    stopping: AtomicBool,
    failed: Notify,
    warnings: Warnings,
}

#[derive(Clone)]
struct Daemon(Arc<Shared>);

impl Daemon {
    fn registry(&self) -> MutexGuard<'_, Registry> {
        self.0.registry.lock()
    }

    fn warnings(&self) -> &Warnings {
        &self.0.warnings
    }

    /// Its listeners are safe in systemd's store, and a new daemon is the way to get them back.
    fn lost_supervisor(&self, owner: &str) {
        if !self.0.stopping.load(Relaxed) {
            error!("the supervisor of container {owner:.12} has ended; restarting");
            self.0.failed.notify_one();
        }
    }
}

/// Wakes only while there is a namespace that nothing uses.
async fn sweep(daemon: Daemon) {
    let (mut changes, mut due) = (daemon.registry().changed.subscribe(), None);
    loop {
        let soon = tokio::time::Instant::now() + registry::GRACE;
        due = daemon.registry().unused().next().and(due.or(Some(soon)));
        tokio::select! {
            _ = changes.changed() => {}
            () = tokio::time::sleep_until(due.unwrap_or(soon)), if due.is_some() => {
                due = None;
                let again = daemon.registry().sweep();
                if !again && changes.changed().await.is_err() {
                    return;
                }
            }
        }
    }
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
        if let Some(node) = cluster::stored_for(&name) {
            node_ports.insert(node, fd);
            continue;
        }
        match Stored::parse(&name) {
            Some(name) => stored.push((name, fd)),
            None if store::is_stored(&name) => {
                error!("a newer bypassd stored {name}; its container may hang until it is restarted");
            }
            None => sockets.push(fd),
        }
    }
    let runtimes = listening(&mut sockets, &paths.seccomp_socket(), Type::STREAM)?;
    let podman = listening(&mut sockets, &paths.podman_socket(), Type::SEQPACKET)?;
    let varlink = listening(&mut sockets, &paths.varlink_socket(), Type::STREAM)?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

    let lack = features::missing_feature()
        .inspect(|lack| warn!("new containers will run unswitched: the kernel lacks {lack}"));
    let supervisors = Arc::new(supervisor::Context::new(seal::start(&stored)));
    let (inboxes, tables) = (supervisors.inboxes().clone(), supervisors.peers().clone());
    let handles = cluster::Handles { paths: paths.clone(), inboxes, tables, status: Default::default() };
    let (link_sender, mut new_links) = mpsc::unbounded_channel();
    let warnings = Warnings::default();
    let registry = SharedRegistry::new(Registry::new(paths.clone(), lack, supervisors, link_sender));
    let daemon = Daemon(Arc::new(Shared {
        registry: registry.clone(),
        stopping: AtomicBool::new(false),
        failed: Notify::new(),
        warnings: warnings.clone(),
    }));
    let (mut handshakes, recalled) = (JoinSet::new(), cluster::recall(&handles));
    for (connection, serial) in recovery::recover(&registry, stored) {
        handshakes.spawn(handshake::serve(daemon.clone(), connection, serial));
    }
    tokio::spawn(sweep(daemon.clone()));
    let clusters = Clusters::start(registry.clone(), handles.clone(), recalled, node_ports);
    crate::control::start(registry.clone(), handles.status, warnings.clone(), varlink);
    store::notify("READY=1", &[]).context("cannot reach systemd")?;
    info!(
        "version {} is ready, and has taken over {} containers",
        env!("CARGO_PKG_VERSION"),
        daemon.registry().namespaces.len()
    );

    let (mut supervisors, mut requests) = (JoinSet::new(), JoinSet::new());
    let outcome = loop {
        tokio::select! {
            connection = accept(&warnings, &runtimes), if handshakes.len() < store::MAX_HANDSHAKES => if let Ok(serial) = tcp::cookie(&connection) {
                Stored::Handshake { serial }.keep(connection.as_fd());
                handshakes.spawn(handshake::serve(daemon.clone(), connection, serial));
            },
            connection = accept(&warnings, &podman), if requests.len() < MAX_REQUESTS => {
                requests.spawn(requests::serve(daemon.clone(), Arc::clone(&clusters), connection));
            }
            Some(link) = new_links.recv() => drop(supervisors.spawn(reports::follow(daemon.clone(), Arc::clone(&clusters), link))),
            Some(_) = supervisors.join_next() => {}
            Some(_) = requests.join_next() => {}
            Some(_) = handshakes.join_next() => {}
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
            () = daemon.0.failed.notified() => break Err(anyhow::anyhow!("a supervisor has failed")),
        }
    };
    // Those who ask try again, and reach the next daemon.
    requests.shutdown().await;
    clusters.pause();
    let under_way = handshakes.len();
    handshakes.shutdown().await;
    // If the socket unit stops too, what waits in its backlog is lost, and with it a container's listener.
    let waiting =
        std::iter::from_fn(|| runtimes.get_ref().accept().ok()).take(store::MAX_HANDSHAKES.saturating_sub(under_way));
    for (connection, _) in waiting {
        tcp::cookie(&connection).inspect(|&serial| Stored::Handshake { serial }.keep(connection.as_fd())).ok();
    }
    while let Ok(link) = new_links.try_recv() {
        supervisors.spawn(reports::follow(daemon.clone(), Arc::clone(&clusters), link));
    }
    stop(&daemon, supervisors, &paths).await;
    outcome
}

async fn stop(daemon: &Daemon, supervisors: JoinSet<()>, paths: &Paths) {
    daemon.0.stopping.store(true, Relaxed);
    daemon.registry().namespaces.values().for_each(|namespace| drop(namespace.order(Order::Stop, &[])));
    let _ = tokio::time::timeout(STOP_TIMEOUT, supervisors.join_all()).await;
    daemon.registry().save_unsaved();
    let needed = daemon.registry().namespaces.values().filter(|namespace| !namespace.listeners.is_empty()).count();
    if needed > 0 {
        info!(
            "stopping with {needed} containers running. Their socket calls wait for the next daemon, which starts \
             at once unless bypassd.socket is stopped too; then run `systemctl --user start bypassd`"
        );
        // A connection that waits on the socket unit makes systemd start us again.
        let _ = bypassd_ipc::protocol::connect(paths);
    }
}
