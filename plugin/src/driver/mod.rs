//! The netavark plugin `bypass`. It has netavark set up an ordinary bridge, and tells the daemon of each container.

mod cluster;
mod cluster_routes;
mod create;
mod host;
mod interception;
mod job;
mod labels;
mod netavark;
pub mod options;
mod policy;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::{Context, Result, bail};
use bypassd_core::record::Network;
use bypassd_forward::transparent::Delivery;
use bypassd_ipc::files::usual_network_directory;
use bypassd_ipc::protocol::{self, Answer, Attach, Request};
use bypassd_ipc::{Paths, records, resolver};
use serde_json::{Value, json};

use crate::podman::conf::Conf;
use crate::podman::database::{Container, Database};
use crate::podman::{networks, runtime_paths};
use netavark::Netavark;

pub use cluster::join;
pub use create::create;
pub use host::Host;
pub use interception::prepare;
pub use job::Job;

/// The driver's name, which is that of the plugin's file.
const NAME: &str = "bypass";

pub fn info() -> Value {
    json!({"version": env!("CARGO_PKG_VERSION"), "api_version": "1.0.0"})
}

/// The bypass networks that a container is on.
pub(crate) fn networks_of(container: &Container, conf: &Conf) -> Vec<Network> {
    let (names, stored) = (container.networks(), networks::stored(conf));
    let ours = stored.iter().filter(|network| network.driver == NAME && names.contains(&network.name.as_str()));
    ours.flat_map(options::network).collect()
}

/// The stored networks whose inspected connections cross a container.
pub(crate) fn monitored_networks() -> Vec<Network> {
    let stored = networks::stored(&Conf::load());
    let ours =
        stored.iter().filter(|network| network.driver == NAME && network.options.contains_key("inspect_through"));
    ours.flat_map(options::network).collect()
}

/// Tells the daemon where a new network is going to be stored, unless it looks there anyway.
pub fn report_network_directory(conf: &Conf) {
    let directory = networks::directory(conf).filter(|found| Some(found) != usual_network_directory().as_ref());
    if let (Some(paths), Some(directory)) = (runtime_paths(), directory)
        && let Err(error) = send_request(&paths, &Request::Networks { directory }, &[])
    {
        warn("bypassctl will show this network only while it is in use", &error);
    }
}

/// Connects a container, and returns the bridge driver's status block. Without a daemon it runs unswitched,
/// or under a policy with no network.
pub fn setup(input: &[u8], netns: &Path) -> Result<Value> {
    let mut job = Job::parse(input)?;
    let network = options::network(&job.network).with_context(|| format!("network {}", job.network.name))?;
    let bridge = Netavark::start("setup")?;
    let paths = runtime_paths();
    // A first connection has systemd start the daemon while the bridge is being made.
    drop(paths.as_ref().map(protocol::connect));
    let (container, conf) = (container(&job).unwrap_or_default(), Conf::load());
    if paths.is_some() && container.networks().len() > 1 {
        let interface = job.interface().to_owned();
        options::prefer_default_route(&mut job.network, &network, &interface);
    }
    let (rules, is_enforced) = (policy::annotations(&container)?, policy::is_enforced(&job.network, &network));
    if is_enforced || !rules.is_empty() {
        let paths = paths.as_ref().context("a policy needs rootless Podman, in a session with XDG_RUNTIME_DIR")?;
        is_enforced
            .then(|| policy::close(paths, &job))
            .transpose()
            .context("cannot close the network for its policy")?;
    }
    if network.has_policy {
        report_network_directory(&conf);
    }
    let ranges = &network.options.cluster_subnet;
    let routed =
        cluster_routes::add(ranges, netns).context("cannot add the route that keeps cluster_subnet off the wire");
    // Podman gave the container's DNS servers to netavark, which does not pass them on to plugins.
    let dns_servers = [conf.dns_servers(), container.dns_server].concat();
    if paths.is_some() {
        // Without it, clients have stand-ins for their addresses.
        let _ = Delivery::open().and_then(|mut delivery| delivery.ensure());
    }
    let answer = routed.and_then(|()| bridge.finish(&job.for_bridge(&dns_servers)));
    let mut answer = answer.inspect_err(|_| cluster_routes::remove(ranges, netns, &network.bridge))?;
    let status = answer.get_mut(&job.network.name).map(Value::take).context("the bridge driver reported nothing")?;
    let mut request = job.for_daemon(network, netns, &status);
    if let Err(error) = cluster_routes::lead_to_gateway(&request.attachment, netns) {
        warn(&format!("only switched TCP of {} reaches other hosts", job.container_name), &error.into());
    }
    request.publishes_tcp &= conf.runs_port_helper();
    (request.attachment.name_servers, request.attachment.trusts_name_servers) =
        policy::name_servers(&job.network, dns_servers);
    let (is_narrowed, name) = (!rules.is_empty(), &job.container_name);
    match paths.map_or(Ok(()), |paths| attach(&paths, Attach { rules, ..request })) {
        Ok(()) => {}
        Err(error) if is_enforced && !is_narrowed && policy::cut_off(&job, netns).is_ok() => {
            warn(&format!("{name} has no network until it is restarted, since its policy cannot be applied"), &error);
        }
        Err(error) if is_enforced || is_narrowed => {
            let _ = teardown(input, netns);
            bail!("the policy of {name} cannot be applied: {error:#}; see `systemctl --user status bypassd`");
        }
        Err(error) => {
            // A request that has timed out is still queued. If the daemon gets to it before the hook gives up, all is well.
            let is_queued =
                error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::TimedOut);
            let runs = if is_queued { "may run" } else { "runs" };
            warn(&format!("{name} {runs} at the speed of a stock bridge"), &error);
        }
    }
    Ok(status)
}

/// Disconnects a container. This reads none of our options, so that it works even if `setup` would now refuse them.
pub fn teardown(input: &[u8], netns: &Path) -> Result<()> {
    let job = Job::parse(input)?;
    let bridge = Netavark::start("teardown")?;
    // Tell the daemon first, or it would think that the container had removed its own routes.
    if let Some(paths) = runtime_paths().filter(|paths| records::load(paths, &job.container_id).is_ok()) {
        // `network disconnect` changes the database before it tears down; a stop and `network reload` never do.
        let stays = container(&job).is_some_and(|container| container.networks().contains(&job.network.name.as_str()));
        let detach =
            Request::Detach { owner: job.container_id.clone(), network_id: job.network.id.clone(), reset: !stays };
        if let Err(error) = send_request(&paths, &detach, &[]) {
            warn(&format!("switched connections of {} may stay open", job.container_name), &error);
        }
    }
    let finished = bridge.finish(&job.for_bridge(&[]));
    cluster_routes::remove(&options::cluster_subnet(&job.network), netns, &job.network.network_interface);
    if runtime_paths().is_some() && !has_bridge(&job.network) {
        policy::remove_tables(&job.network.network_interface);
        let others = networks::stored(&Conf::load());
        if !others.iter().any(|network| network.driver == NAME && has_bridge(network)) {
            let _ = Delivery::open().and_then(Delivery::remove);
        }
    }
    let resolver = netavark::resolver_directory();
    resolver::tidy(&resolver, &job.network.name);
    netavark::await_resolver_exit(&resolver);
    finished.map(drop)
}

fn has_bridge(network: &networks::Definition) -> bool {
    nix::net::if_::if_nametoindex(network.network_interface.as_str()).is_ok()
}

fn container(job: &Job) -> Option<Container> {
    Database::find()?.container(&job.container_id)
}

fn attach(paths: &Paths, mut attach: Attach) -> Result<()> {
    attach.attachment.resolver = netavark::resolver_directory();
    let (container, rootless) = (File::open(&attach.netns_path)?, File::open("/proc/self/ns/net")?);
    let network = &attach.attachment.network;
    let has_policy = network.is_filtered() || network.options.encrypt || !attach.rules.is_empty();
    let request = if has_policy { Request::AttachWithPolicy } else { Request::Attach };
    send_request(paths, &request(attach.into()), &[container.as_fd(), rootless.as_fd()])
}

fn send_request(paths: &Paths, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<()> {
    match protocol::ask(paths, request, fds).context("the daemon does not answer")? {
        Answer::Error(message) => bail!("{message}"),
        _ => Ok(()),
    }
}

/// Our stderr is Podman's, which may be closed; `eprintln!` would then panic.
fn warn(effect: &str, cause: &anyhow::Error) {
    let _ = writeln!(io::stderr(), "bypassd: {effect}: {cause:#}; see `systemctl --user status bypassd`");
}
