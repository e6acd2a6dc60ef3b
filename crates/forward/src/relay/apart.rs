//! The relay of a container that has no port helper: a process apart from the daemon, so that it outlives a restart.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};
use std::time::Instant;

use bypassd_ipc::protocol::{Channel, FromHelper, ToHelper};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::SigSet;

use super::{FIRST_FREE_TOKEN, Relays};
use crate::timeout_until;

/// With this argument, the daemon's program runs [`serve`].
pub const ARGUMENT: &str = "--relay";
/// New clients before those that it carries get their turn.
const TURN: usize = 32;

/// Gives the channel to a new relay, on which clients can wait until it is up. It takes [`ToHelper::Relay`] with both
/// sockets, and ends once the channel has closed and its last client has left.
pub fn start() -> io::Result<Channel> {
    let (ours, theirs) = Channel::pair()?;
    let program = std::env::current_exe()?.to_string_lossy().into_owned();
    // A scope takes it out of the daemon's unit, and `setsid` spares us a child to wait for.
    let mut command = Command::new("setsid");
    command.args(["--fork", "systemd-run", "--user", "--scope", "--quiet", "--collect", "--description=bypassd relay"]);
    // After an upgrade, the new program has the path of ours.
    command.args([program.trim_end_matches(" (deleted)"), ARGUMENT]);
    for name in ["NOTIFY_SOCKET", "LISTEN_FDS", "LISTEN_FDNAMES"] {
        command.env_remove(name);
    }
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).status()?;
    Ok(ours)
}

/// Serves the channel on standard input.
pub fn serve() -> io::Result<()> {
    // A supervisor blocks them all, and that is inherited.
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
        let count = match epoll.wait(&mut events, timeout_until(next)) {
            Err(Errno::EINTR) => 0,
            count => count?,
        };
        for event in &events[..count] {
            if event.data() < FIRST_FREE_TOKEN {
                relays.notice(event);
            } else if !take_clients(&channel, &epoll, &mut relays) {
                epoll.delete(&channel)?;
                open = false;
            }
        }
    }
}

/// Gives whether more may come.
fn take_clients(channel: &Channel, epoll: &Epoll, relays: &mut Relays) -> bool {
    for _ in 0..TURN {
        let refused = match channel.receive::<ToHelper>().map(|(_, sockets)| <[OwnedFd; 2]>::try_from(sockets)) {
            Ok(Ok([client, inner])) => {
                relays.join(epoll, TcpStream::from(client), TcpStream::from(inner));
                relays.take_refused()
            }
            // The kernel has closed a socket for which we had no descriptor.
            Ok(Err(_)) => 1,
            Err(error) => match error.kind() {
                io::ErrorKind::WouldBlock => return true,
                // Behind a dead daemon's reset, its last clients still wait.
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
