//! Runs netavark, our parent, a second time, so that its bridge driver does the real network setup.

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bypassd_ipc::resolver::{self, PID_FILE};
use serde_json::Value;

use crate::podman::process;

const RESOLVER_TIMEOUT: Duration = Duration::from_secs(2);

/// A netavark process that has been started, and waits for its input.
pub(crate) struct Netavark(Child);

impl Netavark {
    /// `verb` is `setup` or `teardown`.
    pub(crate) fn start(verb: &str) -> Result<Self> {
        let executable = process::parent().join("exe");
        let name =
            fs::read_link(&executable).ok().and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned()));
        ensure!(name.is_some_and(|name| name.contains("netavark")), "setup and teardown are for netavark to run");
        let mut words = process::read_strings(&process::parent().join("cmdline")).into_iter();
        let child = Command::new(executable)
            .arg0(words.next().unwrap_or_default())
            .args(arguments(words, verb))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn();
        Ok(Self(child.context("cannot run netavark's bridge driver")?))
    }

    /// Sends the input, and returns netavark's answer, which is `null` after a teardown.
    pub(crate) fn finish(mut self, input: &Value) -> Result<Value> {
        // If netavark has gone already, its own error says more than the broken pipe.
        let written = self.0.stdin.take().context("netavark has no input")?.write_all(input.to_string().as_bytes());
        let output = self.0.wait_with_output()?;
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        match answer["error"].as_str() {
            _ if output.status.success() => Ok(written.map(|()| answer)?),
            Some(message) => bail!("{message}"),
            None => bail!("netavark's bridge driver failed ({})", output.status),
        }
    }
}

/// Where netavark writes the files of aardvark-dns.
pub(crate) fn resolver_directory() -> PathBuf {
    let words = process::read_strings(&process::parent().join("cmdline"));
    let value = |pair: &[OsString]| match pair[0].to_str()? {
        "--config" | "-c" => Some(PathBuf::from(&pair[1])),
        word => word.strip_prefix("--config=").map(PathBuf::from),
    };
    words.windows(2).find_map(value).unwrap_or_default().join("aardvark-dns")
}

/// If no network is left, waits for aardvark-dns to notice and exit. Podman is about to remove its directory, after
/// which it would never exit, and later containers could resolve no names.
pub(crate) fn await_resolver_exit(directory: &Path) {
    let is_unused = || fs::read_dir(directory).is_ok_and(|all| all.flatten().all(|file| file.file_name() == PID_FILE));
    let deadline = Instant::now() + RESOLVER_TIMEOUT;
    while is_unused() && resolver::process(directory).is_some() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Adapts our parent's arguments for the second netavark.
fn arguments(mut words: impl Iterator<Item = OsString>, verb: &str) -> Vec<OsString> {
    let mut kept = Vec::new();
    while let Some(word) = words.next() {
        match word.to_string_lossy().as_ref() {
            // Our parent's verb may differ from ours: if `setup` fails on one network, it tears down the others.
            "setup" | "teardown" => kept.push(verb.into()),
            // With this option, the second netavark would read the first one's input, and run us again without end.
            "-f" | "--file" => drop(words.next()),
            joined if joined.starts_with("--file=") || joined.starts_with("-f") => {}
            _ => kept.push(word.clone()),
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verb_is_ours_and_the_input_file_is_dropped_in_every_spelling() {
        let words = "-f a --config c --file b --file=c -fd --firewall-driver none setup ns".split(' ');
        let kept = arguments(words.map(OsString::from), "teardown");
        assert_eq!(kept, ["--config", "c", "--firewall-driver", "none", "teardown", "ns"]);
    }

    #[test]
    fn no_other_parent_is_run_again() {
        assert!(Netavark::start("setup").is_err_and(|error| error.to_string().contains("for netavark to run")));
    }
}
