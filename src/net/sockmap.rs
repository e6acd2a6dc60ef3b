//! The daemon's side of `local=sockmap`: asking the root helper in `contrib/sockmap` to join the two ends of a pair.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use bypassd_ipc::sockmap::{Link, Request};
use bypassd_sys::sockmap::{self, Next};
use bypassd_sys::tcp;
use nix::errno::Errno;
use socket2::SockRef;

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

/// Keeps a connection to the helper. It holds descriptors, so it stays on the thread that first uses it.
#[derive(Default)]
pub struct SockmapClient {
    link: Option<Link>,
    /// When the last connection failed, and why.
    failure: Option<(Instant, String)>,
}

impl SockmapClient {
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
