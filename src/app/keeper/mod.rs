//! `bypassd-keeper.service`: a process that holds a second copy of all that is in systemd's descriptor store.
//!
//! systemd empties the store of a unit that is masked, and before version 254 of one that is stopped. Without the
//! keeper, that would close containers' seccomp listeners for good, and free the port that keeps sockets sealed.
//!
//! It outlives an upgrade, so its protocol never changes. To a daemon that connects it sends each descriptor with its
//! name, and then a message without one. From then on it takes the `FDSTORE` messages that systemd gets too.

mod mask;
mod uninstall;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use bypassd_ipc::Paths;
use bypassd_sys::passing;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Socket, Type};
use tracing::{info, warn};

use crate::shared::store::{self, Stored, mirror};
use mask::Mask;
use uninstall::Program;

/// How often the keeper looks whether the daemon's units are still masked, and without inotify whether it is installed.
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Keeper {
    held: BTreeMap<String, OwnedFd>,
}

impl Keeper {
    fn send_all(&self, daemon: &Socket) -> io::Result<()> {
        daemon.set_write_timeout(Some(mirror::TIMEOUT))?;
        for (name, fd) in &self.held {
            passing::send(daemon.as_fd(), name.as_bytes(), &[fd.as_fd()])?;
        }
        passing::send(daemon.as_fd(), mirror::END_OF_LIST.as_bytes(), &[]).map(drop)
    }

    /// Applies all messages that the daemon has sent. Gives whether the daemon is still connected.
    fn receive_all(&mut self, daemon: &Socket) -> bool {
        let mut bytes = [0; mirror::MAX_MESSAGE];
        loop {
            match passing::receive(daemon.as_fd(), &mut bytes, libc::MSG_DONTWAIT) {
                Ok((0, _)) => return false,
                Ok((size, fds)) => self.apply(&String::from_utf8_lossy(&bytes[..size]), fds),
                // The daemon died before it had read the keeper's list. Its messages can still be read.
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {}
                Err(error) => return error.kind() == io::ErrorKind::WouldBlock,
            }
        }
    }

    fn apply(&mut self, message: &str, mut fds: Vec<OwnedFd>) {
        let Some(name) = message.lines().find_map(|line| line.strip_prefix("FDNAME=")) else { return };
        match fds.pop() {
            _ if message.starts_with(store::REMOVE) => drop(self.held.remove(name)),
            Some(fd) => drop(self.held.insert(name.to_owned(), fd)),
            None => {
                warn!("no descriptor is free for {name}; raise the hard limit on open files of this user's systemd")
            }
        }
    }

    /// A seccomp listener hangs up once its container has ended.
    fn has_containers(&self) -> bool {
        let hung_up = |fd: &OwnedFd| {
            let mut one = [PollFd::new(fd.as_fd(), PollFlags::empty())];
            poll(&mut one, PollTimeout::ZERO).is_ok()
                && one[0].revents().is_some_and(|got| got.contains(PollFlags::POLLHUP))
        };
        self.held.iter().any(|(name, fd)| matches!(Stored::parse(name), Some(Stored::Listener { .. })) && !hung_up(fd))
    }
}

pub fn run() -> Result<()> {
    super::raise_descriptor_limit()?;
    let paths = Paths::from_env().context("XDG_RUNTIME_DIR is not set; the keeper is systemd's to start")?;
    let path = mirror::socket_path(&paths);
    let listener = bypassd_ipc::files::listen_at(&path, Type::SEQPACKET.nonblocking())
        .with_context(|| format!("cannot listen at {}", path.display()))?;
    let program = Program::watch().context("cannot find its own program")?;
    store::notify("READY=1", &[]).context("cannot reach systemd, which is to start the keeper")?;

    let (mut keeper, mut daemon, mut mask) = (Keeper::default(), None::<Socket>, None::<Mask>);
    while program.is_installed() {
        let sources = [Some(listener.as_fd()), daemon.as_ref().map(AsFd::as_fd), program.changes()];
        let mut fds: Vec<_> = sources.into_iter().flatten().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let must_poll = mask.is_some() || program.changes().is_none();
        match poll(&mut fds, if must_poll { INTERVAL.try_into()? } else { PollTimeout::NONE }) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        // A new daemon is accepted first: by then the old one has sent its last messages, which are read next.
        let accepted = listener.accept().ok();
        if daemon.take_if(|daemon| !keeper.receive_all(daemon)).is_some() {
            mask = Mask::find(&paths);
        }
        if let Some((connection, _)) = accepted {
            let sent = keeper.send_all(&connection);
            let sent = sent.inspect_err(|error| warn!("a daemon did not take the descriptors: {error}"));
            (daemon, mask) = (sent.ok().map(|()| connection), None);
        }
        mask.take_if(|mask| !keeper.has_containers() || mask.start_daemon_if_unmasked());
    }
    info!("bypassd has been uninstalled");
    Ok(())
}
