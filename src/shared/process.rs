//! Starting a helper process, and asking it. These calls block.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use bypassd_ipc::protocol::{Channel, HelperAnswer, HelperRequest};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const START_TIMEOUT: Duration = Duration::from_secs(15);

/// After an upgrade our executable is deleted, and the new one is at the same path.
pub(crate) fn own_program() -> io::Result<PathBuf> {
    Ok(std::env::current_exe()?.to_string_lossy().trim_end_matches(" (deleted)").into())
}

pub(crate) fn await_answer<T: DeserializeOwned>(channel: &Channel, timeout: Duration) -> io::Result<T> {
    channel.socket().set_nonblocking(false).and_then(|()| channel.socket().set_read_timeout(Some(timeout)))?;
    channel.receive_large().map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => {
            io::Error::new(ErrorKind::TimedOut, format!("it gave no answer in {} s", timeout.as_secs()))
        }
        _ => error,
    })
}

/// Runs the program with a channel as its input, sends it the message, and waits until it is ready.
pub(crate) fn start<const N: usize>(
    program: &Path,
    argument: &str,
    message: &impl Serialize,
    fds: [&dyn AsFd; N],
) -> io::Result<()> {
    let (ours, theirs) = Channel::pair()?;
    ours.send(message, &fds.map(AsFd::as_fd))?;
    // The scope moves the process out of the daemon's unit, and `setsid --fork` leaves us no child to reap.
    let mut command = Command::new("setsid");
    command.args(["--fork", "systemd-run", "--user", "--scope", "--quiet", "--collect", "--description=bypassd relay"]);
    for name in ["NOTIFY_SOCKET", "LISTEN_FDS", "LISTEN_FDNAMES"] {
        command.env_remove(name);
    }
    command
        .arg(program)
        .arg(argument)
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .status()
        .map_err(io::Error::other)?;
    drop(command);
    match await_answer(&ours, START_TIMEOUT) {
        Ok(HelperAnswer::Error(why)) => Err(io::Error::other(why)),
        Ok(_) => Ok(()),
        Err(error) => Err(io::Error::other(format!(
            "{} did not start: {error}; read `journalctl --user -u bypassd`",
            program.display()
        ))),
    }
}

pub(super) fn means_gone(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
    matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof)
}

/// Whether nothing listens at the socket. This does not block.
pub(crate) fn is_gone(socket: &Path) -> bool {
    Channel::connect(socket).is_err_and(|error| means_gone(&error))
}

/// `None` if there is no helper, or it dies before it answers.
pub(crate) fn ask(socket: &Path, request: &HelperRequest) -> io::Result<Option<HelperAnswer>> {
    let exchange = |channel: Channel| channel.send(request, &[]).and_then(|()| await_answer(&channel, ANSWER_TIMEOUT));
    match Channel::connect(socket).and_then(exchange) {
        Err(error) if means_gone(&error) => Ok(None),
        answer => answer.map(Some),
    }
}
