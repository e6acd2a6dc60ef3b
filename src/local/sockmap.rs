//! The daemon's side of `local=sockmap`: asking the root helper in `contrib/sockmap` to join the two ends of a pair.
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
const GREETING_PATIENCE: Duration = Duration::from_secs(2);
const JOIN_PATIENCE: Duration = Duration::from_millis(250);
/// How long a helper that is absent, or has turned us away, is left alone.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Comes with a socket, the tray, on which one message waits with both ends. Ends in the queue of a stuck helper
    /// would keep their connection open after the programs have closed it. From the tray we can take them back.
    Join,
}

/// The error is a sentence for the user.
pub type Answer = Result<(), String>;

struct Link {
    helper: Channel,
    /// The side that we put the ends on, and the side that the helper takes them from.
    tray: (Channel, Channel),
    /// An answer has not come in time. Until it does, nothing more is asked or waited for.
    overdue: bool,
}

impl Link {
    fn open() -> io::Result<Self> {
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

    fn greeting(&mut self) -> io::Result<()> {
        self.answer(GREETING_PATIENCE)?.map_err(io::Error::other)
    }

    fn join(&mut self, ends: [BorrowedFd<'_>; 2]) -> io::Result<Answer> {
        if self.overdue {
            let _stale = self.answer(Duration::ZERO)?;
        }
        self.tray.0.send(&(), &ends)?;
        let answer = self.helper.send(&Request::Join, &[self.tray.1.as_fd()]).and_then(|()| self.answer(JOIN_PATIENCE));
        if !matches!(answer, Ok(Ok(()))) {
            drop(self.tray.1.receive::<()>());
        }
        answer
    }
}

/// Keeps a connection to the helper. It holds descriptors, so it stays on the thread that first uses it.
#[derive(Default)]
pub struct Joiner {
    link: Option<Link>,
    /// When the last connection failed, and why.
    failure: Option<(Instant, String)>,
}

impl Joiner {
    /// Joins the two ends of an established connection that has carried nothing yet.
    ///
    /// After an error they are a working pair. A helper that took them just before the timeout may yet join them,
    /// which does no harm: a joined stream starts on TCP, and leaves it only when all that was sent has been read.
    pub fn join(&mut self, a: BorrowedFd<'_>, b: BorrowedFd<'_>) -> io::Result<()> {
        // The helper hangs up on idle clients, and may have been restarted.
        if let Some(answer) = self.link.take().and_then(|link| self.ask(link, [a, b]).ok()) {
            return answer;
        }
        if let Some((_, why)) = self.failure.as_ref().filter(|(when, _)| when.elapsed() < PAUSE) {
            return Err(io::Error::other(why.clone()));
        }
        self.ask_anew([a, b]).inspect_err(|error| self.failure = Some((Instant::now(), error.to_string())))?
    }

    fn ask_anew(&mut self, ends: [BorrowedFd<'_>; 2]) -> io::Result<io::Result<()>> {
        let mut link = Link::open()?;
        match link.greeting() {
            Err(error) if error.kind() != io::ErrorKind::TimedOut => Err(error),
            _ => self.ask(link, ends),
        }
    }

    /// The outer error says that the link is broken. Otherwise it is kept.
    fn ask(&mut self, mut link: Link, ends: [BorrowedFd<'_>; 2]) -> io::Result<io::Result<()>> {
        let answer = match link.join(ends) {
            Ok(answer) => answer.map_err(io::Error::other),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(error),
            Err(error) => return Err(error),
        };
        self.link = Some(link);
        Ok(answer)
    }
}

/// Starts the helper if need be, and says why it would join nothing. Waits for two seconds at most.
pub fn check() -> io::Result<()> {
    Link::open()?.greeting()
}

pub fn is_available() -> bool {
    check().is_ok()
}
