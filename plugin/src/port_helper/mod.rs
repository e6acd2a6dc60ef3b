//! The port helper. It holds a container's published ports for as long as the container lives, lends the TCP listeners
//! to the daemon, relays the clients that the daemon cannot hand over, and forwards UDP.
//!
//! Podman starts it for a container with `-p`. The daemon starts it for one that comes to need it later, or whose
//! helper has been killed.

pub mod config;
mod link;
mod ports;
mod reload;
mod saved;
mod serve;
mod stock;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use bypassd_core::ports::PublishedPort;
use bypassd_forward::bind::{self, BindError, Port};
use bypassd_ipc::protocol::{Channel, HelperAnswer, Launch, Site};
use bypassd_ipc::{Paths, records};
use bypassd_sys::passing;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{dup2_stderr, dup2_stdout};

use crate::driver;
use crate::podman::conf::Conf;
use crate::podman::database::Database;
use crate::podman::runtime_paths;
use config::Config;
use saved::Saved;
use serve::Server;

/// How long to retry a port that is in use. On a restart, the container's previous helper may still have it open.
const BIND_TIMEOUT: Duration = Duration::from_millis(500);

pub fn run() -> Result<()> {
    // Each port takes a descriptor, and each relayed client two.
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    let mut input = Vec::new();
    match std::env::args_os().nth(1) {
        None => _ = io::stdin().read_to_end(&mut input).context("cannot read stdin")?,
        Some(argument) if argument == Launch::ARGUMENT => return run_for_daemon(),
        Some(_) => {}
    }
    let Some((config, paths, site)) = parse_if_ours(&input) else { return stock::exec(&input) };
    if let Some(protocol) = &config.unsupported {
        bail!("unsupported port protocol {protocol:?}: rootless Podman publishes only tcp and udp ports");
    }
    let exit = passing::inherited(config.exit_fd).context("ExitFD")?;
    let mut ready = File::from(passing::inherited(config.ready_fd).context("ReadyFD")?);
    let (ports, netns) = (open(&config.ports, false)?, File::open(&config.netns_path).context("NetNSPath")?);
    let saved = Saved::new(config.reload_dir, config.target);
    let server = Server::new(paths, site, saved, ports, [netns.into(), exit]).context("cannot forward the ports")?;
    // Podman is about to stop reading these.
    let null = File::options().write(true).open("/dev/null")?;
    dup2_stdout(&null).and_then(|()| dup2_stderr(&null))?;
    ready.write_all(b"1")?;
    drop((ready, null));
    Ok(server.run()?)
}

/// Takes over the ports of a helper that was killed, if there was one.
fn run_for_daemon() -> Result<()> {
    let channel = Channel::from(io::stdin().as_fd().try_clone_to_owned()?);
    let start = || -> Result<(Server, Option<String>)> {
        let (Launch { site, shares_ports }, fds) = channel.receive().context("the daemon has sent no container")?;
        let fds: [OwnedFd; 2] = fds.try_into().map_err(|_| anyhow!("the daemon has sent no namespace"))?;
        let paths = Paths::from_env().context("XDG_RUNTIME_DIR is not set")?;
        let saved = Saved::load(&paths.saved_ports(&site.owner)).unwrap_or_else(|| Saved::new(None, None));
        // If another program has taken one port meanwhile, the others must still come back.
        let one_by_one = |_| saved.ports.iter().map(|&port| bind::open(&[port], shares_ports)).collect();
        let opened: Vec<_> = open(&saved.ports, shares_ports).map_or_else(one_by_one, |ports| vec![Ok(ports)]);
        let lost = opened.iter().find_map(|one| Some(one.as_ref().err()?.to_string()));
        let ports = opened.into_iter().flatten().flatten().collect();
        Ok((Server::new(paths, site, saved, ports, fds)?, lost))
    };
    let started = start();
    channel.send_large(&match &started {
        Ok((_, lost)) => lost.clone().map_or(HelperAnswer::Ready, HelperAnswer::Error),
        Err(error) => HelperAnswer::Error(format!("{error:#}")),
    })?;
    Ok(started?.0.run()?)
}

/// Returns `None` if the container is not on a bypass network, or the input is unknown.
fn parse_if_ours(input: &[u8]) -> Option<(Config, Paths, Site)> {
    let (config, paths) = (Config::parse(input).ok()?, runtime_paths()?);
    let id = &config.container_id;
    let site = match records::load(&paths, id) {
        Ok(record) => Site::of(&record)?,
        // The daemon is away, or the container is none of ours.
        Err(_) => {
            let database = Database::find()?;
            let networks = driver::networks_of(&database.container(id)?, &Conf::load());
            networks.first()?;
            Site::new(id, networks.iter().map(|network| &network.id), &database.run_root()?.join("networks"))
        }
    };
    Some((config, paths, site))
}

fn open(ports: &[PublishedPort], may_share: bool) -> Result<Vec<Port>, BindError> {
    let deadline = Instant::now() + BIND_TIMEOUT;
    loop {
        match bind::open(ports, may_share) {
            Err(error) if error.in_use() && Instant::now() < deadline => std::thread::sleep(BIND_TIMEOUT / 20),
            result => return result,
        }
    }
}
