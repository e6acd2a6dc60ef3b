//! TUN devices.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use crate::{check, interface_request};

/// Makes one in the calling thread's namespace. Each read or write of the non-blocking file is one IP packet.
pub fn open(name: &str) -> io::Result<File> {
    let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    let ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as _;
    let mut request = interface_request(name);
    request.ifr_ifru.ifru_flags = ifru_flags;
    // SAFETY: the request is whole, and outlives the call.
    check(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) }).map(|_| file)
}
