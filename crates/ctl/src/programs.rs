//! Runs Podman and systemctl, with a timeout.

use std::ffi::OsStr;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::client;

const TIMEOUT: Duration = Duration::from_secs(60);

/// Returns the program's stdout. If it fails, the error is the last line of its stderr.
fn output(command: &mut Command) -> Result<String> {
    let name = command.get_program().to_string_lossy().into_owned();
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let child = child.with_context(|| format!("cannot run {name}"))?;
    let (pid, (sender, receiver)) = (Pid::from_raw(child.id() as i32), mpsc::channel());
    thread::spawn(move || sender.send(child.wait_with_output()));
    let Ok(ended) = receiver.recv_timeout(TIMEOUT) else {
        let _ = kill(pid, Signal::SIGTERM);
        bail!("{name} did not finish in {} s", TIMEOUT.as_secs());
    };
    let ended = ended?;
    let stderr = String::from_utf8_lossy(&ended.stderr);
    let last = stderr.lines().rfind(|line| !line.trim().is_empty()).map(|line| line.trim_start_matches("Error: "));
    ensure!(ended.status.success(), "{name}: {}", last.map_or(ended.status.to_string(), String::from));
    Ok(String::from_utf8_lossy(&ended.stdout).trim().to_owned())
}

pub(crate) fn podman(arguments: &[impl AsRef<OsStr>]) -> Result<String> {
    output(Command::new("podman").args(arguments))
}

pub(crate) fn inspect_network(name: &str, template: &str) -> Result<String> {
    podman(&["network", "inspect", &format!("--format={template}"), "--", name])
}

pub(crate) fn systemctl(arguments: &[&str]) -> Result<String> {
    output(Command::new("systemctl").arg("--user").args(arguments).env("XDG_RUNTIME_DIR", client::paths().runtime()))
}
