//! Forks the daemon from the parent process that watches it, and short-lived children that drop privileges.

use std::io;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, Signal, raise, signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, getpid, getppid, pipe2};

use crate::process::Tid;
use crate::procfs;

pub struct Child {
    pub pid: Pid,
    /// A pipe that hangs up when the descriptor table of the child's main thread closes, whatever its other threads do.
    pub exit_pipe: OwnedFd,
}

/// Forks, and returns `Some` in the parent. Only the child keeps the descriptors from systemd, and it is
/// killed when the parent ends. Call it before anything opens a descriptor or starts a thread.
pub fn fork_daemon() -> io::Result<Option<Child>> {
    let parent = getpid();
    if procfs::status(Tid::current(), "Threads", 0)? != 1 {
        return Err(io::Error::other("a process with threads cannot fork"));
    }
    let is_ours = std::env::var("LISTEN_PID").is_ok_and(|pid| pid == parent.to_string());
    let passed = std::env::var("LISTEN_FDS").ok().filter(|_| is_ours).and_then(|count| count.parse().ok());
    let (exit_pipe, held) = pipe2(OFlag::O_CLOEXEC)?;
    // SAFETY: there is no other thread.
    match unsafe { fork() }? {
        ForkResult::Parent { child } => {
            for number in (3..).take(passed.unwrap_or(0)) {
                drop(super::passing::inherited(number));
            }
            Ok(Some(Child { pid: child, exit_pipe }))
        }
        ForkResult::Child => {
            std::mem::forget(held);
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != parent {
                raise(Signal::SIGKILL)?;
            }
            if is_ours {
                // SAFETY: there is no other thread.
                unsafe { std::env::set_var("LISTEN_PID", getpid().to_string()) };
            }
            Ok(None)
        }
    }
}

/// Runs `work` in a copy of this process, which may change its IDs, root and labels for good. Only an error number
/// comes back. `work` may allocate, but must take no other lock: the thread that holds it does not exist there.
pub fn run_in_child(work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    // SAFETY: the C library keeps its allocator usable in the child, which leaves by `_exit` and never returns.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        // The copy holds the daemon's memory, and may take on the IDs of a process that could then trace it.
        let done =
            catch_unwind(AssertUnwindSafe(|| prctl::set_dumpable(false).map_err(Into::into).and_then(|()| work())));
        let code =
            done.map_or(libc::EIO, |done| done.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0));
        // SAFETY: this ends the process.
        unsafe { libc::_exit(code) }
    };
    loop {
        match waitpid(child, None) {
            Ok(WaitStatus::Exited(_, 0)) => return Ok(()),
            Ok(WaitStatus::Exited(_, code)) => return Err(io::Error::from_raw_os_error(code)),
            Err(Errno::EINTR) => {}
            _ => return Err(io::Error::from_raw_os_error(libc::EIO)),
        }
    }
}

/// Ends this process by a signal, without a core dump. Returns if the signal is not one that ends a process.
pub fn exit_by_signal(cause: Signal) {
    let _ = prctl::set_dumpable(false);
    // SAFETY: this installs no handler.
    let _ = unsafe { signal(cause, SigHandler::SigDfl) };
    let _ = SigSet::from(cause).thread_unblock();
    let _ = raise(cause);
}
