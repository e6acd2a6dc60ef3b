//! Finds the switched sockets of a container's processes in `/proc`. No `close` is trapped, so no list is complete.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::{fs, io};

use bypassd_sys::process::{PidFd, TargetFd, Tid};
use bypassd_sys::procfs;
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::tcp::{self, local_address, tcp_socket};
use socket2::Socket;

use super::{Label, Labels, PathKind};

/// A switched socket, open or closed, and a process that holds it.
pub(crate) struct SwitchedSocket {
    pub(crate) process: Tid,
    pub(crate) socket: Socket,
    /// The socket is an end of a pair, and so not in the host's namespace.
    pub(crate) paired: bool,
}

/// An open, switched connection. No address in it is IPv4-mapped.
pub(crate) struct Connection {
    /// The two ends as the program sees them.
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    /// The two ends on the wire.
    pub(crate) real: [SocketAddr; 2],
    pub(crate) inbound: bool,
    pub(crate) path: PathKind,
}

impl SwitchedSocket {
    /// `None` once the connection has closed.
    pub(crate) fn connection(&self, label: Option<Label>) -> Option<Connection> {
        let own = local_address(&self.socket).ok()?;
        let real = [own, tcp::peer(&self.socket, own.is_ipv6())?].map(canonical);
        let local = label.map_or(real[0], |label| label.local_address(real[0]));
        let open = tcp::Info::of(&self.socket).ok()?.state != tcp::CLOSE;
        let (inbound, path) = label.map_or((false, PathKind::Host), |label| (label.inbound, label.path));
        let peer = path.peer().unwrap_or(real[1]);
        open.then_some(Connection { local, peer, real, inbound, path })
    }
}

/// Processes and descriptors may go away during a scan, so it fails only if we run out of descriptors or memory.
fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => Err(error),
        other => Ok(other.ok()),
    }
}

fn mount_id(process: Tid, fd: TargetFd) -> io::Result<Option<u64>> {
    let text = unless_gone(fs::read(procfs::fdinfo_path(process, fd)))?;
    Ok(text.and_then(|text| procfs::words(&text, "mnt_id").next()?.parse().ok()))
}

/// The processes in the namespace, and their descendants, which may have left it and kept their sockets.
fn processes_of(netns_inode: u64) -> Vec<Tid> {
    let mut found: Vec<_> = procfs::processes_in(netns_inode).collect();
    let mut known: HashSet<_> = found.iter().copied().collect();
    let mut next = 0;
    while let Some(&process) = found.get(next) {
        found.extend(procfs::children(process).filter(|&child| known.insert(child)));
        next += 1;
    }
    found
}

/// Calls `each` once for every switched socket. This is too slow to run during a trapped call. `is_paired` tells an
/// end of a pair from an imitation that a program has made in a namespace of its own.
pub(crate) fn scan_sockets(
    netns_inode: u64,
    labels: &Labels,
    is_paired: impl Fn(&Socket) -> bool,
    mut each: impl FnMut(SwitchedSocket),
) -> io::Result<()> {
    let host = tcp::namespace(&tcp_socket(false)?)?;
    scan_all(netns_inode, |process, socket| {
        let paired = tcp::namespace(&socket).ok() != Some(host);
        if labels.is_ours(&socket) && (!paired || is_paired(&socket)) {
            each(SwitchedSocket { process, socket, paired });
        }
    })
}

/// The same for sockets of any kind, each with a process that holds it.
pub(crate) fn scan_all(netns_inode: u64, mut each: impl FnMut(Tid, Socket)) -> io::Result<()> {
    let sample = tcp_socket(false)?;
    let sockfs = mount_id(Tid::current(), TargetFd(sample.as_raw_fd()))?;
    // Listing processes reports no errors, so check first that the two descriptors that it needs are free.
    drop([sample.try_clone()?, sample.try_clone()?]);
    let mut seen = HashSet::new();
    for process in processes_of(netns_inode) {
        let (Some(handle), Some(descriptors)) =
            (unless_gone(PidFd::of_process(process))?, unless_gone(procfs::descriptors(process))?)
        else {
            continue;
        };
        for fd in descriptors {
            // Other files are not even copied: closing one can wait for a file server.
            if mount_id(process, fd)? != sockfs {
                continue;
            }
            let Some(socket) = unless_gone(handle.copy(fd))?.map(Socket::from) else { continue };
            if tcp::cookie(&socket).is_ok_and(|cookie| seen.insert(cookie)) {
                each(process, socket);
            }
        }
    }
    Ok(())
}
