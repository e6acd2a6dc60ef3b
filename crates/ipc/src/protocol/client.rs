//! Sends a request to the daemon, and starts the daemon's socket unit if that is not running yet.

use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use socket2::{Domain, SockAddr, Socket, Type};

use super::{Answer, Channel, Request};
use crate::Paths;

/// The longest that a broken daemon holds up one step of a container's start.
const TIMEOUT: Duration = Duration::from_secs(3);
/// The longest that one step waits for a daemon that systemd is still starting.
const START_TIMEOUT: Duration = Duration::from_secs(20);
/// How often the daemon's unit is checked while a request is unanswered.
const UNIT_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The longest that `podman network create` waits for a lease.
pub const JOIN_TIMEOUT: Duration = Duration::from_secs(40);

/// A blocking channel, whose calls time out. This does not start the socket unit.
pub fn connect(paths: &Paths) -> io::Result<Channel> {
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    socket.connect(&SockAddr::unix(paths.podman_socket())?)?;
    Ok(OwnedFd::from(socket).into())
}

pub fn ask(paths: &Paths, request: &Request, fds: &[BorrowedFd<'_>]) -> io::Result<Answer> {
    // Retry if the daemon dies before it answers: systemd restarts it at once, and every request is idempotent.
    let mut tries = 0;
    loop {
        let channel = connect(paths).or_else(|_| start_socket_unit(paths).and_then(|()| connect(paths)))?;
        let timeout = if matches!(request, Request::Join(_)) { JOIN_TIMEOUT } else { TIMEOUT };
        tries += 1;
        match channel.send(request, fds).and_then(|()| await_answer(paths, &channel, timeout)) {
            Err(error) if tries < 3 && !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {}
            answer => return answer,
        }
    }
}

/// `timeout` counts from when the daemon has started, which can take seconds on a busy machine.
fn await_answer(paths: &Paths, channel: &Channel, timeout: Duration) -> io::Result<Answer> {
    channel.socket().set_read_timeout(Some(UNIT_POLL_INTERVAL))?;
    let sent = Instant::now();
    let mut deadline = sent + timeout;
    loop {
        match channel.receive() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            answer => return answer.map(|(answer, _)| answer),
        }
        if Instant::now() >= deadline {
            return Err(io::Error::new(ErrorKind::TimedOut, format!("waited {} s", sent.elapsed().as_secs())));
        }
        if sent.elapsed() + TIMEOUT < START_TIMEOUT && is_starting(paths) {
            deadline = Instant::now() + timeout;
        }
    }
}

/// A daemon that crashes again and again has a start job too, but is not worth waiting for.
fn is_starting(paths: &Paths) -> bool {
    let shown = systemctl(paths, &["show", "--property=Job,NRestarts", "bypassd.service"]).unwrap_or_default();
    let value = |prefix| shown.lines().find_map(|line| line.strip_prefix(prefix));
    value("Job=").is_some_and(|job| !job.is_empty()) && value("NRestarts=") == Some("0")
}

/// Right after an install, the user's systemd has not started the unit, and may not have read it.
fn start_socket_unit(paths: &Paths) -> io::Result<()> {
    let start = || systemctl(paths, &["start", "bypassd.socket"]);
    start().or_else(|_| systemctl(paths, &["daemon-reload"]).and_then(|_| start())).map(drop)
}

/// Runs `systemctl --user` and returns its output, which must fit into a pipe.
fn systemctl(paths: &Paths, arguments: &[&str]) -> io::Result<String> {
    let mut child = Command::new("systemctl")
        .arg("--user")
        .args(arguments)
        .env_clear()
        .env("PATH", "/usr/local/bin:/usr/bin:/bin:/run/current-system/sw/bin")
        .env("XDG_RUNTIME_DIR", paths.runtime())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let deadline = Instant::now() + TIMEOUT;
    while child.try_wait()?.is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
    }
    child.kill()?;
    let output = child.wait_with_output()?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => Err(io::Error::other(format!("`systemctl --user {}` failed", arguments.join(" ")))),
    }
}
