//! Network namespaces that belong to one test.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};

use bypassd::net::view::nftables::Nftables;
use bypassd_core::nftables::Owner;
use bypassd_core::policy::Rules;
use nix::sched::{CloneFlags, setns, unshare};

const INSIDE: &str = "BYPASSD_TEST_IN_NAMESPACE";

/// Runs the calling test again as root of a new user namespace, with no network but what it makes. Only there does
/// `body` run. What it reports on standard error is passed on.
pub(crate) fn isolated(body: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        return body();
    }
    let ended = Command::new("unshare")
        .args(["--user", "--map-root-user", "--net"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
        .env(INSIDE, "1")
        .env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap()))
        .output()
        .expect("this test needs `unshare`; install util-linux");
    eprint!("{}", String::from_utf8_lossy(&ended.stderr));
    assert!(ended.status.success() && String::from_utf8_lossy(&ended.stdout).contains(" 1 passed"));
}

pub(crate) struct Namespace(File);

fn current() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

impl Namespace {
    pub(crate) fn new() -> Self {
        let original = current();
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        let made = Self(current());
        setns(original, CloneFlags::CLONE_NEWNET).unwrap();
        made
    }

    /// A path by which `ip` can name this namespace.
    pub(crate) fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let original = current();
        setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
        let result = work();
        setns(original, CloneFlags::CLONE_NEWNET).unwrap();
        result
    }

    /// Runs a command in this namespace. Returns its standard error if it fails.
    pub(crate) fn try_run(&self, command: &str, input: &str) -> Result<(), String> {
        let words: Vec<_> = command.split(' ').collect();
        let start = || Command::new(words[0]).args(&words[1..]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = self
            .enter(start)
            .unwrap_or_else(|error| panic!("cannot run `{command}`: {error}; install nftables, iptables and iproute2"));
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let ended = child.wait_with_output().unwrap();
        if ended.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&ended.stderr).into()) }
    }

    pub(crate) fn run(&self, command: &str, input: &str) {
        self.try_run(command, input).unwrap_or_else(|error| panic!("`{command}` failed: {error}\n{input:.4000}"));
    }

    pub(crate) fn nft(&self, script: &str) {
        self.run("nft -f -", &format!("{script}\n"));
    }

    pub(crate) fn open(&self) -> Nftables {
        self.enter(Nftables::open).unwrap()
    }

    pub(crate) fn container_rules(&self) -> Rules {
        self.open().read(Owner::Container).unwrap().rules
    }

    /// Reads the rules as those of Podman's namespace, whose bridges have names that start with `podman`.
    pub(crate) fn podman_rules(&self) -> Rules {
        self.open().read(Owner::Podman(&mut |name| name.starts_with("podman"))).unwrap().rules
    }
}
