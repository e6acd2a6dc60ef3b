//! Counts the bytes that were written to a TCP socket and are not sent yet.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::check;

pub fn bytes(socket: BorrowedFd<'_>) -> io::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut count) })?;
    Ok(count as usize)
}
