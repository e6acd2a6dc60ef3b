//! The service's main process, which does nothing but end when the daemon does.
//!
//! A supervisor that waits for a page of a container's hung FUSE mount cannot be killed, and a process lasts as long
//! as its last thread. If that process were systemd's main one, no new daemon would start for the other containers.

use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{fs, io};

use bypassd_sys::fork::{self, Child};
use bypassd_sys::process::Tid;
use bypassd_sys::procfs::{self, stat};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::SignalFd;
use nix::unistd::getppid;
use tracing::warn;

/// A killed thread that has not run for this long is stuck.
const STUCK: Duration = Duration::from_millis(50);
const MAX_WAIT: Duration = Duration::from_secs(5);
/// Fields of a `stat` file, counted from the one after the name.
const STATE: usize = 0;
const EXIT_STATUS: usize = 49;

/// Returns twice: in the daemon with `None`, and in the parent with the daemon's exit code once it has ended.
pub fn start() -> io::Result<Option<ExitCode>> {
    let name = prctl::get_name()?;
    prctl::set_name(c"bypassd-guard")?;
    // An earlier daemon that is still ending has become a child of systemd, like this process.
    for process in procfs::children(Tid(getppid().as_raw())) {
        if stat(&format!("/proc/{}", process.0), STATE).is_some_and(|(other, _)| other.as_bytes() == name.as_bytes()) {
            wait_for_earlier_daemon(process);
        }
    }
    // Blocked before the fork, so that no signal is lost before it can be forwarded.
    let old_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let Some(daemon) = fork::fork_daemon()? else {
        prctl::set_name(&name)?;
        old_mask.thread_set_mask()?;
        return Ok(None);
    };
    forward_signals(&daemon)?;
    Ok(Some(exit_like(&daemon)))
}

/// Waits until an earlier daemon can do no more: its last system calls may still write to a journal, and its
/// descriptors hold names and ports. A stuck thread holds only what is its own container's.
fn wait_for_earlier_daemon(earlier: Tid) {
    let (began, mut last_ran) = (Instant::now(), Instant::now());
    loop {
        let tasks = fs::read_dir(format!("/proc/{}/task", earlier.0)).into_iter().flatten().flatten();
        let threads = tasks.filter_map(|task| stat(task.path().to_str()?, STATE));
        let (names, states): (Vec<_>, String) = threads.filter(|(_, state)| state != "Z" && state != "X").unzip();
        if names.is_empty() {
            return;
        } else if states.contains('R') {
            last_ran = Instant::now();
        }
        if last_ran.elapsed() > STUCK || began.elapsed() > MAX_WAIT {
            let (pid, names) = (earlier.0, names.join(", "));
            return warn!(
                "going on beside an earlier daemon (pid {pid}), whose thread for {names} waits in the kernel. \
                 If it stays, end the hung FUSE server that this container uses, or the container"
            );
        }
        sleep(Duration::from_millis(2));
    }
}

/// Returns when the daemon's main thread has ended.
fn forward_signals(daemon: &Child) -> io::Result<()> {
    let mut forwarded = SigSet::all();
    forwarded.remove(Signal::SIGCHLD);
    let signals = SignalFd::new(&forwarded)?;
    loop {
        let mut fds = [daemon.exit_pipe.as_fd(), signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match poll(&mut fds, PollTimeout::NONE) {
            Ok(_) if fds[0].any() != Some(false) => return Ok(()),
            Ok(_) => {
                let signal = signals.read_signal()?.and_then(|got| Signal::try_from(got.ssi_signo as i32).ok());
                signal.map_or(Ok(()), |signal| kill(daemon.pid, signal))?;
            }
            Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// Ends this process as the daemon has ended, reading its status from `/proc`. `wait` would block on a stuck thread. It
/// would also free the pid, by which systemd tells that the daemon's last descriptors for the store are this service's.
fn exit_like(daemon: &Child) -> ExitCode {
    let raw = stat(&format!("/proc/{}", daemon.pid), EXIT_STATUS).and_then(|(_, raw)| raw.parse().ok());
    let Some(status) = raw.map(ExitStatus::from_raw) else { return ExitCode::FAILURE };
    if let Some(signal) = status.signal().and_then(|number| Signal::try_from(number).ok()) {
        fork::exit_by_signal(signal);
    }
    status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8))
}
