//! The listener's side of seccomp user notification.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::check;
use crate::process::{TargetFd, Tid};

const SYNC_WAKE_UP: libc::c_ulong = 1;

/// A `struct seccomp_notif`, as words, so that it can lie in memory that outlives the process.
pub type RawNotification = [AtomicU64; 10];

const _: () = assert!(size_of::<RawNotification>() == size_of::<libc::seccomp_notif>());

#[derive(Clone, Copy, Debug)]
pub struct Notification {
    pub id: u64,
    pub tid: Tid,
    pub number: i32,
    pub arch: u32,
    pub args: [u64; 6],
    pub instruction: u64,
}

impl From<&RawNotification> for Notification {
    fn from(raw: &RawNotification) -> Self {
        let words: [u64; 10] = std::array::from_fn(|index| raw[index].load(Relaxed));
        // SAFETY: the sizes are equal, and the structure holds only integers.
        let raw: libc::seccomp_notif = unsafe { std::mem::transmute(words) };
        let libc::seccomp_data { nr: number, arch, args, instruction_pointer: instruction } = raw.data;
        Self { id: raw.id, tid: Tid(raw.pid as i32), number, arch, args, instruction }
    }
}

/// Whether the kernel has `SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV` (5.19). It checks the flags before the program.
pub fn can_wait_killably() -> bool {
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: with no program to read, the call can only fail.
    let tried = check(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, 0usize) });
    tried.is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT))
}

/// Before Linux 6.18, a signal can undo the answer to a call under the killable wait, and the call is then repeated.
pub fn may_drop_killable_answers() -> bool {
    static IS_OLD: LazyLock<bool> = LazyLock::new(|| {
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).lt([6, 18])
    });
    *IS_OLD
}

/// Every method that takes an `id` fails with `ENOENT` or `ESRCH` once a signal has cancelled that call.
#[derive(Debug)]
pub struct Listener(OwnedFd);

impl Listener {
    /// Fails if `fd` is anything but a seccomp listener.
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        let link = std::fs::read_link(format!("/proc/thread-self/fd/{}", fd.as_raw_fd()))?;
        if link.as_os_str() != "anon_inode:seccomp notify" {
            return Err(io::Error::other("the descriptor is not a seccomp listener"));
        }
        let listener = Self(fd);
        listener.set_synchronous(true);
        Ok(listener)
    }

    /// Whether a call and its answer wake the other side on the waker's own core. Kernels before 6.6 never do.
    pub fn set_synchronous(&self, synchronous: bool) {
        let flags = if synchronous { SYNC_WAKE_UP } else { 0 };
        // SAFETY: this request takes its argument by value.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, flags) };
    }

    /// # Safety
    /// `argument` must point to what `request` expects.
    unsafe fn request<T>(&self, request: libc::Ioctl, argument: *const T) -> io::Result<i32> {
        // SAFETY: the caller vouches for the pointer.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), request, argument) })
    }

    /// Does not block if `poll` has just reported the listener readable.
    pub fn receive(&self, into: &RawNotification) -> io::Result<()> {
        into.iter().for_each(|word| word.store(0, Relaxed));
        // SAFETY: the words have the structure's size and alignment, and may be written through a shared reference.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_RECV, into.as_ptr()) }.map(drop)
    }

    pub fn is_waiting(&self, id: u64) -> bool {
        // SAFETY: the request reads one u64.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &id) }.is_ok()
    }

    fn respond(&self, response: libc::seccomp_notif_resp) -> io::Result<()> {
        // SAFETY: the request reads this structure.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_SEND, &response) }.map(drop)
    }

    /// Lets the kernel run the call.
    pub fn resume(&self, id: u64) -> io::Result<()> {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        self.respond(libc::seccomp_notif_resp { id, val: 0, error: 0, flags })
    }

    /// Ends the call with `errno`, or with success for 0.
    pub fn finish(&self, id: u64, errno: i32) -> io::Result<()> {
        self.respond(libc::seccomp_notif_resp { id, val: 0, error: -errno, flags: 0 })
    }

    fn add(&self, id: u64, how: libc::c_ulong, file: BorrowedFd<'_>, at: i32, cloexec: bool) -> io::Result<i32> {
        let request = libc::seccomp_notif_addfd {
            id,
            flags: how as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: at as u32,
            newfd_flags: if cloexec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: the request reads this structure.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &request) }
    }

    /// Puts `file` in place of one of the caller's descriptors. The call keeps waiting.
    pub fn replace(&self, id: u64, at: TargetFd, file: BorrowedFd<'_>, cloexec: bool) -> io::Result<()> {
        self.add(id, libc::SECCOMP_ADDFD_FLAG_SETFD, file, at.0, cloexec).map(drop)
    }

    /// Ends the call with a new descriptor for `file`: both happen, or neither.
    pub fn finish_with(&self, id: u64, file: BorrowedFd<'_>, cloexec: bool) -> io::Result<()> {
        self.add(id, libc::SECCOMP_ADDFD_FLAG_SEND, file, 0, cloexec).map(drop)
    }

    /// Gives the caller a new descriptor for `file`. The call keeps waiting.
    pub fn install(&self, id: u64, file: BorrowedFd<'_>, cloexec: bool) -> io::Result<TargetFd> {
        self.add(id, 0, file, 0, cloexec).map(TargetFd)
    }

    /// Ends the call with a descriptor that the caller has.
    pub fn finish_as(&self, id: u64, fd: TargetFd) -> io::Result<()> {
        self.respond(libc::seccomp_notif_resp { id, val: fd.0.into(), error: 0, flags: 0 })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
