//! The daemon's side of `local=sockmap`. It asks the root helper in `contrib/sockmap` to join the two sockets of a
//! pair: the helper's BPF program then redirects what one writes to the other's receive queue, past TCP.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use bypassd_ipc::sockmap::{Link, Request};
use bypassd_sys::sockmap::{self, Next};
use bypassd_sys::tcp;
use nix::errno::Errno;
use socket2::SockRef;

/// How long a helper that is absent, or has refused us, is not tried again.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The BPF program leaves this many writes to TCP before it starts to redirect.
const WRITES_BEFORE_REDIRECT: u32 = 64;
/// The kernel makes a receive buffer of about twice this, within `net.ipv4.tcp_rmem`.
const BUFFER_SIZE: i32 = 8 << 20;
/// The part of that buffer that TCP may promise to its peer. The rest is for redirected data.
const MAX_WINDOW: i32 = (1 << 20) - 1;
/// With the buffer full, a writer goes on by TCP, which is slower, until the window is full and this much is unsent.
const MAX_UNSENT: i32 = 16 << 10;

/// A call that the kernel gets wrong on a joined socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UnsafeCall {
    /// `splice` does not see redirected data.
    Splice,
    /// A read ignores `MSG_WAITALL`.
    WaitAll,
    /// The acknowledgement of the FIN makes a blocked read fail with `EAGAIN`.
    Shutdown,
}

/// Keeps a connection to the helper. It holds descriptors, so it stays on the thread that first uses it.
#[derive(Default)]
pub(crate) struct SockmapClient {
    link: Option<Link>,
    /// When the last connection failed, and why.
    failure: Option<(Instant, String)>,
}

impl SockmapClient {
    /// Joins the two ends of an established connection that has carried nothing yet.
    ///
    /// After an error they are a working pair. A helper that took them just before the timeout may yet join them,
    /// which does no harm: a joined stream starts on TCP, and leaves it only when all that was sent has been read.
    pub(crate) fn join(&mut self, a: BorrowedFd<'_>, b: BorrowedFd<'_>) -> io::Result<()> {
        self.request(Request::Join, &[a, b])?;
        // With a small buffer, more of the stream goes by TCP, and nothing worse happens.
        drop([a, b].map(grow_buffer));
        Ok(())
    }

    /// Makes it safe to run a trapped call on a joined socket. On an error, fail the call with it instead.
    pub(crate) fn prepare_for(&mut self, unsafe_call: UnsafeCall, socket: BorrowedFd<'_>) -> Result<(), Errno> {
        let blocking = !SockRef::from(&socket).nonblocking().unwrap_or(false);
        if unsafe_call == UnsafeCall::Shutdown && !blocking {
            return Ok(());
        }
        // The BPF program redirects nothing to a socket that is marked with `SO_BROADCAST`, which TCP ignores.
        let marked = SockRef::from(&socket).broadcast().unwrap_or(false);
        if !marked {
            drop(SockRef::from(&socket).set_broadcast(true));
        }
        if sockmap::data_segments_received(socket).is_ok_and(|count| count < WRITES_BEFORE_REDIRECT) {
            // Nothing has been redirected, and now nothing will be. So leaving the sockmap loses no data.
            if !marked {
                drop(self.request(Request::Unjoin, &[socket]));
            }
            return Ok(());
        }
        match unsafe_call {
            UnsafeCall::Splice => match sockmap::next_to_read(socket) {
                Next::Tcp => Ok(()),
                // A write that was redirected just before the socket was marked may still arrive.
                Next::Nothing if !blocking => Err(Errno::EAGAIN),
                Next::Nothing if marked => Ok(()),
                // This is the error for a file that cannot be spliced, on which Go, Rust and HAProxy use `read`.
                Next::Nothing | Next::Redirected => Err(Errno::EINVAL),
            },
            UnsafeCall::WaitAll | UnsafeCall::Shutdown => Ok(()),
        }
    }

    fn request(&mut self, request: Request, ends: &[BorrowedFd<'_>]) -> io::Result<()> {
        // The helper hangs up on idle clients, and may have been restarted.
        if let Some(answer) = self.link.take().and_then(|link| self.send(link, request, ends).ok()) {
            return answer;
        }
        if let Some((_, why)) = self.failure.as_ref().filter(|(when, _)| when.elapsed() < RETRY_DELAY) {
            return Err(io::Error::other(why.clone()));
        }
        self.reconnect(request, ends).inspect_err(|error| self.failure = Some((Instant::now(), error.to_string())))?
    }

    /// Sends the request on a new connection.
    fn reconnect(&mut self, request: Request, ends: &[BorrowedFd<'_>]) -> io::Result<io::Result<()>> {
        let mut link = Link::open()?;
        match link.wait_ready() {
            Err(error) if error.kind() != io::ErrorKind::TimedOut => Err(error),
            _ => self.send(link, request, ends),
        }
    }

    /// The outer error says that the connection is broken, and the inner one that the helper refused or was too slow.
    fn send(&mut self, mut link: Link, request: Request, ends: &[BorrowedFd<'_>]) -> io::Result<io::Result<()>> {
        let answer = match link.ask(request, ends) {
            Ok(answer) => answer.map_err(io::Error::other),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(error),
            Err(error) => return Err(error),
        };
        self.link = Some(link);
        Ok(answer)
    }
}

/// Call this on the client's socket before `connect`, and on the listener, if their pair is to be joined.
/// The handshake then fixes a window scale that keeps TCP from claiming the whole receive buffer.
pub(crate) fn limit_window(socket: impl AsFd) {
    drop(tcp::set_int(socket, libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, MAX_WINDOW));
}

/// Makes room for redirected data, and keeps the low-water marks that the program has set.
fn grow_buffer(socket: BorrowedFd<'_>) -> io::Result<()> {
    if tcp::get_int(socket, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT)? == 0 {
        tcp::set_int(socket, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, MAX_UNSENT)?;
    }
    // Unlike `SO_RCVBUF`, this grows the buffer past `net.core.rmem_max`.
    let before = tcp::get_int(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT)?;
    tcp::set_int(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, BUFFER_SIZE)?;
    tcp::set_int(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, before)
}
