//! One thread of a container's: a handle to its descriptors, and what its earlier calls have left behind.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bypassd_sys::process::{PidFd, TargetFd, Tid};
use bypassd_sys::{procfs, seccomp, sockaddr};
use parking_lot::{Mutex, MutexGuard};

use super::epolls::Epolls;
use super::repeats::{PendingReply, Repeats};
use super::tables::Tables;
use crate::supervisor::accept::Handovers;
use crate::supervisor::call::{Call, Reply, errno};

/// After this many switches in a row that found no other holder of the socket, the next is expected to find none.
const UNSHARED: u32 = 16;
/// An event loop goes round as many descriptor numbers as it has connections at once.
const MAX_FDINFO_FILES: usize = 32;

pub(crate) struct Task {
    tid: Tid,
    handle: PidFd,
    /// Before Linux 6.9, `handle` is that of the process, whose leader this is.
    leader: Option<Tid>,
    /// The last `fdinfo` files, kept open: programs reuse descriptor numbers, and reading costs a third of opening.
    fdinfo: RefCell<VecDeque<(TargetFd, File)>>,
    tables: Arc<Tables>,
    epolls: OnceCell<Arc<Mutex<Epolls>>>,
    repeats: Repeats,
    handovers: Handovers,
    /// How many of its sockets have been switched since one had to be given back.
    switched: Cell<u32>,
    displaced: Cell<Option<(TargetFd, OwnedFd)>>,
}

impl Task {
    pub(super) fn open(tid: Tid, tables: Arc<Tables>) -> io::Result<Self> {
        let (handle, leader) = match PidFd::of_thread(tid) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                let leader = Tid(procfs::status(tid, "Tgid", 0)? as i32);
                (PidFd::of_process(leader)?, Some(leader))
            }
            opened => (opened?, None),
        };
        let (fdinfo, epolls, repeats, handovers, switched, displaced) = Default::default();
        Ok(Self { tid, handle, leader, fdinfo, tables, epolls, repeats, handovers, switched, displaced })
    }

    pub(super) fn handle(&self) -> &PidFd {
        &self.handle
    }

    /// Answers its call, and notes whether the kernel refused that because a signal has taken the call back.
    pub(crate) fn answer(&self, call: &Call, reply: Reply) {
        let accepted = call.answer(reply);
        let may_be_dropped = || call.source.traps().killable && seccomp::may_drop_killable_answers();
        self.repeats.answered(call.registers, accepted, may_be_dropped);
        if accepted && matches!(reply, Reply::Descriptor(_)) {
            self.handovers.claimed();
        }
    }

    pub(crate) fn tid(&self) -> Tid {
        self.tid
    }

    pub(crate) fn handovers(&self) -> &Handovers {
        &self.handovers
    }

    fn table(&self) -> &Arc<Mutex<Epolls>> {
        self.epolls.get_or_init(|| self.tables.of(self.tid).unwrap_or_default())
    }

    /// A number that is the same for the threads of one descriptor table.
    pub(crate) fn table_id(&self) -> usize {
        Arc::as_ptr(self.table()).addr()
    }

    /// What we know of the epoll instances in its descriptor table.
    pub(crate) fn epolls(&self) -> MutexGuard<'_, Epolls> {
        self.table().lock()
    }

    /// What an earlier try of this call has left to be told, if the call is a repeat.
    pub(crate) fn pending(&self, call: &Call) -> Option<PendingReply> {
        self.repeats
            .pending(call.registers)
            .or_else(|| call.recovered.then(|| PendingReply::of_note(call.note().load(Relaxed))))
    }

    pub(crate) fn remember(&self, call: &Call, reply: PendingReply) {
        self.repeats.remember(call.registers, reply);
    }

    /// Whether a signal has ever taken one of its calls back.
    pub(crate) fn is_signalled(&self) -> bool {
        self.repeats.is_signalled()
    }

    /// Keeps a shared socket that a signal stopped us from giving back, for the thread's next `connect`.
    pub(crate) fn displace(&self, fd: TargetFd, socket: OwnedFd) {
        self.displaced.set(Some((fd, socket)));
    }

    pub(crate) fn take_displaced(&self) -> Option<(TargetFd, OwnedFd)> {
        self.displaced.take()
    }

    /// Fills the address and length arguments of `accept` or `getsockname`, as the kernel does.
    pub(crate) fn give_address(&self, call: &Call, address: SocketAddr) -> io::Result<()> {
        let (bytes, mut room) = (sockaddr::encode(address), [0; 4]);
        call.tid.read(call.args[2], &mut room)?;
        let mut room = usize::try_from(i32::from_ne_bytes(room)).map_err(|_| errno(libc::EINVAL))?;
        if let Some(PendingReply::BufferSize(real)) = self.pending(call) {
            room = room.min(real);
        }
        if room < bytes.len() {
            self.remember(call, PendingReply::BufferSize(room));
            call.note().store(PendingReply::BufferSize(room).note(), Relaxed);
        }
        // Once a signal has ended the call, that memory may be in use for something else.
        if !call.is_waiting() {
            return Err(errno(libc::ENOENT));
        }
        let length = (bytes.len() as i32).to_ne_bytes();
        call.tid.write([(call.args[1], &bytes[..room.min(bytes.len())]), (call.args[2], &length)])
    }

    /// Whether its next socket may well turn out to be open in another process too.
    pub(crate) fn may_share(&self) -> bool {
        self.switched.get() < UNSHARED
    }

    pub(crate) fn note_swap(&self, given_back: bool) {
        self.switched.set(if given_back { 0 } else { self.switched.get().saturating_add(1) });
    }

    pub(crate) fn file(&self, fd: TargetFd) -> io::Result<OwnedFd> {
        match self.leader {
            Some(leader) if !self.tid.shares_descriptors_with(leader)? => Err(errno(libc::ESRCH)),
            _ => self.handle.copy(fd),
        }
    }

    /// The descriptor's `O_CLOEXEC`, and its file's status flags.
    pub(crate) fn flags(&self, fd: TargetFd) -> io::Result<i32> {
        let mut files = self.fdinfo.borrow_mut();
        let known = files.iter().position(|known| known.0 == fd).and_then(|index| files.remove(index));
        let file = known.map_or_else(|| File::open(procfs::fdinfo_path(self.tid, fd)), |known| Ok(known.1))?;
        let mut text = [0; 64];
        let size = file.read_at(&mut text, 0)?;
        files.truncate(MAX_FDINFO_FILES - 1);
        files.push_front((fd, file));
        procfs::open_flags(&text[..size]).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }
}
