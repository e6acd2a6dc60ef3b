//! A TCP relay for a container that has no port helper. It is a process of its own, to outlive a daemon restart.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};
use std::time::Instant;

use bypassd_ipc::protocol::{Channel, FromHelper, ToHelper};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::SigSet;

use super::{FIRST_FREE_TOKEN, Relays};
use crate::wait;

/// With this argument, the daemon's program runs [`serve`].
pub const ARGUMENT: &str = "--relay";
/// How many new clients are taken before the open connections are served again.
const MAX_BATCH: usize = 32;

/// Starts a relay process, and returns the channel to it, which can be used at once. The process takes
/// [`ToHelper::Relay`] with both sockets, and exits once the channel has closed and its last client has left.
pub fn start() -> io::Result<Channel> {
    let (ours, theirs) = Channel::pair()?;
    let program = std::env::current_exe()?.to_string_lossy().into_owned();
    // The scope moves the process out of the daemon's unit, and `setsid --fork` leaves us no child to reap.
    let mut command = Command::new("setsid");
    command.args(["--fork", "systemd-run", "--user", "--scope", "--quiet", "--collect", "--description=bypassd relay"]);
    // After an upgrade our executable is deleted, and the new one is at the same path.
    command.args([program.trim_end_matches(" (deleted)"), ARGUMENT]);
    for name in ["NOTIFY_SOCKET", "LISTEN_FDS", "LISTEN_FDNAMES"] {
        command.env_remove(name);
    }
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).status()?;
    Ok(ours)
}

/// The relay process's main loop. Its standard input is the channel from [`start`].
pub fn serve() -> io::Result<()> {
    // The daemon's thread that started us blocks all signals, and we inherited its mask.
    SigSet::all().thread_unblock()?;
    nix::sys::prctl::set_name(c"bypassd-relay")?;
    let channel = Channel::from(io::stdin().as_fd().try_clone_to_owned()?);
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    epoll.add(&channel, EpollEvent::new(EpollFlags::EPOLLIN, FIRST_FREE_TOKEN))?;
    let (mut relays, mut events, mut open) = (Relays::default(), [EpollEvent::empty(); 256], true);
    loop {
        let next = relays.advance(Instant::now());
        if !open && relays.is_empty() {
            return Ok(());
        }
        for event in wait(&epoll, &mut events, next)? {
            if event.data() < FIRST_FREE_TOKEN {
                relays.on_event(event);
            } else if !take_clients(&channel, &epoll, &mut relays) {
                epoll.delete(&channel)?;
                open = false;
            }
        }
    }
}

/// Adds the clients that wait on the channel. Returns whether the channel is still open.
fn take_clients(channel: &Channel, epoll: &Epoll, relays: &mut Relays) -> bool {
    for _ in 0..MAX_BATCH {
        let refused = match channel.receive::<ToHelper>().map(|(_, sockets)| <[OwnedFd; 2]>::try_from(sockets)) {
            Ok(Ok([client, inner])) => {
                relays.join(epoll, TcpStream::from(client), TcpStream::from(inner));
                relays.take_refused()
            }
            // The kernel has closed a socket for which we had no descriptor.
            Ok(Err(_)) => 1,
            Err(error) => match error.kind() {
                io::ErrorKind::WouldBlock => return true,
                // A dead daemon resets the channel, but the clients that it sent last can still be read.
                io::ErrorKind::ConnectionReset => 0,
                _ => return false,
            },
        };
        if refused > 0 {
            let _ = channel.send(&FromHelper::Refused(refused), &[]);
        }
    }
    true
}
