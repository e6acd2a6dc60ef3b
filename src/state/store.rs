//! systemd's descriptor store, which keeps containers' descriptors while the daemon is away.

use std::fmt;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use sd_notify::NotifyState;

use crate::sys::passing;

/// The name of a stored descriptor. Each begins with its format's version.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Stored {
    /// A runtime's connection, from which the listener is yet to be read.
    Handshake {
        serial: u64,
    },
    Listener {
        owner: String,
        container: String,
        serial: u64,
    },
    Journal {
        owner: String,
    },
    OwnNamespace {
        owner: String,
    },
    PodmanNamespace {
        owner: String,
    },
}

impl fmt::Display for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Handshake { serial } => write!(f, "1.handshake.{serial}"),
            Self::Listener { owner, container, serial } => write!(f, "1.listener.{owner}.{container}.{serial}"),
            Self::Journal { owner } => write!(f, "1.journal.{owner}"),
            Self::OwnNamespace { owner } => write!(f, "1.netns.{owner}"),
            Self::PodmanNamespace { owner } => write!(f, "1.podman.{owner}"),
        }
    }
}

impl Stored {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name.split('.').collect::<Vec<_>>()[..] {
            ["1", "handshake", serial] => Self::Handshake { serial: serial.parse().ok()? },
            ["1", "listener", owner, container, serial] => {
                Self::Listener { owner: owner.into(), container: container.into(), serial: serial.parse().ok()? }
            }
            ["1", "journal", owner] => Self::Journal { owner: owner.into() },
            ["1", "netns", owner] => Self::OwnNamespace { owner: owner.into() },
            ["1", "podman", owner] => Self::PodmanNamespace { owner: owner.into() },
            _ => return None,
        })
    }

    pub fn keep(&self, fd: BorrowedFd<'_>) {
        // Without FDPOLL=0, systemd would join the wait queue that every trapped call wakes.
        let message = [NotifyState::FdStore, NotifyState::FdName(&self.to_string()), NotifyState::Custom("FDPOLL=0")];
        if let Err(error) = sd_notify::notify_with_fds(false, &message, &[fd]) {
            tracing::warn!("systemd did not take {self}, which will not outlive a restart: {error}");
        }
    }

    pub fn forget(&self) {
        if let Err(error) =
            sd_notify::notify(false, &[NotifyState::FdStoreRemove, NotifyState::FdName(&self.to_string())])
        {
            tracing::warn!("systemd did not drop {self}: {error}");
        }
    }
}

/// All that systemd has passed us, with names: the sockets of the socket unit, and what an earlier daemon stored.
pub fn inherited() -> io::Result<Vec<(String, OwnedFd)>> {
    let names = std::env::var("LISTEN_FDNAMES").unwrap_or_default();
    if std::env::var("LISTEN_PID").ok() != Some(std::process::id().to_string()) {
        return Ok(Vec::new());
    }
    names.split(':').zip(3..).map(|(name, number)| Ok((name.to_owned(), passing::inherited(number)?))).collect()
}
