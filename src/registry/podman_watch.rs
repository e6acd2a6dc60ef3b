//! The task that watches Podman's rootless namespace on behalf of all supervisors.
//!
//! Each container's start changes that namespace, in ways that concern no open connection. If every supervisor woke to
//! find that out, starts would take time in proportion to the square of their number. So only this task follows each
//! change. It keeps the shared snapshot of the ruleset current, and tells the supervisors of a user's changes.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use bypassd_sys::reactor;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use tokio::task::{AbortHandle, JoinSet};
use tracing::warn;

use super::{Namespace, SharedRegistry};
use crate::net::view::{self, HostAlias};
use crate::supervisor::Order;

/// The pause after a user's change, which bounds the work that a burst of them makes.
const PAUSE: Duration = Duration::from_millis(50);
/// The pause after the namespace could not be read.
const RETRY: Duration = Duration::from_millis(250);

/// Podman makes its namespace anew when the last container leaves, so there can be two for a moment.
pub(crate) async fn run(registry: SharedRegistry) {
    let (mut changes, mut tasks) = (registry.lock().subscribe(), JoinSet::new());
    let mut watched = HashMap::<u64, AbortHandle>::new();
    loop {
        let in_use: BTreeMap<_, _> = registry.lock().namespaces().filter_map(|found| found.podman_netns()).collect();
        watched.extract_if(|inode, _| !in_use.contains_key(inode)).for_each(|(_, task)| task.abort());
        for (inode, fds) in in_use {
            watched.entry(inode).or_insert_with(|| tasks.spawn(watch(registry.clone(), inode, fds)));
        }
        tokio::select! {
            _ = changes.changed() => {}
            Some(_) = tasks.join_next() => {}
        }
    }
}

async fn watch(registry: SharedRegistry, inode: u64, fds: Arc<[OwnedFd; 2]>) {
    // The container's own namespace must not be kept from ending.
    let namespace = loop {
        match fds[1].try_clone() {
            Ok(namespace) => break namespace,
            Err(_) => tokio::time::sleep(RETRY).await,
        }
    };
    drop(fds);
    loop {
        let _: io::Result<()> = follow(&registry, inode, &namespace).await;
        // Meanwhile, each supervisor looks for itself.
        tell(&registry, inode);
        tokio::time::sleep(RETRY).await;
    }
}

/// Ends only with an error.
async fn follow(registry: &SharedRegistry, inode: u64, namespace: &OwnedFd) -> io::Result<()> {
    let context = Arc::clone(registry.lock().supervisors());
    let (mut layer, events) =
        (context.podman_layer(namespace.try_clone()?)?, Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
    let in_it = |found: &&Namespace| found.podman_netns().is_some_and(|(own, _)| own == inode);
    let alias = registry
        .lock()
        .namespaces()
        .filter(in_it)
        .find_map(|found| view::host_alias(found.record().attachments.first()?));
    let mut alias = if let Some(IpAddr::V4(alias)) = alias { Some(HostAlias::open(alias, &layer)?) } else { None };
    for socket in layer.event_sockets().chain(alias.as_ref().map(HostAlias::events)) {
        events.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
    }
    let events = reactor::register(events.0)?;
    layer.reload()?;
    // A supervisor may have read the namespace before a change that came too early for this task.
    tell(registry, inode);
    loop {
        if let Some(Err(error)) = alias.as_mut().map(|alias| alias.update(&mut layer)) {
            warn!("host.containers.internal may not follow the host's address: {error}");
        }
        events.readable().await?.clear_ready();
        if layer.reload()? {
            tell(registry, inode);
            tokio::time::sleep(PAUSE).await;
        }
    }
}

fn tell(registry: &SharedRegistry, inode: u64) {
    for namespace in
        registry.lock().namespaces().filter(|found| found.podman_netns().is_some_and(|(own, _)| own == inode))
    {
        // A supervisor that takes no orders answers no calls either.
        let _ = namespace.order(Order::PodmanChanged, &[]);
    }
}
