//! Runs code, such as opening a socket, in another network namespace and in the user namespace that owns it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::errno::Errno;
use nix::sched::{CloneFlags, clone, setns};
use nix::sys::stat::{fstat, stat};
use nix::sys::wait::{WaitPidFlag, waitpid};

use crate::check;

const SIOCGSKNS: libc::Ioctl = 0x894c;
const STACK_SIZE: usize = 128 << 10;

/// Opens the namespace that `NS_GET_USERNS`, `NS_GET_PARENT` or `SIOCGSKNS` leads to.
fn related(fd: impl AsFd, request: libc::Ioctl) -> io::Result<OwnedFd> {
    // SAFETY: these requests take no argument, and return a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(check(libc::ioctl(fd.as_fd().as_raw_fd(), request))?) })
}

/// Runs `work` in a child that shares our memory and descriptors while this thread is suspended, as after `vfork`.
/// It takes a child because a process with threads cannot enter a user namespace, and no process can leave one.
fn in_child<T>(new: CloneFlags, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let (mut work, mut result) = (Some(work), None);
    let child = Box::new(|| {
        result = work.take().and_then(|work| catch_unwind(AssertUnwindSafe(work)).ok());
        0
    });
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_FILES | CloneFlags::CLONE_VFORK | new;
    let mut stack = super::shared::Stack::new(STACK_SIZE)?;
    // SAFETY: this thread sleeps until the child has exited, so the child has sole use of the borrowed values
    // and of this thread's local storage. Its stack has a guard page, and no panic unwinds out of it.
    let pid = unsafe { clone(child, stack.bytes(), flags, None) }?;
    while waitpid(pid, Some(WaitPidFlag::__WALL)) == Err(Errno::EINTR) {}
    result.unwrap_or_else(|| Err(io::Error::other("the child in another namespace died")))
}

#[derive(Debug)]
pub struct NetNs {
    net: OwnedFd,
    user: OwnedFd,
}

impl NetNs {
    pub fn new(net: OwnedFd) -> io::Result<Self> {
        Ok(Self { user: related(&net, libc::NS_GET_USERNS)?, net })
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { net: self.net.try_clone()?, user: self.user.try_clone()? })
    }

    /// Creates a namespace and runs `configure` in it. Its user namespace is new too, so no container can change it.
    pub fn create(configure: impl FnOnce() -> io::Result<()>) -> io::Result<Self> {
        let made = || configure().and_then(|()| File::open("/proc/self/ns/net"));
        Self::new(in_child(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET, made)?.into())
    }

    /// Runs `work` inside the namespace, with all capabilities there. What it opens is ours afterwards.
    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        in_child(CloneFlags::empty(), || {
            // The port helper may be in that user namespace already.
            setns(&self.user, CloneFlags::CLONE_NEWUSER)
                .or_else(|error| (error == Errno::EINVAL).then_some(()).ok_or(error))?;
            setns(&self.net, CloneFlags::CLONE_NEWNET)?;
            work()
        })
    }
}

/// The user namespace, at or above `user`, whose parent is ours.
pub(super) fn outermost_user(mut user: OwnedFd) -> io::Result<OwnedFd> {
    let ours = stat("/proc/self/ns/user")?.st_ino;
    loop {
        let parent = related(&user, libc::NS_GET_PARENT)?;
        if fstat(&parent)?.st_ino == ours {
            return Ok(user);
        }
        user = parent;
    }
}

/// Whether the socket is in a namespace like those of [`NetNs::create`]: one whose user namespace is a sibling
/// of Podman's. Any that a container can create is a descendant of Podman's.
pub fn is_in_pair_namespace(socket: impl AsFd, podman: &NetNs) -> io::Result<bool> {
    let user = related(related(socket, SIOCGSKNS)?, libc::NS_GET_USERNS)?;
    let (parent, ours) = (related(&user, libc::NS_GET_PARENT)?, stat("/proc/self/ns/user")?);
    Ok(fstat(parent)?.st_ino == ours.st_ino && fstat(user)?.st_ino != fstat(&podman.user)?.st_ino)
}

impl AsFd for NetNs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.net.as_fd()
    }
}
