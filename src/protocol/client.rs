//! Reaching the daemon, and starting its socket unit if that is not running yet.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use socket2::{Domain, SockAddr, Socket, Type};

use super::{Answer, Channel, Request};
use crate::state::Paths;

/// The longest that a broken daemon holds up one step of a container's start.
const PATIENCE: Duration = Duration::from_secs(3);
/// The longest that `podman network create` waits for a lease.
pub const JOINING: Duration = Duration::from_secs(40);

/// A blocking channel, whose calls time out. This does not start the socket unit.
pub fn connect(paths: &Paths) -> io::Result<Channel> {
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.connect(&SockAddr::unix(paths.podman_socket())?)?;
    Ok(OwnedFd::from(socket).into())
}

pub fn ask(paths: &Paths, request: &Request, fds: &[BorrowedFd<'_>]) -> io::Result<Answer> {
    // A daemon that dies with the request in hand is replaced at once, and every request is safe to repeat.
    let mut tries = 0;
    loop {
        let channel = connect(paths).or_else(|_| start_socket_unit(paths).and_then(|()| connect(paths)))?;
        if matches!(request, Request::Join(_)) {
            channel.socket().set_read_timeout(Some(JOINING))?;
        }
        tries += 1;
        match channel.send(request, fds).and_then(|()| channel.receive()) {
            Err(error) if tries < 3 && error.kind() != io::ErrorKind::WouldBlock => {}
            answer => return answer.map(|(answer, _)| answer),
        }
    }
}

/// Right after an install, the user's systemd has not started the unit, and may not have read it.
fn start_socket_unit(paths: &Paths) -> io::Result<()> {
    let start = || systemctl(paths, &["start", "bypassd.socket"]);
    start().or_else(|_| systemctl(paths, &["daemon-reload"]).and_then(|()| start()))
}

fn systemctl(paths: &Paths, arguments: &[&str]) -> io::Result<()> {
    let mut child = Command::new("systemctl")
        .arg("--user")
        .args(arguments)
        .env_clear()
        .env("PATH", "/usr/local/bin:/usr/bin:/bin:/run/current-system/sw/bin")
        .env("XDG_RUNTIME_DIR", paths.runtime())
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    let deadline = Instant::now() + PATIENCE;
    while child.try_wait()?.is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
    }
    child.kill()?;
    match child.wait()?.success() {
        true => Ok(()),
        false => Err(io::Error::other(format!("`systemctl --user {}` failed", arguments.join(" ")))),
    }
}
