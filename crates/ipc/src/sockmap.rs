//! The client of the root helper in `contrib/sockmap`, which joins a connection's two sockets for `local=sockmap`.
//!
//! The helper sends an [`Answer`] to each new connection, and one more for each [`Request`].

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::protocol::Channel;

/// Where `bypassd-sockmap.socket` listens.
pub const SOCKET: &str = "/run/bypassd-sockmap.sock";

/// The first connection starts the helper, which then has to load and test its eBPF programs.
const START_TIMEOUT: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_millis(250);

/// A request carries one Unix socket, the carrier, on which the TCP sockets are queued, so that we can take them back.
/// Sent directly to a stuck helper, they would keep their connection open after the programs had closed it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Join,
    /// Gives one end back to plain TCP.
    #[serde(rename = "part")]
    Unjoin,
}

/// The error is a sentence for the user.
pub type Answer = Result<(), String>;

/// A connection to the helper.
pub struct Link {
    helper: Channel,
    /// The end on which we send the TCP sockets, and the end from which the helper receives them.
    carrier: (Channel, Channel),
    /// An answer has not come in time. Until it does, nothing more is asked or waited for.
    overdue: bool,
}

impl Link {
    pub fn open() -> io::Result<Self> {
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        socket.connect(&SockAddr::unix(SOCKET)?).map_err(|error| {
            let hint = "as root, run `systemctl enable --now bypassd-sockmap.socket`";
            io::Error::other(format!("the root helper does not listen on {SOCKET}: {error}; {hint}"))
        })?;
        Ok(Self { helper: OwnedFd::from(socket).into(), carrier: Channel::pair()?, overdue: false })
    }

    /// The outer error is a failure of the connection. After `TimedOut` alone, the connection can still be used.
    fn receive_answer(&mut self, timeout: Duration) -> io::Result<Answer> {
        let deadline = Instant::now() + timeout;
        loop {
            let left = PollTimeout::try_from(deadline.saturating_duration_since(Instant::now()));
            match poll(&mut [PollFd::new(self.helper.as_fd(), PollFlags::POLLIN)], left.unwrap_or(PollTimeout::ZERO)) {
                Err(nix::Error::EINTR) => {}
                Ok(0) => {
                    self.overdue = true;
                    return Err(io::Error::new(io::ErrorKind::TimedOut, "the root helper does not answer"));
                }
                _ => {
                    self.overdue = false;
                    return self.helper.receive().map(|(answer, _)| answer);
                }
            }
        }
    }

    pub fn wait_ready(&mut self) -> io::Result<()> {
        self.receive_answer(START_TIMEOUT)?.map_err(io::Error::other)
    }

    pub fn ask(&mut self, request: Request, ends: &[BorrowedFd<'_>]) -> io::Result<Answer> {
        if self.overdue {
            let _stale = self.receive_answer(Duration::ZERO)?;
        }
        self.carrier.0.send(&(), ends)?;
        let answer = self.helper.send(&request, &[self.carrier.1.as_fd()]).and_then(|()| self.receive_answer(TIMEOUT));
        if !matches!(answer, Ok(Ok(()))) {
            drop(self.carrier.1.receive::<()>());
        }
        answer
    }
}

/// Starts the helper if need be, and says why it would join nothing. Waits for two seconds at most.
pub fn check() -> io::Result<()> {
    Link::open()?.wait_ready()
}
