//! An interface's offloads.

use std::io;
use std::os::fd::AsRawFd;

use crate::{check, interface_request, tcp};

const ETHTOOL_STXCSUM: u32 = 0x17;

/// Has the kernel fill in each checksum, and so also cut each packet to the MTU, before it is sent on the interface.
pub fn disable_checksum_offload(interface: &str) -> io::Result<()> {
    let (socket, mut command) = (tcp::tcp_socket(false)?, [ETHTOOL_STXCSUM, 0]);
    let mut request = interface_request(interface);
    request.ifr_ifru.ifru_data = command.as_mut_ptr().cast();
    // SAFETY: the request is whole, and points to the two words of a `struct ethtool_value`, which outlive the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) }).map(drop)
}
