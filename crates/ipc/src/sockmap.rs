//! Talking to the root helper in `contrib/sockmap`, which joins the two ends of a pair for `local=sockmap`.
//!
//! The helper greets each connection with an [`Answer`], and gives one more for each [`Request`].

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::protocol::Channel;

/// Where `bypassd-sockmap.socket` listens.
pub const SOCKET: &str = "/run/bypassd-sockmap.sock";

/// The first connection starts the helper, which loads its programs and tries them out.
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_millis(250);

/// Comes with a socket, the tray, on which one message waits with the ends. Ends in the queue of a stuck helper would
/// keep their connection open after the programs have closed it. From the tray we can take them back.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Join,
    /// Gives one end back to plain TCP.
    Part,
}

/// The error is a sentence for the user.
pub type Answer = Result<(), String>;

/// A connection to the helper.
pub struct Link {
    helper: Channel,
    /// The side that we put the ends on, and the side that the helper takes them from.
    tray: (Channel, Channel),
    /// An answer has not come in time. Until it does, nothing more is asked or waited for.
    overdue: bool,
}

impl Link {
    pub fn open() -> io::Result<Self> {
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        socket.connect(&SockAddr::unix(SOCKET)?).map_err(|error| {
            let cure = "as root, run `systemctl enable --now bypassd-sockmap.socket`";
            io::Error::other(format!("the root helper does not listen on {SOCKET}: {error}; {cure}"))
        })?;
        Ok(Self { helper: OwnedFd::from(socket).into(), tray: Channel::pair()?, overdue: false })
    }

    /// The outer error is the link's, and `TimedOut` if the link is worth keeping.
    fn answer(&mut self, patience: Duration) -> io::Result<Answer> {
        let deadline = Instant::now() + patience;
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

    pub fn greeting(&mut self) -> io::Result<()> {
        self.answer(GREETING_TIMEOUT)?.map_err(io::Error::other)
    }

    pub fn ask(&mut self, request: Request, ends: &[BorrowedFd<'_>]) -> io::Result<Answer> {
        if self.overdue {
            let _stale = self.answer(Duration::ZERO)?;
        }
        self.tray.0.send(&(), ends)?;
        let answer = self.helper.send(&request, &[self.tray.1.as_fd()]).and_then(|()| self.answer(TIMEOUT));
        if !matches!(answer, Ok(Ok(()))) {
            drop(self.tray.1.receive::<()>());
        }
        answer
    }
}

/// Starts the helper if need be, and says why it would join nothing. Waits for two seconds at most.
pub fn check() -> io::Result<()> {
    Link::open()?.greeting()
}
