//! An interface's offloads.

use std::io;
use std::os::fd::AsRawFd;

use crate::{check, tcp};

const ETHTOOL_STXCSUM: u32 = 0x17;

/// Has the kernel fill in each checksum, and so also cut each packet to the MTU, before it is sent on the interface.
pub fn disable_checksum_offload(interface: &str) -> io::Result<()> {
    let (socket, mut command) = (tcp::tcp_socket(false)?, [ETHTOOL_STXCSUM, 0]);
    let (mut ifr_name, ifru_data) = ([0; libc::IFNAMSIZ], command.as_mut_ptr().cast());
    ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()).for_each(|(to, byte)| *to = byte as _);
    let mut request = libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data } };
    // SAFETY: the request is whole, and points to the two words of a `struct ethtool_value`, which outlive the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) }).map(drop)
}
