//! Ending an `accept` with a client's socket.
//!
//! The kernel can do it in one step, which no signal comes between. But then we hold the socket until this thread runs
//! again, and a quick server has closed it by then: epoll goes on reporting a descriptor that the server has given up.
//! In two steps we let go before the call returns. A signal between them leaves the program a descriptor that it
//! does not know of, so they are for threads that have an epoll instance and expect no signals.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bypassd_sys::process::TargetFd;
use bypassd_sys::sockaddr::for_family;
use bypassd_sys::{procfs, tcp};

use super::Acceptor;
use super::ports::{PendingClient, Server};
use crate::supervisor::call::{Call, Reply};
use crate::supervisor::network::Network;
use crate::supervisor::process::Task;

/// In the journal's note, beside a socket's cookie: the caller may have that socket already.
const GIVING: u64 = 1 << 63;
/// How long a thread's signal handlers are taken to stay the same.
const FRESH_FOR: Duration = Duration::from_millis(100);
/// Signals that a thread brings on itself, or that come once to end the program. The last two are the C library's own.
const HARMLESS: [i32; 13] = {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGINT, SIGPIPE, SIGQUIT, SIGSEGV, SIGSYS, SIGTERM, SIGTRAP};
    [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGSYS, SIGTRAP, SIGINT, SIGQUIT, SIGTERM, 32, 33]
};

/// A client that is in a thread's descriptor table, and whose `accept` was taken back.
#[derive(Clone, Copy)]
struct Unclaimed {
    fd: TargetFd,
    cookie: u64,
    listener: u64,
    peer: SocketAddr,
}

/// What we know of one thread's `accept` calls.
#[derive(Default)]
pub struct Handovers {
    /// Whether they take two steps, and until when.
    two_steps: Cell<Option<(bool, Instant)>>,
    unclaimed: Cell<Option<Unclaimed>>,
}

impl Handovers {
    /// The thread's `accept` has returned its client.
    pub fn claimed(&self) {
        self.unclaimed.set(None);
    }
}

fn holds(task: &Task, fd: TargetFd, cookie: u64) -> bool {
    task.file(fd).and_then(tcp::cookie).is_ok_and(|found| found == cookie)
}

impl Acceptor {
    fn takes_two_steps(&self, call: &Call, task: &Task) -> bool {
        if task.is_signalled() || task.note().load(Relaxed) != 0 {
            return false;
        }
        let (now, known) = (Instant::now(), &task.handovers().two_steps);
        let (suits, until) = known.get().filter(|&(_, until)| now < until).unwrap_or_else(|| {
            let harmless = HARMLESS.iter().fold(0, |mask, signal| mask | 1 << (signal - 1));
            let calm = procfs::handled_signals(call.tid).is_ok_and(|handled| handled & !harmless == 0);
            (calm && task.epolls().exist(call.tid, call.fd()), now + FRESH_FOR)
        });
        known.set(Some((suits, until)));
        suits
    }

    fn name_peer(&self, call: &Call, task: &Task, peer: SocketAddr) -> io::Result<()> {
        if call.args[1] == 0 { Ok(()) } else { task.give_address(call, peer) }
    }

    pub(super) fn hand_over(
        &mut self,
        network: &mut Network,
        call: &Call,
        task: &Task,
        guest: PendingClient,
        server: &Server,
        cloexec: bool,
    ) -> io::Result<Reply> {
        let (peer, listener) = (for_family(guest.peer, server.address.is_ipv6()), call.source.listener());
        if guest.is_switched() {
            network.expect_host_socket();
        }
        let given = self.name_peer(call, task, peer).and_then(|()| {
            if !self.takes_two_steps(call, task) {
                return listener.finish_with(call.id, guest.socket().as_fd(), cloexec).map(|()| None);
            }
            let cookie = tcp::cookie(guest.socket())?;
            task.note().store(GIVING | cookie, Relaxed);
            let fd = listener.install(call.id, guest.socket().as_fd(), cloexec)?;
            Ok(Some(Unclaimed { fd, cookie, listener: server.cookie, peer }))
        });
        match given {
            Ok(unclaimed) => {
                guest.outcome().into_iter().for_each(|outcome| self.counters.count(call, outcome));
                drop(guest);
                Ok(unclaimed.map_or(Reply::Answered, |unclaimed| tell(task, unclaimed)))
            }
            // The kernel, too, drops the connection if it cannot write the address.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EFAULT | libc::EINVAL)) => Err(error),
            // A signal, or a full descriptor table: the client waits for the next call.
            Err(error) => {
                self.ports.give_back(guest);
                Ok(Reply::Fail(error.raw_os_error().unwrap_or(libc::EMFILE)))
            }
        }
    }

    /// Takes the second step, if a signal or the last daemon's end came after the first.
    pub(super) fn complete_hand_over(&self, call: &Call, task: &Task, listener: u64) -> io::Result<Option<Reply>> {
        let note = task.note();
        let unclaimed = match note.load(Relaxed) {
            noted if noted & GIVING != 0 => {
                let cookie = noted & !GIVING;
                let fd = procfs::descriptors(call.tid)?.find(|&fd| holds(task, fd, cookie));
                if let Some(fd) = fd {
                    // The address was written before the first step.
                    return Ok(Some(Reply::Descriptor(fd)));
                }
                note.store(0, Relaxed);
                None
            }
            _ => task.handovers().unclaimed.get().filter(|unclaimed| unclaimed.listener == listener),
        };
        let Some(unclaimed) = unclaimed else { return Ok(None) };
        if !holds(task, unclaimed.fd, unclaimed.cookie) {
            task.handovers().claimed();
            return Ok(None);
        }
        self.name_peer(call, task, unclaimed.peer).map(|()| Some(tell(task, unclaimed)))
    }
}

/// The client stays noted until the kernel has taken this answer.
fn tell(task: &Task, unclaimed: Unclaimed) -> Reply {
    task.handovers().unclaimed.set(Some(unclaimed));
    Reply::Descriptor(unclaimed.fd)
}
