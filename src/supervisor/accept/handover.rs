//! The hand-over: ending a trapped `accept` with a client's socket as its result.
//!
//! The kernel can install the descriptor and end the call in one step, which no signal comes between. But then the
//! supervisor holds the socket until it runs again, and a quick server has closed it by then: epoll goes on reporting
//! a descriptor that the server has given up. In two steps the supervisor closes its copy before the call returns. A
//! signal between them leaves the program a descriptor that it does not know of, so two steps are for threads that
//! have an epoll instance and expect no signals.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bypassd_sys::process::TargetFd;
use bypassd_sys::sockaddr::for_family;
use bypassd_sys::{procfs, tcp};

use super::client::PendingClient;
use super::listener::Listener;
use crate::supervisor::call::{Call, Reply};
use crate::supervisor::process::Task;

/// Set in the call's journal note, beside a socket's cookie, when that socket may be in the caller's table already.
const GIVING: u64 = 1 << 63;
/// How long a thread's signal handlers are taken to stay the same.
const HANDLERS_MAX_AGE: Duration = Duration::from_millis(100);
/// Signals that a thread brings on itself, or that come once to end the program. The last two are the C library's own.
const HARMLESS_SIGNALS: [i32; 13] = {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGINT, SIGPIPE, SIGQUIT, SIGSEGV, SIGSYS, SIGTERM, SIGTRAP};
    [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGSYS, SIGTRAP, SIGINT, SIGQUIT, SIGTERM, 32, 33]
};

/// A client that is in a thread's descriptor table, but that no `accept` has returned yet.
#[derive(Clone, Copy)]
struct Unclaimed {
    fd: TargetFd,
    cookie: u64,
    listener: u64,
    peer: SocketAddr,
}

/// What the supervisor remembers of one thread's `accept` calls.
#[derive(Default)]
pub(crate) struct Handovers {
    /// Whether they take two steps, and until when that holds.
    two_steps: Cell<Option<(bool, Instant)>>,
    unclaimed: Cell<Option<Unclaimed>>,
}

impl Handovers {
    /// The thread's `accept` has returned its client.
    pub(crate) fn claimed(&self) {
        self.unclaimed.set(None);
    }
}

/// Installs the client's socket in the caller's table. Close the socket before sending the reply, if one is left.
pub(crate) fn start(
    call: &Call,
    task: &Task,
    client: &PendingClient,
    listener: &Listener,
    cloexec: bool,
) -> io::Result<Reply> {
    let (socket, peer) = (client.socket().as_fd(), for_family(client.peer(), listener.address.is_ipv6()));
    write_peer(call, task, peer)?;
    if !takes_two_steps(call, task) {
        return call.source.listener().finish_with(call.id, socket, cloexec).map(|()| Reply::Answered);
    }
    let cookie = tcp::cookie(socket)?;
    call.note().store(GIVING | cookie, Relaxed);
    let fd = call.source.listener().install(call.id, socket, cloexec)?;
    // The client stays unclaimed until the kernel has taken the reply.
    task.handovers().unclaimed.set(Some(Unclaimed { fd, cookie, listener: listener.cookie, peer }));
    Ok(Reply::Descriptor(fd))
}

/// Gives the second step's reply, if a signal or the last daemon's end came after the first. `listener` is a cookie.
pub(crate) fn resume(call: &Call, task: &Task, listener: u64) -> io::Result<Option<Reply>> {
    let noted = call.note().load(Relaxed);
    if noted & GIVING != 0 {
        let fd = procfs::descriptors(call.tid)?.find(|&fd| holds(task, fd, noted & !GIVING));
        if fd.is_none() {
            call.note().store(0, Relaxed);
        }
        // The peer's address was written before the first step.
        return Ok(fd.map(Reply::Descriptor));
    }
    let unclaimed = task.handovers().unclaimed.get().filter(|unclaimed| unclaimed.listener == listener);
    let Some(Unclaimed { fd, cookie, peer, .. }) = unclaimed else { return Ok(None) };
    if !holds(task, fd, cookie) {
        task.handovers().claimed();
        return Ok(None);
    }
    write_peer(call, task, peer).map(|()| Some(Reply::Descriptor(fd)))
}

fn takes_two_steps(call: &Call, task: &Task) -> bool {
    if task.is_signalled() || call.note().load(Relaxed) != 0 {
        return false;
    }
    let (now, cached) = (Instant::now(), &task.handovers().two_steps);
    let (two_steps, until) = cached.get().filter(|&(_, until)| now < until).unwrap_or_else(|| {
        let harmless = HARMLESS_SIGNALS.iter().fold(0, |mask, signal| mask | 1 << (signal - 1));
        let expects_none = procfs::handled_signals(call.tid).is_ok_and(|handled| handled & !harmless == 0);
        (expects_none && task.epolls().exist(call.tid, call.fd()), now + HANDLERS_MAX_AGE)
    });
    cached.set(Some((two_steps, until)));
    two_steps
}

fn write_peer(call: &Call, task: &Task, peer: SocketAddr) -> io::Result<()> {
    if call.args[1] == 0 { Ok(()) } else { task.give_address(call, peer) }
}

fn holds(task: &Task, fd: TargetFd, cookie: u64) -> bool {
    task.file(fd).and_then(tcp::cookie).is_ok_and(|found| found == cookie)
}
