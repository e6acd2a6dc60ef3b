//! Passing descriptors between processes: over Unix sockets, and by inheritance.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

use crate::check;

/// No message of ours has more than two descriptors, and the kernel closes those that do not fit in this buffer.
const CONTROL_WORDS: usize = 16;

pub fn send(socket: BorrowedFd<'_>, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let numbers: Vec<RawFd> = fds.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&numbers)];
    let control = if fds.is_empty() { &[][..] } else { &rights };
    Ok(sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(bytes)], control, MsgFlags::MSG_NOSIGNAL, None)?)
}

/// With a full descriptor table, only some of a message's descriptors arrive. nix would leak those, so this uses libc.
pub fn receive(socket: BorrowedFd<'_>, bytes: &mut [u8], flags: i32) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [0usize; CONTROL_WORDS];
    let mut part = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    let mut fds = Vec::new();
    // SAFETY: the header points to buffers that outlive the call, and is read only within the lengths that the kernel
    // has set. The descriptors were installed a moment ago, and nothing else knows them.
    unsafe {
        let mut header: libc::msghdr = std::mem::zeroed();
        (header.msg_iov, header.msg_iovlen) = (&raw mut part, 1);
        (header.msg_control, header.msg_controllen) = (space.as_mut_ptr().cast(), size_of_val(&space) as _);
        let size = check(libc::recvmsg(socket.as_raw_fd(), &mut header, flags | libc::MSG_CMSG_CLOEXEC))?;
        let mut next = libc::CMSG_FIRSTHDR(&header);
        while let Some(control) = next.as_ref() {
            if (control.cmsg_level, control.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let count = (control.cmsg_len - libc::CMSG_LEN(0) as libc::size_t) / size_of::<RawFd>();
                let numbers = libc::CMSG_DATA(next).cast::<RawFd>();
                fds.extend((0..count).map(|index| OwnedFd::from_raw_fd(numbers.add(index).read_unaligned())));
            }
            next = libc::CMSG_NXTHDR(&header, next);
        }
        Ok((size as usize, fds))
    }
}

/// Takes a descriptor that the parent left open for us. Call it before opening anything, and once for each number.
pub fn inherited(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: these two commands take no pointer.
    let flags = check(unsafe { libc::fcntl(number, libc::F_GETFD) })?;
    // All that Rust opens is close-on-exec, and so is what this function has already given out.
    if number <= 2 || flags & libc::FD_CLOEXEC != 0 {
        return Err(io::Error::other(format!("descriptor {number} was not inherited")));
    }
    // SAFETY: it is open, and by the test above nothing in this process owns it.
    unsafe {
        check(libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC))?;
        Ok(OwnedFd::from_raw_fd(number))
    }
}

/// Whether a send failed because this user's programs have more descriptors in flight than our `RLIMIT_NOFILE`.
pub fn is_over_limit(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ETOOMANYREFS)
}
