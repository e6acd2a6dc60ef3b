//! The `doctor` check that switches real connections, with no image and no other machine.
//!
//! This program runs in a container made of the host's libraries, on a network with `loopback=switch`. A client on the
//! host's loopback then tests the plugin, the hook, the port helper and the daemon. A second container then connects to
//! the first, which with `local=pair` is a switched `connect` that sends nothing off this host.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, process, thread};

use anyhow::Result;
use bypassd_core::policy::{Reason, STARTING, cure};
use bypassd_dbus::{Container, Explanation};
use bypassd_sys::{selinux, tcp};
use serde_json::json;

use super::{Checked, READ_LOG, fault, warning};
use crate::trouble::REMOTE_ADDRESS;
use crate::{client, programs, show};

const PREFIX: &str = "bypassctl-doctor-";
const PORT: u16 = 8000;
const SWITCHED: &str = "switched";
/// What a dynamically linked program needs, on any distribution.
const MOUNTS: [&str; 6] = ["/usr", "/lib", "/lib64", "/nix", "/gnu", "/etc/ld.so.cache"];
const TIMEOUT: Duration = Duration::from_secs(10);
/// The container ends by itself, should `doctor` be killed.
const LIFETIME: Duration = Duration::from_secs(120);
/// A client may be relayed while the daemon is still taking the port over.
const MAX_ANSWERS: usize = 20;

/// In the container: tells each client whether its socket is from another network namespace.
pub(crate) fn probe_server() -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))?;
    let own = tcp::namespace(&listener)?;
    thread::spawn(move || {
        for mut client in listener.incoming().map_while(Result::ok) {
            let switched = tcp::namespace(&client).is_ok_and(|namespace| namespace != own);
            let _ = client.write_all(if switched { SWITCHED } else { "relayed" }.as_bytes());
        }
    });
    thread::sleep(LIFETIME);
    Ok(())
}

/// In the second container: prints whether a connection to the first gets a socket from another network namespace.
pub(crate) fn probe_client(server: &str) -> Result<()> {
    let own = tcp::namespace(&TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?)?;
    for _ in 0..MAX_ANSWERS {
        if tcp::namespace(&TcpStream::connect((server.parse::<Ipv4Addr>()?, PORT))?)? != own {
            return Ok(writeln!(std::io::stdout(), "{SWITCHED}")?);
        }
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

/// The name that the trial's network, server container and root directory share. Dropping it removes them.
struct TrialNetwork(String);

impl TrialNetwork {
    fn root(&self) -> PathBuf {
        client::paths().runtime().join(&self.0)
    }

    fn start(&self, port: u16) -> Result<()> {
        let name = &self.0;
        fs::create_dir_all(self.root())?;
        let options = ["--disable-dns", "--opt=loopback=switch", "--opt=local=pair"];
        programs::podman(&[&["network", "create", "--driver=bypass"][..], &options, &[name]].concat())?;
        self.run(name, Some(format!("-p127.0.0.1:{port}:{PORT}")))
    }

    /// Starts [`probe_server`] in a container on the network.
    fn run(&self, name: &str, option: Option<String>) -> Result<()> {
        let mut run: Vec<_> = ["run", "--rm", "--detach"].map(String::from).into();
        run.extend(option.into_iter().chain([format!("--name={name}"), format!("--network={}", self.0)]));
        run.extend(MOUNTS.iter().filter(|path| Path::new(path).exists()).map(|path| format!("-v{path}:{path}:ro")));
        run.extend([self.probe_volume()?, "--rootfs".into()]);
        run.extend([self.root().display().to_string(), "/probe".into(), "internal-probe".into()]);
        programs::podman(&run).map(drop)
    }

    /// The option that mounts this program. Under SELinux, a container may run only files with a container label.
    /// Podman gives that to a `:z` volume, so this program is copied into the root directory, and that is mounted.
    fn probe_volume(&self) -> Result<String> {
        if !selinux::is_enabled() {
            return Ok(format!("-v{}:/probe:ro", env::current_exe()?.display()));
        }
        let copy = self.root().join("probe");
        if !copy.exists() {
            fs::copy(env::current_exe()?, copy)?;
        }
        Ok(format!("-v{}:/stage:z", self.root().display()))
    }
}

impl Drop for TrialNetwork {
    fn drop(&mut self) {
        let _ = programs::podman(&["network", "rm", "--force", "--time=0", &self.0]);
        let _ = fs::remove_dir_all(self.root());
    }
}

fn container(name: &str) -> Option<Container> {
    client::status_within(TIMEOUT).ok()?.containers.into_iter().find(|container| container.name == name)
}

/// Removes what interrupted runs have left behind.
fn remove_leftovers() {
    let entries = fs::read_dir(client::paths().runtime()).into_iter().flatten().flatten();
    for name in entries.flat_map(|entry| entry.file_name().into_string()) {
        let pid = name.strip_prefix(PREFIX).and_then(|pid| pid.parse::<u32>().ok());
        if pid.is_some_and(|pid| pid == process::id() || !Path::new(&format!("/proc/{pid}")).exists()) {
            drop(TrialNetwork(name));
        }
    }
}

/// The probe's last answer, if it gave any.
fn query_probe(port: u16) -> Option<String> {
    let ask = || {
        let (mut server, mut answer) = (TcpStream::connect((Ipv4Addr::LOCALHOST, port)).ok()?, String::new());
        server.set_read_timeout(Some(TIMEOUT)).and_then(|()| server.read_to_string(&mut answer)).ok()?;
        Some(answer).filter(|answer| !answer.is_empty())
    };
    let (deadline, mut answers) = (Instant::now() + TIMEOUT, Vec::new());
    while Instant::now() < deadline && answers.len() < MAX_ANSWERS && answers.last().is_none_or(|last| last != SWITCHED)
    {
        answers.extend(ask());
        thread::sleep(Duration::from_millis(50));
    }
    answers.pop()
}

/// What the daemon has to say of a container whose client was not switched, and the cure.
fn diagnosis(container: Option<Container>) -> (String, &'static str) {
    let Some(container) = container else {
        return ("the plugin did not tell the daemon of the container".into(), READ_LOG);
    };
    let relayed = Reason::ALL.iter().find(|why| container.counts.relayed.contains_key(why.name()));
    match (show::remark(&container), container.reason.as_deref()) {
        (_, Some(reason)) if reason == STARTING.0 => {
            ("Podman did not run the hook".into(), "see that nothing passes --hooks-dir to Podman")
        }
        (Some(remark), reason) => {
            let limit = "take io.bypassd.mode out of `annotations` in containers.conf";
            (format!("the container is {remark}"), reason.map_or(Some(limit), cure).unwrap_or(READ_LOG))
        }
        (None, _) if container.ports.is_empty() => (
            "Podman did not run bypassd's port helper".into(),
            "set rootless_port_forwarder = \"rootlessport\" in containers.conf, while no container runs",
        ),
        (None, _) => (
            relayed.map_or("the daemon has not counted it", |why| why.text()).into(),
            relayed.and_then(|why| cure(why.name())).unwrap_or(READ_LOG),
        ),
    }
}

pub(crate) fn run() -> Vec<(&'static str, Checked)> {
    remove_leftovers();
    let network = TrialNetwork(format!("{PREFIX}{}", process::id()));
    let first = inbound(&network);
    let second = first.is_ok().then(|| ("outbound", outbound(&network)));
    [("switch", first)].into_iter().chain(second).collect()
}

/// Switches a real `connect` to the server container. The route to other machines is only looked up.
fn outbound(network: &TrialNetwork) -> Checked {
    let addresses = container(&network.0).map(|container| container.addresses).unwrap_or_default();
    let server = addresses.first().and_then(|address| address.split('/').next()).unwrap_or_default();
    let client = format!("{}-client", network.0);
    let was_left = |why: Reason| container(&client).is_some_and(|found| found.counts.left.contains_key(why.name()));
    let connect = |()| programs::podman(&["exec", &client, "/probe", "internal-dial", server]);
    match network.run(&client, None).and_then(connect) {
        Ok(answer) if answer == SWITCHED => {}
        Ok(_) if was_left(Reason::UserNamespace) => {
            let why = Reason::UserNamespace.text();
            let detail = format!("local=pair stays on the bridge, and no other connect was tried: {why}");
            let hint = "on Ubuntu, as root, copy share/bypassd/apparmor.d/bypassd from where bypassd is installed to \
                        /etc/apparmor.d and run `systemctl reload apparmor`; then run `systemctl --user restart bypassd`";
            return Err(warning(detail, hint));
        }
        Ok(_) => return Err(fault("the trial's connect to its neighbour was not switched", READ_LOG)),
        Err(error) => return Err(fault(format!("the trial's client failed: {error:#}"), READ_LOG)),
    }
    let question = json!({"container": network.0, "destination": REMOTE_ADDRESS});
    let found: Explanation = client::call("Explain", question).map_err(|error| fault(error, READ_LOG))?;
    match found.host_interface {
        Some(interface) => Ok(format!("a connect was switched; one to another machine would go by {interface}")),
        None => Err(warning(
            format!("a connect to another machine would not be switched: {}", found.text),
            found
                .reason
                .as_deref()
                .and_then(cure)
                .unwrap_or("see that the host has a default route; `bypassctl explain` tells of any one address"),
        )),
    }
}

fn inbound(network: &TrialNetwork) -> Checked {
    let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| listener.local_addr());
    let port = free.map_err(|error| fault(format!("no port is free on 127.0.0.1: {error}"), "bring `lo` up"))?.port();
    network.start(port).map_err(|error| {
        let hint = "see whether `podman run --network=podman` works; if not, the fault is in Podman's own setup";
        fault(format!("the trial's container did not start: {error:#}"), hint)
    })?;
    match query_probe(port).as_deref() {
        Some(SWITCHED) => Ok("a server in a container got its client's socket from the host".into()),
        Some(_) => {
            let (why, hint) = diagnosis(container(&network.0));
            Err(fault(format!("the trial's client was not switched: {why}"), hint))
        }
        None => Err(fault("the trial's container did not answer on its published port", READ_LOG)),
    }
}
