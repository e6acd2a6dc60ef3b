//! A trapped call: which one it is, its arguments, and the answer to it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use bypassd_core::policy::Mode;
use bypassd_core::record::{Record, Traps};
use bypassd_sys::process::{TargetFd, Tid};
use bypassd_sys::seccomp::Listener;
use bypassd_sys::sockaddr;
use parking_lot::Mutex;

use super::parked::Wait;
use crate::shared::journal::Journal;

/// What the record says of a listener's container.
struct Admitted {
    row: usize,
    max_mode: Mode,
    traps: Traps,
    selinux_label: Option<String>,
}

/// A seccomp listener, and the container that it belongs to. Each `podman exec` brings another.
pub(crate) struct CallSource {
    serial: u64,
    listener: Listener,
    journal: Arc<Journal>,
    container: String,
    admitted: Mutex<Admitted>,
    synchronous: AtomicBool,
}

impl CallSource {
    pub(crate) fn new(serial: u64, listener: Listener, journal: Arc<Journal>, container: String) -> Self {
        // If the container's record is lost, it may still hold sealed sockets, so assume that it does.
        let traps = Traps { seal: true, ..Traps::default() };
        let admitted = Mutex::new(Admitted { row: 0, max_mode: Mode::HIGHEST, traps, selinux_label: None });
        Self { serial, listener, journal, container, admitted, synchronous: true.into() }
    }

    /// Takes a call into a slot of the journal, and gives that. There is none if a signal has already taken it back.
    pub(crate) fn receive(&self) -> Option<usize> {
        let index = self.journal.free_slot()?;
        let slot = self.journal.slot(index);
        slot.note.store(0, Relaxed);
        slot.source.store(self.serial, Relaxed);
        self.listener.receive(slot.notification).inspect_err(|_| slot.clear()).ok().map(|()| index)
    }

    /// The one place that answers the kernel, and frees the call's slot. Gives whether the kernel took the answer, which
    /// it does unless the call is gone.
    pub(crate) fn answer(&self, id: u64, slot: usize, reply: Reply) -> bool {
        let accepted = match reply {
            Reply::Continue | Reply::Park(_) => self.listener.resume(id).is_ok(),
            Reply::Done => self.listener.finish(id, 0).is_ok(),
            Reply::Fail(errno) => self.listener.finish(id, errno).is_ok(),
            Reply::Descriptor(fd) => self.listener.finish_as(id, fd).is_ok(),
            Reply::Answered => true,
            Reply::Gone => false,
        };
        self.journal.slot(slot).clear();
        accepted
    }

    /// See [`Listener::set_synchronous`].
    pub(crate) fn set_synchronous(&self, synchronous: bool) {
        if self.synchronous.swap(synchronous, Relaxed) != synchronous {
            self.listener.set_synchronous(synchronous);
        }
    }

    pub(crate) fn serial(&self) -> u64 {
        self.serial
    }

    pub(crate) fn listener(&self) -> &Listener {
        &self.listener
    }

    /// The container's row of counters in the journal.
    pub(crate) fn row(&self) -> usize {
        self.admitted.lock().row
    }

    /// The container's own limit on the mode of its networks.
    pub(crate) fn max_mode(&self) -> Mode {
        self.admitted.lock().max_mode
    }

    pub(crate) fn traps(&self) -> Traps {
        self.admitted.lock().traps
    }

    pub(crate) fn selinux_label(&self) -> Option<String> {
        self.admitted.lock().selinux_label.clone()
    }

    /// Takes in what the record says of its container.
    pub(crate) fn follow(&self, record: &Record) {
        if let Some(container) = record.container(&self.container) {
            let (max_mode, selinux_label) = (container.mode.unwrap_or(Mode::HIGHEST), container.selinux_label.clone());
            *self.admitted.lock() = Admitted { row: container.row, max_mode, traps: container.traps, selinux_label };
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Connect,
    Bind,
    Listen,
    Accept,
    Accept4,
    SockName,
    PeerName,
    /// A send that may hold `MSG_FASTOPEN`, and so be a `connect`.
    Send,
    /// A read that may hold `MSG_WAITALL`, in the argument with this index.
    Receive {
        flags: usize,
    },
    Splice,
    Shutdown,
    EpollCreate,
    SetOption,
    Landlock,
    /// `io_uring_setup`.
    NewRing,
    /// `seccomp`, with a request for a listener.
    Seccomp,
    /// The 32-bit multiplexer.
    Socketcall,
}

#[derive(Clone)]
pub(crate) struct Call {
    pub(crate) source: Arc<CallSource>,
    pub(crate) id: u64,
    /// Where it is in the journal.
    pub(crate) slot: usize,
    pub(crate) tid: Tid,
    pub(crate) kind: Kind,
    pub(crate) args: [u64; 5],
    /// They came through `socketcall`, from memory that the program can still change.
    pub(crate) multiplexed: bool,
    /// All six arguments as they were passed, and where the call was made.
    pub(crate) registers: [u64; 7],
    /// An earlier daemon received it, and may have done part of the work.
    pub(crate) recovered: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Reply {
    /// The kernel runs the call. Racing this gains a program nothing that the socket's guard does not stop.
    Continue,
    /// The call returns 0.
    Done,
    Fail(i32),
    /// The call returns a descriptor that the caller has.
    Descriptor(TargetFd),
    /// The handler has answered.
    Answered,
    /// A signal has taken the call back.
    Gone,
    /// The call waits for a socket. If there is no room to park it, the kernel runs it.
    Park(Wait),
}

pub(crate) fn errno(number: i32) -> io::Error {
    io::Error::from_raw_os_error(number)
}

impl Call {
    pub(crate) fn fd(&self) -> TargetFd {
        TargetFd(self.args[0] as i32)
    }

    /// The journal's note on it, which is for the next daemon.
    pub(crate) fn note(&self) -> &AtomicU64 {
        self.source.journal.slot(self.slot).note
    }

    pub(crate) fn answer(&self, reply: Reply) -> bool {
        self.source.answer(self.id, self.slot, reply)
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.source.listener().is_waiting(self.id)
    }

    /// Whether the kernel must not go on with it, since a second thread could turn it on a sealed socket.
    pub(crate) fn is_delegated(&self) -> bool {
        let could_unseal = match self.kind {
            // The kernel takes no shorter or longer address for a TCP socket.
            Kind::Bind => self.multiplexed || (16..=sockaddr::MAX_LENGTH).contains(&(self.args[2] as u32 as usize)),
            Kind::SetOption => self.multiplexed || self.is_guarded_option(),
            _ => false,
        };
        could_unseal && self.source.traps().seal
    }

    /// The answer when its handler has failed.
    pub(crate) fn after(&self, error: &io::Error) -> Reply {
        match error.raw_os_error() {
            Some(code @ (libc::EBADF | libc::EFAULT | libc::EINVAL | libc::ENOBUFS)) => Reply::Fail(code),
            _ if !self.is_waiting() => Reply::Gone,
            _ if self.is_delegated() => Reply::Fail(libc::ENOBUFS),
            _ => Reply::Continue,
        }
    }

    /// The answer to `seccomp` with a request for a listener. It is the kernel's own for as long as our listener is
    /// open, and once that has closed the call fails with `ENOSYS`.
    pub(crate) fn refuse_listener(&self) -> Reply {
        match (self.args[0] as u32, self.args[2]) {
            (libc::SECCOMP_SET_MODE_FILTER, 1..) => Reply::Fail(libc::EBUSY),
            // With no filter to load, it only asks whether the kernel knows the flags.
            _ => Reply::Continue,
        }
    }

    /// The level and the name of a `setsockopt`.
    pub(crate) fn option(&self) -> (i32, i32) {
        (self.args[1] as i32, self.args[2] as i32)
    }

    pub(crate) fn is_guarded_option(&self) -> bool {
        self.source.traps().options().any(|option| option == self.option())
    }

    /// The address argument of `connect` or `bind`, copied once. `None` if it is malformed, which the kernel reports.
    pub(crate) fn address(&self) -> Option<SocketAddr> {
        let mut bytes = [0; sockaddr::MAX_LENGTH];
        let bytes = bytes.get_mut(..self.args[2] as u32 as usize)?;
        self.tid.read(self.args[1], bytes).ok()?;
        sockaddr::parse(bytes)
    }
}
