//! One relayed TCP connection: the client's socket, a socket into the container, and how a close or reset is passed on.

use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::Duration;

use bypassd_sys::tcp;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use socket2::{SockRef, TcpKeepalive};

use super::pipes::Pipes;
use super::stream::{Buffers, Side, Stream};
use crate::tally::Tracked;

/// The keep-alive settings of stock Podman's relay, which are Go's defaults.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(15)).with_retries(9);

/// Under BBR, a long queue of unsent data makes a bulk transfer cost a sixth more CPU time.
const BBR_NOTSENT_LOWAT: u32 = 128 << 10;

/// How many ticks a reset waits for a peer to read what came before it.
const RESET_TIMEOUT_TICKS: u8 = 10;

#[derive(PartialEq, Eq)]
pub(crate) enum Progress {
    Waiting,
    /// There is more to move without waiting.
    Busy,
    Finished,
}

pub(crate) struct Connection {
    /// The client's socket, then the one into the container.
    sides: [Side; 2],
    /// The two directions, each at the index of the side that it reads from.
    streams: [Stream; 2],
    /// The container's port, until the connection to it is made.
    connecting: Option<u16>,
    /// Whether the connection is in the queue of those that have work.
    queued: bool,
    /// Whether keep-alives have been turned on.
    keepalive: bool,
    /// Whether it has been decided if the client's socket gets [`BBR_NOTSENT_LOWAT`].
    lowat_done: bool,
    /// The ticks since either side failed.
    failed_ticks: u8,
    tracked: Option<Tracked>,
}

impl Connection {
    /// Adds the client's socket to `epoll` under `token`, and the container's under the next one. With
    /// `tracked`, the second socket is still connecting.
    pub(crate) fn new(
        epoll: &Epoll,
        token: u64,
        sockets: [TcpStream; 2],
        tracked: Option<Tracked>,
    ) -> io::Result<Self> {
        sockets[0].set_nonblocking(true)?;
        for (socket, token) in sockets.iter().zip(token..) {
            socket.set_nodelay(true)?;
            epoll.add(socket, EpollEvent::new(Side::EVENTS, token))?;
        }
        let (sides, streams) = (sockets.map(Side::new), Default::default());
        let connecting = tracked.as_ref().map(|tracked| tracked.flow.server.port());
        Ok(Self {
            sides,
            streams,
            connecting,
            queued: false,
            keepalive: false,
            lowat_done: false,
            failed_ticks: 0,
            tracked,
        })
    }

    pub(crate) fn tracked(&self) -> Option<&Tracked> {
        self.tracked.as_ref()
    }

    pub(crate) fn connecting_port(&self) -> Option<u16> {
        self.connecting
    }

    /// Takes in an event of side 0 or 1. Returns whether the caller must queue the connection for [`Self::advance`].
    pub(crate) fn on_event(&mut self, side: usize, events: EpollFlags) -> bool {
        self.sides[side].on_event(events);
        !std::mem::replace(&mut self.queued, true)
    }

    /// Moves some data. The caller keeps the connection queued exactly if it is [`Progress::Busy`].
    pub(crate) fn advance(&mut self, buffers: &mut Buffers) -> Progress {
        let progress = self.transfer(buffers);
        self.queued = progress == Progress::Busy;
        progress
    }

    fn transfer(&mut self, buffers: &mut Buffers) -> Progress {
        let [client, inner] = &mut self.sides;
        if self.connecting.is_some() {
            match inner.failure() {
                None if inner.is_writable() => self.connecting = None,
                None if client.failure().is_some() && inner.socket().peer_addr().is_err() => return Progress::Finished,
                None => return Progress::Waiting,
                // The server accepted the connection and has closed it already, perhaps after sending data.
                Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => self.connecting = None,
                Some(_) => return Progress::Finished,
            }
        }
        let [to_server, to_client] = &mut self.streams;
        let busy = to_server.advance(client, inner, buffers) | to_client.advance(inner, client, buffers);
        if let Some(tracked) = &mut self.tracked {
            tracked.flow.bytes = [to_client.moved(), to_server.moved()];
        }
        if to_client.is_bulk() && !std::mem::replace(&mut self.lowat_done, true) {
            let socket = SockRef::from(client.socket());
            if socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
                let _ = socket.set_tcp_notsent_lowat(BBR_NOTSENT_LOWAT);
            }
        }
        match (client.failure().is_some(), inner.failure().is_some()) {
            (true, true) => Progress::Finished,
            (false, false) if to_server.has_ended() && to_client.has_ended() => Progress::Finished,
            (true, false) if to_server.has_ended() => reset_once_sent(inner),
            (false, true) if to_client.has_ended() => reset_once_sent(client),
            (false, false) if !busy => Progress::Waiting,
            // One side has failed, and its remaining data is passed on as soon as the other side is writable.
            (true, false) if !inner.is_writable() => Progress::Waiting,
            (false, true) if !client.is_writable() => Progress::Waiting,
            _ => Progress::Busy,
        }
    }

    pub(crate) fn prepare_exit(&mut self) {
        if std::mem::replace(&mut self.lowat_done, true) && !self.has_failed() {
            let _ = SockRef::from(self.sides[0].socket()).set_tcp_notsent_lowat(0);
        }
    }

    pub(crate) fn wants_tick(&self) -> bool {
        !self.keepalive || self.has_failed()
    }

    /// Runs once a second. Returns whether the connection failed too long ago, and must now be closed.
    pub(crate) fn tick(&mut self) -> bool {
        // Turning keep-alives on takes eight system calls, so a connection that ends before a tick goes without.
        if !std::mem::replace(&mut self.keepalive, true) {
            for side in &self.sides {
                let _ = SockRef::from(side.socket()).set_tcp_keepalive(&KEEPALIVE);
            }
        }
        self.failed_ticks += u8::from(self.has_failed());
        let overdue = self.failed_ticks >= RESET_TIMEOUT_TICKS;
        if overdue {
            self.sides.iter().for_each(|side| drop(tcp::reset_on_close(side.socket())));
        }
        overdue
    }

    /// Has both sides get a reset when it closes.
    pub(crate) fn abort(&self) {
        self.sides.iter().for_each(|side| drop(tcp::reset_on_close(side.socket())));
    }

    pub(crate) fn close(mut self, pipes: &mut Pipes) {
        self.streams.iter_mut().for_each(|stream| stream.release(pipes));
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.sides.iter().any(|side| side.failure().is_some())
    }
}

/// A reset throws away what the socket has not sent, so it waits for that to leave.
fn reset_once_sent(side: &Side) -> Progress {
    let pending = || tcp::unsent_bytes(side.socket()).is_ok_and(|bytes| bytes > 0);
    if pending() && wake_when_sent(side.socket()).is_ok() && pending() {
        return Progress::Waiting;
    }
    let _ = tcp::reset_on_close(side.socket());
    Progress::Finished
}

/// Has epoll report when all is sent: the mark makes the socket writable only then, and the poll arms the wake-up.
fn wake_when_sent(socket: &TcpStream) -> io::Result<()> {
    SockRef::from(socket).set_tcp_notsent_lowat(1)?;
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO)?;
    Ok(())
}
