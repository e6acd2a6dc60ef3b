//! The processes that carry relayed traffic, so that it outlives the daemon: asking a container's port helper, and
//! starting one where there is none or where it has been killed. `host_ports` does the same for those relays.

mod host_ports;

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bypassd_core::record::Record;
use bypassd_ipc::Paths;
use bypassd_ipc::protocol::{Flow, HelperAnswer, HelperRequest, Launch, Site};
use bypassd_sys::process::PidFd;
use tracing::{info, warn};

use super::{SharedRegistry, processes};
use crate::shared::access::Target;
use crate::shared::process;

/// Helpers of the first release have no socket for requests, and show only by connecting to the daemon. All have done
/// that by this long after its start.
const OLD_HELPERS_KNOWN: Duration = Duration::from_millis(2500);
/// A helper that keeps dying is started no more often than this.
const PAUSE: Duration = Duration::from_millis(500);
/// The flows that one request names.
const BATCH: usize = 1024;

pub(crate) struct Helpers {
    registry: SharedRegistry,
    paths: Paths,
    started: Instant,
    /// When each socket's helper was last started, if that was lately. This is held while one starts.
    launches: tokio::sync::Mutex<HashMap<PathBuf, Instant>>,
    /// The sockets of the relays for `host_ports` whose end a task waits for.
    watched: Mutex<HashSet<PathBuf>>,
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Waits until the socket's helper may be started again.
async fn await_turn(launches: &mut HashMap<PathBuf, Instant>, socket: &Path) {
    launches.retain(|_, at| at.elapsed() < PAUSE);
    if let Some(&last) = launches.get(socket) {
        tokio::time::sleep_until((last + PAUSE).into()).await;
    }
    launches.insert(socket.to_owned(), Instant::now());
}

fn launch(record: &Record, netns: &OwnedFd) -> io::Result<()> {
    let stopped = || io::Error::new(ErrorKind::NotFound, "the container is not running, or is on no bypass network");
    let ([first, conmon], mut site) = processes::first_process(record).zip(Site::of(record)).ok_or_else(stopped)?;
    // The namespace's file is mounted only for Podman's own processes.
    site.podman_netns = format!("/proc/{}/root{}", conmon.0, site.podman_netns.display()).into();
    let launch = Launch { site, shares_ports: record.containers.iter().any(|container| container.traps.direct) };
    let program = process::own_program()?.with_file_name("helpers/rootlessport");
    process::start(&program, Launch::ARGUMENT, &launch, [netns, &PidFd::of_process(first)?])
}

impl Helpers {
    /// Also replaces the helpers that have been killed while no daemon ran.
    pub(crate) fn start(registry: SharedRegistry) -> Arc<Self> {
        let (paths, (launches, watched)) = (registry.lock().paths().clone(), Default::default());
        let helpers = Arc::new(Self { registry, paths, started: Instant::now(), launches, watched });
        for record in helpers.registry.lock().namespaces().map(|found| found.record()) {
            helpers.replace_if_killed(&record.owner);
            for network in record.attachments.iter().map(|attachment| attachment.network.id.clone()) {
                let helpers = Arc::clone(&helpers);
                tokio::spawn(async move { helpers.serve_host_ports(&network).await });
            }
        }
        helpers
    }

    /// `None` if the container has no helper that takes requests.
    pub(crate) async fn ask(&self, owner: &str, request: HelperRequest) -> io::Result<Option<HelperAnswer>> {
        let socket = self.paths.helper_socket(owner);
        blocking(move || process::ask(&socket, &request)).await
    }

    /// Has a container's port helper take up the rules, and end the flows that they forbid. Gives whether it has.
    pub(crate) async fn reload_rules(&self, owner: &str) -> bool {
        let Ok(Some(HelperAnswer::Flows(flows))) = self.ask(owner, HelperRequest::ReloadRules).await else {
            return false;
        };
        let enforcement = self.registry.lock().supervisors().enforcement().current();
        let is_refused = |flow: &&Flow| {
            let ruling = enforcement.client(owner, Target::client(flow.transport, [flow.server, flow.peer]), false);
            ruling.is_some_and(|ruling| ruling.refuses())
        };
        for ids in flows.iter().filter(is_refused).map(|flow| flow.id).collect::<Vec<_>>().chunks(BATCH) {
            let _ = self.ask(owner, HelperRequest::Reset(ids.into())).await;
        }
        true
    }

    /// Starts a port helper for the container, unless it has one.
    pub(crate) async fn ensure(&self, owner: &str) -> io::Result<()> {
        let (saved, socket) = (self.paths.saved_ports(owner), self.paths.helper_socket(owner));
        if !saved.exists() {
            tokio::time::sleep_until((self.started + OLD_HELPERS_KNOWN).into()).await;
        }
        let mut launches = self.launches.lock().await;
        if self.ask(owner, HelperRequest::Bytes).await?.is_some() {
            return Ok(());
        }
        await_turn(&mut launches, &socket).await;
        let copy = |found: &super::Namespace| {
            Some((found.record().clone(), Arc::clone(found.netns_fds()?), found.has_ports()))
        };
        let launched = match self.registry.lock().get(owner).and_then(copy) {
            Some((_, _, true)) if !saved.exists() => {
                Err(io::Error::other("its port helper is of an earlier release; restart the container"))
            }
            found => found.ok_or_else(|| io::Error::new(ErrorKind::NotFound, "the container has ended")),
        };
        let launched =
            async { launched.map(|(record, fds, _)| blocking(move || launch(&record, &fds[0])))?.await }.await;
        if launched.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            [saved, socket].into_iter().for_each(|path| drop(std::fs::remove_file(path)));
        }
        launched
    }

    /// Starts a port helper in the background.
    pub(crate) fn provide(self: &Arc<Self>, owner: &str) {
        let (helpers, owner) = (Arc::clone(self), owner.to_owned());
        tokio::spawn(async move {
            match helpers.ensure(&owner).await {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    warn!("the port helper of container {owner:.12}: {error}")
                }
                _ => {}
            }
        });
    }

    /// A helper that ends in good order removes its file.
    pub(crate) fn replace_if_killed(self: &Arc<Self>, owner: &str) {
        if self.paths.saved_ports(owner).exists() {
            self.provide(owner);
        }
    }

    /// The container is starting anew, so the ports of a helper that was killed in its last run must not come back.
    pub(crate) fn forget_killed(&self, owner: &str) {
        if process::is_gone(&self.paths.helper_socket(owner))
            && std::fs::remove_file(self.paths.saved_ports(owner)).is_ok()
        {
            info!("container {owner:.12} starts without the ports of its last run");
        }
    }
}
