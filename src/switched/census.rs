//! Finding the switched sockets that a namespace's processes hold.

use std::collections::HashSet;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use socket2::Socket;

use super::{Label, Way, is_ours, local_address, tcp_socket};
use crate::sys::process::{PidFd, TargetFd, Tid};
use crate::sys::sockaddr::canonical;
use crate::sys::{procfs, tcp};

pub struct Held {
    pub process: Tid,
    pub socket: Socket,
    /// As the program sees it.
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub inbound: bool,
    pub way: Way,
}

fn mount_of(process: Tid, fd: TargetFd) -> Option<u64> {
    procfs::words(&fs::read(procfs::fdinfo_path(process, fd)).ok()?, "mnt_id").next()?.parse().ok()
}

fn describe(process: Tid, socket: Socket, addresses: &[IpAddr]) -> Option<Held> {
    let real = local_address(&socket).ok()?;
    let (label, peer) = (Label::read(&socket, addresses), canonical(tcp::peer(&socket, real.is_ipv6())?));
    let local = canonical(label.map_or(real, |label| label.seen(real)));
    let open = tcp::Info::of(&socket).ok()?.state != tcp::CLOSE;
    let (inbound, way) = label.map_or((false, Way::Host), |label| (label.inbound, label.way));
    let peer = if let Way::Remote(remote) = way { remote } else { peer };
    open.then_some(Held { process, socket, local, peer, inbound, way })
}

/// The processes in the namespace, and their descendants, which may have left it with sockets in hand.
fn members(netns_inode: u64) -> Vec<Tid> {
    let mut found: Vec<_> = procfs::processes_in(netns_inode).collect();
    let mut known: HashSet<_> = found.iter().copied().collect();
    let mut next = 0;
    while let Some(&process) = found.get(next) {
        found.extend(procfs::children(process).filter(|&child| known.insert(child)));
        next += 1;
    }
    found
}

/// Shows `each` every switched connection once. This reads `/proc`, so it is not for the trap path.
/// `addresses` is the record's list.
pub fn census(netns_inode: u64, addresses: &[IpAddr], mut each: impl FnMut(Held)) -> std::io::Result<()> {
    let sample = tcp_socket(false)?;
    let (host, sockets) = (tcp::namespace(&sample)?, mount_of(Tid::current(), TargetFd(sample.as_raw_fd())));
    let mut seen = HashSet::new();
    for process in members(netns_inode) {
        let (Ok(handle), Ok(descriptors)) = (PidFd::of_process(process), procfs::descriptors(process)) else {
            continue;
        };
        // Other files are not even copied: closing one can wait for a file server.
        for fd in descriptors.filter(|&fd| mount_of(process, fd) == sockets) {
            let Ok(socket) = handle.copy(fd).map(Socket::from) else { continue };
            let is_paired = || Label::read(&socket, addresses).is_some_and(|label| label.way.is_pair());
            let switched = is_ours(&socket) && (tcp::namespace(&socket).ok() == Some(host) || is_paired());
            if switched && tcp::cookie(&socket).is_ok_and(|cookie| seen.insert(cookie)) {
                describe(process, socket, addresses).map(&mut each);
            }
        }
    }
    Ok(())
}
