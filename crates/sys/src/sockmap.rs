//! Inspects the receive queues of a socket that may be in a BPF sockmap. Such a socket has a second queue, for the data
//! that BPF has redirected to it, and a read empties that one before TCP's.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use bypassd_core::bytes::field;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{check, tcp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Nothing,
    /// TCP has data, the end of the stream, or an error.
    Tcp,
    /// The queue of redirected data.
    Redirected,
}

/// The number of bytes that wait to be read.
pub fn unread(socket: BorrowedFd<'_>) -> io::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: the kernel writes one integer.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::FIONREAD, &raw mut count) })?;
    Ok(count as usize)
}

/// Where the next read would get its result. This consumes nothing, not even a pending error.
pub fn next_to_read(socket: BorrowedFd<'_>) -> Next {
    let mut state = [PollFd::new(socket, PollFlags::from_bits_retain(libc::POLLRDHUP))];
    let has_ended = poll(&mut state, PollTimeout::ZERO) == Ok(1);
    if unread(socket).is_ok_and(|count| count == 0) {
        return if has_ended { Next::Tcp } else { Next::Nothing };
    }
    // TCP copies nothing under MSG_TRUNC. The second queue ignores the flag, and so fails on the null buffer.
    let flags = libc::MSG_PEEK | libc::MSG_TRUNC | libc::MSG_DONTWAIT;
    // SAFETY: the kernel cannot write to a null pointer.
    match check(unsafe { libc::recv(socket.as_raw_fd(), std::ptr::null_mut(), 1, flags) }) {
        Err(error) if error.raw_os_error() == Some(libc::EFAULT) => Next::Redirected,
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Next::Nothing,
        _ => Next::Tcp,
    }
}

/// How many segments with data have come by TCP: `tcpi_data_segs_in`.
pub fn data_segments_received(socket: BorrowedFd<'_>) -> io::Result<u32> {
    let info: [u8; 156] = tcp::get_bytes(socket, libc::IPPROTO_TCP, libc::TCP_INFO)?;
    Ok(u32::from_ne_bytes(field(&info, 152)))
}
