//! Threads with a descriptor table of their own.
//!
//! epoll knows a file by its descriptor number, so registering a socket for a program means holding it under the
//! program's number. Only a thread that shares its table with nobody can borrow any number safely.

use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::mpsc;
use std::{io, thread};

use crate::check;
use crate::process::TargetFd;

/// A token that only a thread with its own descriptor table has. It cannot leave that thread.
pub struct OwnTable(PhantomData<*const ()>);

/// # Safety
/// Nothing may use the closed descriptors afterwards.
unsafe fn close_range(first: i32, last: u32, flags: u32) -> io::Result<()> {
    // SAFETY: the caller vouches for the descriptors.
    check(unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) }).map(drop)
}

/// Starts a thread whose table holds only the standard streams and `link`.
///
/// `body` must capture no descriptor, and descriptors may pass between it and other threads only through `link`.
pub fn spawn(
    builder: thread::Builder,
    link: OwnedFd,
    body: impl FnOnce(OwnTable, OwnedFd) + Send + 'static,
) -> io::Result<()> {
    let number = link.as_raw_fd();
    let (done, unshared) = mpsc::sync_channel(1);
    builder.spawn(move || {
        // SAFETY: the first call gives this thread a copy of the table, in which no value owns anything yet.
        let result = unsafe {
            close_range(number + 1, u32::MAX, libc::CLOSE_RANGE_UNSHARE)
                .and_then(|()| if number > 3 { close_range(3, number as u32 - 1, 0) } else { Ok(()) })
        };
        let alone = result.is_ok();
        if done.send(result).is_ok() && alone {
            // SAFETY: `link` kept this number open until the table was copied, and owns only the original.
            body(OwnTable(PhantomData), unsafe { OwnedFd::from_raw_fd(number) });
        }
    })?;
    unshared.recv().map_err(io::Error::other)?
}

impl OwnTable {
    /// Adds `file` to `epoll` as a thread would that holds it as `number`.
    pub fn watch_as(
        &self,
        epoll: BorrowedFd<'_>,
        file: BorrowedFd<'_>,
        number: TargetFd,
        events: u32,
        data: u64,
    ) -> io::Result<()> {
        let (mut epoll, file, number) = (epoll.as_raw_fd(), file.as_raw_fd(), number.0);
        let mut event = libc::epoll_event { events, u64: data };
        // SAFETY: whatever holds `number` is set aside and put back before any other code can use this table.
        unsafe {
            if file == number {
                return check(libc::epoll_ctl(epoll, libc::EPOLL_CTL_ADD, number, &mut event)).map(drop);
            }
            let aside = match check(libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0)) {
                Ok(copy) => Some(OwnedFd::from_raw_fd(copy)),
                Err(error) if error.raw_os_error() == Some(libc::EBADF) => None,
                Err(error) => return Err(error),
            };
            if let Some(aside) = aside.as_ref().filter(|_| epoll == number) {
                epoll = aside.as_raw_fd();
            }
            check(libc::dup3(file, number, libc::O_CLOEXEC))?;
            let added = check(libc::epoll_ctl(epoll, libc::EPOLL_CTL_ADD, number, &mut event));
            match aside {
                Some(aside) => libc::dup3(aside.as_raw_fd(), number, libc::O_CLOEXEC),
                None => libc::close(number),
            };
            added.map(drop)
        }
    }
}
