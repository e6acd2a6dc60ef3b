//! The varlink client with which `bypassctl` calls the daemon.

use std::io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof, WouldBlock};
use std::io::{self, BufRead, BufReader, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bypassd_dbus::varlink::{Call, INTERFACE, Reply, frame};
use bypassd_dbus::{Status, Traffic};
use bypassd_ipc::Paths;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::programs;

const TIMEOUT: Duration = Duration::from_secs(25);
/// A call is retried if the daemon dies before it answers: systemd restarts it at once, and every call is idempotent.
const TRIES: usize = 3;

/// Only the first connection starts the socket unit, or `monitor` and `top` would undo a `systemctl stop`.
static IS_FIRST: AtomicBool = AtomicBool::new(true);

/// The daemon's paths. `XDG_RUNTIME_DIR` is unset under `su` or cron, where the user's systemd may still run.
pub(crate) fn paths() -> Paths {
    Paths::from_env().unwrap_or_else(|| Paths::new(format!("/run/user/{}", nix::unistd::geteuid())))
}

/// The connection on which the replies to one call arrive.
pub(crate) struct Replies(BufReader<Socket>);

impl Replies {
    fn open(call: &Call, timeout: Duration) -> io::Result<Self> {
        let connect = || {
            let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
            socket.set_write_timeout(Some(timeout))?;
            socket.set_read_timeout((!call.more).then_some(timeout))?;
            socket.connect(&SockAddr::unix(paths().varlink_socket())?).map(|()| socket)
        };
        // Right after an install, the user's systemd has not started the unit.
        let is_first = IS_FIRST.swap(false, Ordering::Relaxed);
        let mut socket = connect().or_else(|error| match error.kind() {
            NotFound | ConnectionRefused if is_first => {
                programs::systemctl(&["start", "bypassd.socket"]).map_or(Err(error), |_| connect())
            }
            _ => Err(error),
        })?;
        socket.write_all(&frame(call)?)?;
        Ok(Self(BufReader::new(socket)))
    }

    fn read(&mut self) -> io::Result<Reply> {
        let mut bytes = Vec::new();
        self.0.read_until(0, &mut bytes)?;
        Ok(serde_json::from_slice(bytes.strip_suffix(&[0]).ok_or(UnexpectedEof)?)?)
    }

    /// The next reply, or `None` once the daemon has gone.
    pub(crate) fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.read().ok().map(unpack).transpose()
    }
}

fn unpack<T: DeserializeOwned>(reply: Reply) -> Result<T> {
    match (reply.error.as_deref(), reply.parameters["message"].as_str()) {
        (None, _) => serde_json::from_value(reply.parameters).context("the daemon is of another version; restart it"),
        (Some("org.varlink.service.PermissionDenied"), _) => bail!("this is another user's daemon; run as that user"),
        (Some(name), message) => bail!("{}", message.unwrap_or(name)),
    }
}

/// Makes a call. Returns the first reply, and the connection for any more.
fn exchange(method: &str, parameters: Value, more: bool, timeout: Duration) -> Result<(Reply, Replies)> {
    let call = Call { method: format!("{INTERFACE}.{method}"), parameters, more, oneway: false };
    let once = || Replies::open(&call, timeout).and_then(|mut replies| Ok((replies.read()?, replies)));
    let is_disconnect = |error: &io::Error| matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof);
    let last = (1..TRIES).fold(once(), |last, _| if last.as_ref().is_err_and(is_disconnect) { once() } else { last });
    last.map_err(|error| match error.kind() {
        WouldBlock => anyhow!("the daemon gave no answer in {} s", timeout.as_secs()),
        _ => anyhow!("cannot reach the daemon at {}: {error}", paths().varlink_socket().display()),
    })
}

fn with_hint<T>(result: Result<T>) -> Result<T> {
    ensure!(result.is_ok() || !nix::unistd::geteuid().is_root(), "root has no daemon; run as the containers' user");
    result.map_err(|error| anyhow!("{error}; `bypassctl doctor` finds the cause"))
}

pub(crate) fn call<T: DeserializeOwned>(method: &str, parameters: Value) -> Result<T> {
    unpack(with_hint(exchange(method, parameters, false, TIMEOUT))?.0)
}

pub(crate) fn stream<T: DeserializeOwned>(method: &str) -> Result<(T, Replies)> {
    let (first, rest) = with_hint(exchange(method, json!({}), true, TIMEOUT))?;
    Ok((unpack(first)?, rest))
}

pub(crate) fn status() -> Result<Status> {
    call("GetStatus", json!({}))
}

/// Like [`status`], but its errors do not advise to run `doctor`, which is its caller.
pub(crate) fn status_within(timeout: Duration) -> Result<Status> {
    unpack(exchange("GetStatus", json!({}), false, timeout)?.0)
}

pub(crate) fn traffic() -> Result<Traffic> {
    call("GetTraffic", json!({}))
}
