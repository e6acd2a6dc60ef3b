//! The port helper. It holds a container's published ports for as long as the container lives, lends the TCP listeners
//! to the daemon, relays the clients that the daemon cannot hand over, and forwards UDP.

pub mod config;
mod link;
mod reload;
mod serve;
mod stock;

use std::fs::File;
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bypassd_core::policy::Mode;
use bypassd_forward::bind::{self, BindError, Port, Transport};
use bypassd_ipc::protocol::Mapping;
use bypassd_ipc::{Paths, records};
use bypassd_sys::passing;
use nix::sched::{CloneFlags, setns};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{dup2_stderr, dup2_stdout};

use crate::podman;
use config::Config;
use link::Published;
use serve::Server;

/// How long to retry a port that is in use. On a restart, the container's previous helper may still have it open.
const BIND_TIMEOUT: Duration = Duration::from_millis(500);

pub fn run() -> Result<()> {
    let mut input = Vec::new();
    if std::env::args_os().len() <= 1 {
        io::stdin().read_to_end(&mut input).context("cannot read stdin")?;
    }
    let Some((config, paths)) = parse_if_ours(&input) else { return stock::exec(&input) };
    if let Some(protocol) = &config.unsupported {
        bail!("unsupported port protocol {protocol:?}: rootless Podman publishes only tcp and udp ports");
    }
    // Each port takes a descriptor, and each relayed client two.
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    let (tcp, udp) = (open(Transport::Tcp, &config.tcp)?, open(Transport::Udp, &config.udp)?);
    // The exec closes our ports, so that the stock helper can bind them.
    let Ok((null, reload)) = enter_container(&config) else { return stock::exec(&input) };

    let exit = passing::inherited(config.exit_fd).context("ExitFD")?;
    let mut ready = File::from(passing::inherited(config.ready_fd).context("ReadyFD")?);
    let published = Published { owner: config.container_id, target: config.target, tcp, udp: config.udp };
    let server =
        Server::new(paths.podman_socket(), published, udp, reload, exit).context("cannot forward the ports")?;
    // Podman is about to stop reading these.
    dup2_stdout(&null).and_then(|()| dup2_stderr(&null))?;
    ready.write_all(b"1")?;
    drop((ready, null));
    Ok(server.run()?)
}

/// Returns `None` if the container is not on a network that switches inbound connections, or the input is unknown.
fn parse_if_ours(input: &[u8]) -> Option<(Config, Paths)> {
    let (config, paths) = (Config::parse(input).ok()?, podman::runtime_paths()?);
    (records::load(&paths, &config.container_id).ok()?.mode() >= Mode::Full).then_some((config, paths))
}

fn open(transport: Transport, mappings: &[Mapping]) -> Result<Vec<Port>, BindError> {
    let deadline = Instant::now() + BIND_TIMEOUT;
    loop {
        match bind::open(transport, mappings) {
            Err(error) if error.in_use() && Instant::now() < deadline => std::thread::sleep(BIND_TIMEOUT / 20),
            result => return result,
        }
    }
}

/// Enters the container's network namespace. Until that has succeeded, the stock helper can still take over.
fn enter_container(config: &Config) -> io::Result<(File, Option<reload::Listener>)> {
    let null = File::options().write(true).open("/dev/null")?;
    let reload = config.reload_dir.as_ref().map(|directory| reload::Listener::open(directory, &config.container_id));
    let reload = reload.transpose()?;
    setns(File::open(&config.netns_path)?, CloneFlags::CLONE_NEWNET)?;
    Ok((null, reload))
}
