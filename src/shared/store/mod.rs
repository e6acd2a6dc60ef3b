//! systemd's descriptor store, which keeps containers' descriptors open while no daemon runs.
//!
//! The sockets to systemd and to the keeper are process-wide, not handles. A service has one store, systemd names its
//! socket in the process's environment, and the keeper's copy is right only if every change goes over one connection.

pub(crate) mod mirror;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::OnceLock;
use std::{fmt, io};

use bypassd_sys::passing;

use super::peers::Id;

// systemd passes all names in one environment variable, which the kernel limits to 128 KiB. With more stored than
// these three allow, the daemon could never start again.
pub(crate) const MAX_NAMESPACES: usize = 1000;
pub(crate) const MAX_LISTENERS: usize = 1450;
pub(crate) const MAX_HANDSHAKES: usize = 128;

/// The first line of a message that removes from the store.
pub(crate) const REMOVE: &str = "FDSTOREREMOVE=1";

/// Whether systemd passes this name from its store, and not from the socket unit.
pub(crate) fn is_stored(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_digit())
}

fn add_message(name: &str) -> String {
    // Without FDPOLL=0, systemd would join the wait queue that every trapped call wakes.
    format!("FDSTORE=1\nFDNAME={name}\nFDPOLL=0")
}

/// The first 12 characters of a container's ID, which are all that a stored name has space for.
pub(crate) fn short(id: &str) -> &str {
    id.get(..12).unwrap_or(id)
}

/// The name of a stored descriptor. Each begins with its format's version. IDs are [`short`] once parsed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Stored {
    /// A runtime's connection, from which the listener is yet to be read.
    Handshake { serial: u64 },
    /// A seccomp listener. `serial` is the cookie of the connection that brought it.
    Listener { owner: String, container: String, serial: u64 },
    /// The memory file with a namespace's calls in flight and its counters.
    Journal { owner: String },
    /// The queue that holds copies of waiting clients.
    CrashStore { owner: String },
    /// The container's network namespace.
    OwnNamespace { owner: String },
    /// Podman's rootless network namespace, which has the container's bridges.
    PodmanNamespace { owner: String },
    /// A socket that holds the port to which sealed sockets are limited.
    Seal { port: u16 },
    /// The node port of a multinode network, with this host's ID in that cluster.
    NodePort { node: Id },
    /// The memory file with the open connections that the meter follows.
    Connections,
    /// The netlink socket on which the host's closed sockets are announced.
    Announcements,
    /// One of the filter's sockets, with the inode of Podman's namespace.
    Filter { podman: u64, index: usize },
}

impl fmt::Display for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Handshake { serial } => write!(f, "1h.{serial:x}"),
            Self::Listener { owner, container, serial } => {
                write!(f, "1l.{}.{}.{serial:x}", short(owner), short(container))
            }
            Self::Journal { owner } => write!(f, "1j.{}", short(owner)),
            Self::CrashStore { owner } => write!(f, "1v.{}", short(owner)),
            Self::OwnNamespace { owner } => write!(f, "1n.{}", short(owner)),
            Self::PodmanNamespace { owner } => write!(f, "1p.{}", short(owner)),
            Self::Seal { port } => write!(f, "1s.{port}"),
            Self::NodePort { node } => write!(f, "1c.{node}"),
            Self::Connections => f.write_str("1t"),
            Self::Announcements => f.write_str("1a"),
            Self::Filter { podman, index } => write!(f, "1f.{podman}.{index}"),
        }
    }
}

impl Stored {
    pub fn parse(name: &str) -> Option<Self> {
        let number = |text| u64::from_str_radix(text, 16).ok();
        Some(match name.split('.').collect::<Vec<_>>()[..] {
            ["1h", serial] => Self::Handshake { serial: number(serial)? },
            ["1l", owner, container, serial] => {
                Self::Listener { owner: owner.into(), container: container.into(), serial: number(serial)? }
            }
            ["1j", owner] => Self::Journal { owner: owner.into() },
            ["1v", owner] => Self::CrashStore { owner: owner.into() },
            ["1n", owner] => Self::OwnNamespace { owner: owner.into() },
            ["1p", owner] => Self::PodmanNamespace { owner: owner.into() },
            ["1s", port] => Self::Seal { port: port.parse().ok()? },
            ["1c", node] => Self::NodePort { node: node.parse().ok()? },
            ["1t"] => Self::Connections,
            ["1a"] => Self::Announcements,
            ["1f", podman, index] => Self::Filter { podman: podman.parse().ok()?, index: index.parse().ok()? },
            _ => return None,
        })
    }

    /// The keeper hears of it after systemd, and of a removal before. So a crash in between never leaves the keeper
    /// with a descriptor that systemd has rightly dropped.
    pub(crate) fn try_keep(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        let message = add_message(&self.to_string());
        let sent = notify(&message, &[fd]);
        mirror::send(&message, &[fd]);
        sent
    }

    pub(crate) fn try_forget(&self) -> io::Result<()> {
        let message = format!("{REMOVE}\nFDNAME={self}");
        mirror::send(&message, &[]);
        notify(&message, &[])
    }

    pub(crate) fn keep(&self, fd: BorrowedFd<'_>) {
        if let Err(error) = self.try_keep(fd) {
            tracing::warn!("systemd did not take {self}, which will not outlive a restart: {error}");
        }
    }

    /// systemd allows several descriptors of one name, so an old one has to go first.
    pub(crate) fn replace(&self, fd: BorrowedFd<'_>) {
        self.forget();
        self.keep(fd);
    }

    pub(crate) fn forget(&self) {
        if let Err(error) = self.try_forget() {
            tracing::warn!("systemd did not drop {self}: {error}");
        }
    }
}

/// `sd_notify`, for the main thread. The socket stays open, so that this works even with a full descriptor table.
pub(crate) fn notify(message: &str, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    static SOCKET: OnceLock<io::Result<UnixDatagram>> = OnceLock::new();
    let address = || {
        let name = std::env::var("NOTIFY_SOCKET").map_err(io::Error::other)?;
        name.strip_prefix('@').map_or_else(|| SocketAddr::from_pathname(&name), SocketAddr::from_abstract_name)
    };
    let socket = SOCKET.get_or_init(UnixDatagram::unbound);
    let socket = socket.as_ref().map_err(|error| io::Error::from(error.kind()))?;
    match passing::send(socket.as_fd(), message.as_bytes(), fds) {
        // Connect at the first message, and again after `systemctl --user daemon-reexec` has bound the name anew.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ECONNREFUSED | libc::ENOTCONN)) => {
            socket.connect_addr(&address()?)?;
            passing::send(socket.as_fd(), message.as_bytes(), fds)
        }
        sent => sent,
    }
    .map(drop)
}

/// The descriptors that systemd has passed, with names: the socket unit's, and those that an earlier daemon stored.
pub(crate) fn inherited() -> io::Result<Vec<(String, OwnedFd)>> {
    let names = std::env::var("LISTEN_FDNAMES").unwrap_or_default();
    if std::env::var("LISTEN_PID").ok() != Some(std::process::id().to_string()) {
        return Ok(Vec::new());
    }
    names.split(':').zip(3..).map(|(name, number)| Ok((name.to_owned(), passing::inherited(number)?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_names_fit_one_environment_variable() {
        // Serial numbers are socket cookies, which count up from 0 at each boot.
        let (owner, serial) = ("f".repeat(64), (1 << 48) - 1);
        let size = |name: Stored| name.to_string().len() + 1;
        let listener = size(Stored::Listener { owner: owner.clone(), container: owner.clone(), serial });
        let namespace = 4 * size(Stored::Journal { owner });
        let all =
            MAX_NAMESPACES * namespace + MAX_LISTENERS * listener + MAX_HANDSHAKES * size(Stored::Handshake { serial });
        assert!(all + 256 < 128 << 10, "{all}");
    }
}
