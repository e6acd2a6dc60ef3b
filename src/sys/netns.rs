//! Making sockets inside a container's network namespace, from outside Podman's user namespace.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::errno::Errno;
use nix::sched::{CloneFlags, clone, setns};
use nix::sys::wait::{WaitPidFlag, waitpid};

use super::check;

const NS_GET_USERNS: libc::Ioctl = 0xb701;
const STACK: usize = 128 << 10;

#[derive(Debug)]
pub struct NetNs {
    net: OwnedFd,
    user: OwnedFd,
}

impl NetNs {
    pub fn new(net: OwnedFd) -> io::Result<Self> {
        // SAFETY: the request takes no argument, and returns a new descriptor.
        let user = unsafe { OwnedFd::from_raw_fd(check(libc::ioctl(net.as_raw_fd(), NS_GET_USERNS))?) };
        Ok(Self { net, user })
    }

    /// Runs `work` inside the namespace, with all capabilities there. What it opens is ours afterwards.
    ///
    /// A process with threads cannot enter a user namespace, and none can come back. So the work is done by a
    /// child that shares our memory and descriptors while this thread stands still, as after `vfork`.
    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let (mut work, mut result) = (Some(work), None);
        let child = Box::new(|| {
            let entered = || {
                setns(&self.user, CloneFlags::CLONE_NEWUSER)?;
                setns(&self.net, CloneFlags::CLONE_NEWNET)?;
                work.take().ok_or(Errno::EINVAL)?()
            };
            result = catch_unwind(AssertUnwindSafe(entered)).ok();
            0
        });
        let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_FILES | CloneFlags::CLONE_VFORK;
        let mut stack = super::shared::Stack::new(STACK)?;
        // SAFETY: this thread sleeps until the child has exited, so the child has sole use of the borrowed values
        // and of this thread's local storage. Its stack has a guard page, and no panic unwinds out of it.
        let pid = unsafe { clone(child, stack.bytes(), flags, None) }?;
        while waitpid(pid, Some(WaitPidFlag::__WALL)) == Err(Errno::EINTR) {}
        result.unwrap_or_else(|| Err(io::Error::other("the child in the container's namespace died")))
    }
}

impl AsFd for NetNs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.net.as_fd()
    }
}
