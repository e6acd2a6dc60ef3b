//! What the daemon takes on: whether a new container is supervised and with which traps, and the limits on
//! namespaces and seccomp listeners. No I/O.

use std::io;

use bypassd_core::policy::{self, Accept, Local, Mode, Unsealed, Unsupervised};
use bypassd_core::record::{Container, Record, Traps, is_id};
use bypassd_ipc::protocol::Announce;
use bypassd_sys::selinux;

use super::state::State;
use crate::shared::store::{MAX_LISTENERS, MAX_NAMESPACES};

/// Listeners that are kept free for `podman exec`, which cannot run unswitched.
pub(crate) const RESERVED_LISTENERS: usize = 256;
/// Each running `podman exec` and health check has a listener of its own.
pub(crate) const MAX_LISTENERS_PER_NAMESPACE: usize = 512;

/// What the daemon can do for a new container on this host.
pub(crate) struct Host {
    /// The kernel has all that supervising needs.
    pub(crate) has_features: bool,
    pub(crate) can_seal: bool,
    /// Tries out whether a host listener can be kept from connecting. Only `accept=direct` needs to know.
    pub(crate) can_guard_listeners: fn() -> bool,
    /// The seccomp listeners of all namespaces.
    pub(crate) listeners: usize,
    /// What SELinux lets the daemon do with the container's label.
    pub(crate) rights: selinux::Rights,
}

/// The record's entry for a container that the hook announces. `row` is its row of counters.
pub(crate) fn decide(request: Announce, record: &Record, host: &Host, row: usize) -> Container {
    let networks: Vec<_> = match &request.expected {
        Some(expected) => expected.networks.iter().collect(),
        None => record.attachments.iter().map(|attachment| &attachment.network).collect(),
    };
    let obstacle = (request.mode == Some(Mode::Off))
        .then_some(Unsupervised::OptedOut)
        .or(request.obstacle)
        .or((!host.has_features).then_some(Unsupervised::Kernel))
        .or((host.listeners + RESERVED_LISTENERS >= MAX_LISTENERS).then_some(Unsupervised::Limit))
        .or((!host.rights.label_sockets).then_some(Unsupervised::Selinux));
    let modes = networks.iter().map(|network| (network.options.mode, network.is_closed()));
    let allowed = obstacle.map_or_else(|| policy::supervision(modes, request.mode), Err);
    let unsealed = (!host.can_seal).then_some(Unsealed::Host).or(request.unsealed);
    let unsealed = unsealed.or((!host.rights.act_as).then_some(Unsealed::Selinux));

    let has_unpublished_clients = networks.iter().any(|network| network.options.has_unpublished_clients());
    let has_clients = allowed.is_ok_and(|mode| has_unpublished_clients || (mode >= Mode::Full && record.publishes_tcp));
    let options = || networks.iter().map(|network| &network.options);
    let direct = has_clients
        && unsealed.is_none()
        // Behind a firewall rule, a host listener could get no client from outside.
        && !request.net_admin
        && options().any(|options| options.accept == Accept::Direct)
        && options().all(|options| options.against_direct().is_none())
        && (host.can_guard_listeners)();
    let accept = has_clients && !direct;
    let traps = Traps {
        direct,
        accept,
        stream: accept && request.stream && networks.iter().any(|network| network.options.local == Local::Sockmap),
        killable: allowed.is_ok() && request.killable && !accept,
        peer_name: allowed.is_ok()
            && options().any(|options| !options.host_ports.is_empty() || options.proxy.is_some()),
        seal: allowed.is_ok() && unsealed.is_none(),
    };
    let Announce { id, name, mode, mistyped, rules, net_admin, selinux_label, .. } = request;
    let name = if name.is_empty() && row == 0 { record.name.clone() } else { name };
    Container {
        id,
        name,
        unsupervised: allowed.err(),
        traps,
        unsealed,
        selinux_label,
        net_admin,
        mode,
        mistyped,
        rules,
        row,
    }
}

/// An ID becomes part of a file's name.
pub(crate) fn check_id(id: &str) -> io::Result<()> {
    require(is_id(id), || format!("{id:?} is not a container ID"))
}

/// Refuses a new namespace if there are `total` already.
pub(crate) fn check_namespace(total: usize) -> io::Result<()> {
    require(total < MAX_NAMESPACES, || format!("the daemon holds {MAX_NAMESPACES} containers already"))
}

/// Refuses a new listener if this namespace has too many, or all together, which have `total`.
pub(crate) fn check_listener(state: &State, total: usize) -> io::Result<()> {
    let fits = total < MAX_LISTENERS && state.listeners().len() < MAX_LISTENERS_PER_NAMESPACE;
    require(fits, || format!("too many `podman exec` sessions run; one in {} has no network", state.name(0)))
}

fn require(holds: bool, message: impl FnOnce() -> String) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::other(message())) }
}
