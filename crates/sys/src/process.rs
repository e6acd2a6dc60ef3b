//! Access to another process's descriptors and memory, through `pidfd_getfd`, `kcmp` and `process_vm_readv`.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

use crate::{check, procfs};

const KCMP_FILE: i32 = 0;
const KCMP_FILES: i32 = 2;
const KCMP_EPOLL_TFD: i32 = 7;

/// A thread, by its number in our PID namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tid(pub i32);

/// A descriptor number in another thread's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TargetFd(pub i32);

/// # Safety
/// `result` must come from a call that returns a new descriptor.
unsafe fn owned(result: libc::c_long) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches that nothing else owns it.
    check(result).map(|number| unsafe { OwnedFd::from_raw_fd(number as i32) })
}

#[derive(Debug)]
pub struct PidFd(OwnedFd);

impl PidFd {
    fn open(tid: Tid, flags: u32) -> io::Result<Self> {
        // SAFETY: the call takes no pointer, and returns a new descriptor.
        unsafe { owned(libc::syscall(libc::SYS_pidfd_open, tid.0, flags)) }.map(Self)
    }

    pub fn of_process(leader: Tid) -> io::Result<Self> {
        Self::open(leader, 0)
    }

    /// Fails with `EINVAL` before Linux 6.9.
    pub fn of_thread(tid: Tid) -> io::Result<Self> {
        Self::open(tid, libc::PIDFD_THREAD)
    }

    /// A descriptor of ours for the same open file.
    pub fn copy(&self, fd: TargetFd) -> io::Result<OwnedFd> {
        // SAFETY: the call takes no pointer, and returns a new descriptor.
        unsafe { owned(libc::syscall(libc::SYS_pidfd_getfd, self.0.as_raw_fd(), fd.0, 0)) }
    }

    pub fn is_alive(&self) -> bool {
        self.copy(TargetFd(-1)).is_err_and(|error| error.raw_os_error() == Some(libc::EBADF))
    }
}

impl AsFd for PidFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn require_all(done: nix::Result<usize>, wanted: usize) -> io::Result<()> {
    if done? == wanted { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EFAULT)) }
}

/// An entry of an epoll instance: the `nth` of those that were added under the number `watched`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EpollSlot {
    pub epoll: i32,
    pub watched: i32,
    pub nth: u32,
}

impl Tid {
    pub fn current() -> Self {
        Self(nix::unistd::gettid().as_raw())
    }

    pub fn read(self, address: u64, into: &mut [u8]) -> io::Result<()> {
        let remote = [RemoteIoVec { base: address as usize, len: into.len() }];
        require_all(process_vm_readv(Pid::from_raw(self.0), &mut [IoSliceMut::new(into)], &remote), remote[0].len)
    }

    /// Writes two byte strings, in order, each at its address in this thread's memory.
    pub fn write(self, pieces: [(u64, &[u8]); 2]) -> io::Result<()> {
        let local = pieces.map(|(_, bytes)| IoSlice::new(bytes));
        let remote = pieces.map(|(address, bytes)| RemoteIoVec { base: address as usize, len: bytes.len() });
        require_all(process_vm_writev(Pid::from_raw(self.0), &local, &remote), remote[0].len + remote[1].len)
    }

    pub fn shares_descriptors_with(self, other: Tid) -> io::Result<bool> {
        // SAFETY: this comparison takes no pointer.
        check(unsafe { libc::syscall(libc::SYS_kcmp, self.0, other.0, KCMP_FILES, 0, 0) }).map(|order| order == 0)
    }

    /// Whether the thread's next new descriptor would fail with `EMFILE`. The table is read only if its last is taken.
    pub fn has_full_table(self) -> bool {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` outlives the call, and no new limit is given.
        let read = unsafe { libc::prlimit(self.0, libc::RLIMIT_NOFILE, std::ptr::null(), &raw mut limit) };
        let Some(size) = i32::try_from(limit.rlim_cur).ok().filter(|_| read == 0) else { return false };
        let last = TargetFd(size - 1);
        self.is_same_file(last, last).is_ok()
            && procfs::descriptors(self).is_ok_and(|all| all.filter(|fd| fd.0 < size).count() == size as usize)
    }

    /// Whether two of this thread's descriptors are one open file.
    pub fn is_same_file(self, one: TargetFd, other: TargetFd) -> io::Result<bool> {
        let [one, other] = [one, other].map(|fd| fd.0 as libc::c_ulong);
        // SAFETY: this comparison takes no pointer.
        check(unsafe { libc::syscall(libc::SYS_kcmp, self.0, self.0, KCMP_FILE, one, other) }).map(|order| order == 0)
    }

    /// Whether `fd` is the file that `slot` watches, in an epoll instance of `owner`'s.
    /// Fails with `ENOENT` if there is no such entry, and with `EINVAL` if `slot.epoll` is something else.
    pub fn is_watched(self, fd: TargetFd, owner: Tid, slot: EpollSlot) -> io::Result<bool> {
        let (number, slot) = (fd.0 as libc::c_ulong, &raw const slot);
        // SAFETY: the kernel reads one `struct kcmp_epoll_slot`, which `EpollSlot` is.
        check(unsafe { libc::syscall(libc::SYS_kcmp, self.0, owner.0, KCMP_EPOLL_TFD, number, slot) })
            .map(|order| order == 0)
    }
}
