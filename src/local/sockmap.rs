//! The daemon's side of `local=sockmap`: asking the root helper in `contrib/sockmap` to join the two ends of a pair.
//!
//! The helper greets each connection with an [`Answer`], and gives one more for each [`Request`].

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, SockRef, Socket, Type};

use crate::protocol::Channel;
use crate::sys::sockmap::{self, Next};
use crate::sys::tcp;

/// Where `bypassd-sockmap.socket` listens.
pub const SOCKET: &str = "/run/bypassd-sockmap.sock";

/// The first connection starts the helper, which loads its programs and tries them out.
const GREETING_PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_millis(250);
/// How long a helper that is absent, or has turned us away, is left alone.
const PAUSE: Duration = Duration::from_secs(1);

/// The helper's program sends this many writes by TCP before it takes the short cut.
const TRIAL_WRITES: u32 = 64;
/// The kernel makes a receive buffer of about twice this, within `net.ipv4.tcp_rmem`.
const ROOM: i32 = 8 << 20;
/// The part of that buffer that TCP may promise to its peer. The rest is for the short cut.
const WINDOW: i32 = (1 << 20) - 1;
/// A writer that has filled the short cut goes on by TCP, which is slower, until the window and this much are full.
const UNSENT: i32 = 16 << 10;

/// Comes with a socket, the tray, on which one message waits with the ends. Ends in the queue of a stuck helper would
/// keep their connection open after the programs have closed it. From the tray we can take them back.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Join,
    /// Gives one end back to plain TCP.
    Part,
}

/// A call that the kernel gets wrong on a joined socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hazard {
    /// It does not see what came by the short cut.
    Splice,
    /// A read ignores `MSG_WAITALL`.
    WaitAll,
    /// The acknowledgement of the FIN makes a blocked read fail with `EAGAIN`.
    Shutdown,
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

    fn ask(&mut self, request: Request, ends: &[BorrowedFd<'_>]) -> io::Result<Answer> {
        if self.overdue {
            let _stale = self.answer(Duration::ZERO)?;
        }
        self.tray.0.send(&(), ends)?;
        let answer = self.helper.send(&request, &[self.tray.1.as_fd()]).and_then(|()| self.answer(PATIENCE));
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
        self.request(Request::Join, &[a, b])?;
        // Without room the stream only stays on TCP more.
        drop([a, b].map(make_room));
        Ok(())
    }

    /// Gets an end of a pair ready for a trapped call, which may then run. An error is the call's answer instead.
    pub fn avoid(&mut self, hazard: Hazard, socket: BorrowedFd<'_>) -> Result<(), Errno> {
        let blocking = !SockRef::from(&socket).nonblocking().unwrap_or(false);
        if hazard == Hazard::Shutdown && !blocking {
            return Ok(());
        }
        // The helper's program takes no short cut to a socket with this option, which means nothing to TCP.
        let marked = SockRef::from(&socket).broadcast().unwrap_or(false);
        if !marked {
            drop(SockRef::from(&socket).set_broadcast(true));
        }
        if sockmap::data_segments_received(socket).is_ok_and(|count| count < TRIAL_WRITES) {
            // Nothing has come by the short cut, and now nothing will. So parting loses nothing.
            if !marked {
                drop(self.request(Request::Part, &[socket]));
            }
            return Ok(());
        }
        match hazard {
            Hazard::Splice => match sockmap::next_to_read(socket) {
                Next::Tcp => Ok(()),
                // A write that chose the short cut just before the mark may still be on its way.
                Next::Nothing if !blocking => Err(Errno::EAGAIN),
                Next::Nothing if marked => Ok(()),
                // As for a file that cannot be spliced, where Go, Rust and HAProxy go on with `read`.
                Next::Nothing | Next::ShortCut => Err(Errno::EINVAL),
            },
            Hazard::WaitAll | Hazard::Shutdown => Ok(()),
        }
    }

    fn request(&mut self, request: Request, ends: &[BorrowedFd<'_>]) -> io::Result<()> {
        // The helper hangs up on idle clients, and may have been restarted.
        if let Some(answer) = self.link.take().and_then(|link| self.ask(link, request, ends).ok()) {
            return answer;
        }
        if let Some((_, why)) = self.failure.as_ref().filter(|(when, _)| when.elapsed() < PAUSE) {
            return Err(io::Error::other(why.clone()));
        }
        self.ask_anew(request, ends).inspect_err(|error| self.failure = Some((Instant::now(), error.to_string())))?
    }

    fn ask_anew(&mut self, request: Request, ends: &[BorrowedFd<'_>]) -> io::Result<io::Result<()>> {
        let mut link = Link::open()?;
        match link.greeting() {
            Err(error) if error.kind() != io::ErrorKind::TimedOut => Err(error),
            _ => self.ask(link, request, ends),
        }
    }

    /// The outer error says that the link is broken. Otherwise it is kept.
    fn ask(&mut self, mut link: Link, request: Request, ends: &[BorrowedFd<'_>]) -> io::Result<io::Result<()>> {
        let answer = match link.ask(request, ends) {
            Ok(answer) => answer.map_err(io::Error::other),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(error),
            Err(error) => return Err(error),
        };
        self.link = Some(link);
        Ok(answer)
    }
}

/// For a pair that is to be joined: call it on the client's socket before `connect`, and on the listener.
/// The handshake then fixes a window scale that keeps TCP from claiming the whole receive buffer.
pub fn limit_window(socket: impl AsFd) {
    drop(tcp::set_int(socket, libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, WINDOW));
}

/// Leaves what the program has chosen.
fn make_room(socket: BorrowedFd<'_>) -> io::Result<()> {
    if tcp::get_int(socket, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT)? == 0 {
        tcp::set_int(socket, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, UNSENT)?;
    }
    // Unlike `SO_RCVBUF`, this grows the buffer past `net.core.rmem_max`.
    let before = tcp::get_int(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT)?;
    [ROOM, before].into_iter().try_for_each(|mark| tcp::set_int(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, mark))
}

/// Starts the helper if need be, and says why it would join nothing. Waits for two seconds at most.
pub fn check() -> io::Result<()> {
    Link::open()?.greeting()
}
