//! One relayed connection: a client, its leg into the container, and how the pair ends.

use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::Duration;

use bypassd_sys::{tcp, unsent};
use socket2::{SockRef, TcpKeepalive};

use super::pipes::Pipes;
use super::stream::{FirstHop, Scratch, Stream};

/// Go's defaults, and so stock Podman's.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(15)).with_retries(9);

/// Under BBR, a long queue of unsent data makes a bulk transfer cost a sixth more CPU time.
const SHORT_QUEUE: u32 = 128 << 10;

/// How many ticks a reset waits for a peer to read what came before it.
const RESET_PATIENCE: u8 = 10;

#[derive(PartialEq, Eq)]
pub enum Progress {
    Waiting,
    /// There is more to move without waiting.
    Busy,
    Finished,
}

pub struct Connection {
    /// The client's, then the container's.
    pub legs: [FirstHop; 2],
    /// By the leg that they read.
    streams: [Stream; 2],
    /// The container's port, until the connection to it is made.
    pub dialing: Option<u16>,
    pub queued: bool,
    kept_alive: bool,
    /// The length of the queue towards the client has been chosen.
    queue_chosen: bool,
    ticks_since_failure: u8,
}

impl Connection {
    pub fn new(client: TcpStream, inner: TcpStream, dialing: Option<u16>) -> Self {
        let legs = [client, inner].map(FirstHop::new);
        Self {
            legs,
            streams: Default::default(),
            dialing,
            queued: false,
            kept_alive: false,
            queue_chosen: false,
            ticks_since_failure: 0,
        }
    }

    pub fn advance(&mut self, scratch: &mut Scratch) -> Progress {
        let [client, inner] = &mut self.legs;
        if self.dialing.is_some() {
            match inner.failure {
                None if inner.writable => self.dialing = None,
                None if client.failure.is_some() && inner.socket.peer_addr().is_err() => return Progress::Finished,
                None => return Progress::Waiting,
                // The server took the connection and has dropped it already, perhaps after some last words.
                Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => self.dialing = None,
                Some(_) => return Progress::Finished,
            }
        }
        let [inward, outward] = &mut self.streams;
        let busy = inward.advance(client, inner, scratch) | outward.advance(inner, client, scratch);
        if outward.bulk && !std::mem::replace(&mut self.queue_chosen, true) {
            let socket = SockRef::from(&client.socket);
            if socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
                let _ = socket.set_tcp_notsent_lowat(SHORT_QUEUE);
            }
        }
        match (client.failure.is_some(), inner.failure.is_some()) {
            (true, true) => Progress::Finished,
            (false, false) if inward.ended && outward.ended => Progress::Finished,
            (true, false) if inward.ended => reset_once_sent(inner),
            (false, true) if outward.ended => reset_once_sent(client),
            (false, false) if !busy => Progress::Waiting,
            // A failure found in this turn leaves its leg to be read to the end.
            (true, false) if !inner.writable => Progress::Waiting,
            (false, true) if !client.writable => Progress::Waiting,
            _ => Progress::Busy,
        }
    }

    pub fn wind_down(&mut self) {
        if std::mem::replace(&mut self.queue_chosen, true) && !self.has_failed() {
            let _ = SockRef::from(&self.legs[0].socket).set_tcp_notsent_lowat(0);
        }
    }

    pub fn wants_tick(&self) -> bool {
        !self.kept_alive || self.has_failed()
    }

    pub fn tick(&mut self) -> Progress {
        // Keep-alives take eight system calls, which a short connection is spared.
        if !std::mem::replace(&mut self.kept_alive, true) {
            for first_hop in &self.legs {
                let _ = SockRef::from(&first_hop.socket).set_tcp_keepalive(&KEEPALIVE);
            }
        }
        self.ticks_since_failure += u8::from(self.has_failed());
        if self.ticks_since_failure < RESET_PATIENCE {
            return Progress::Waiting;
        }
        self.legs.iter().for_each(|first_hop| drop(tcp::reset_on_close(&first_hop.socket)));
        Progress::Finished
    }

    pub fn close(mut self, pipes: &mut Pipes) {
        self.streams.iter_mut().for_each(|stream| stream.release(pipes));
    }

    fn has_failed(&self) -> bool {
        self.legs.iter().any(|first_hop| first_hop.failure.is_some())
    }
}

/// A reset throws away what the socket has not sent, so it waits for that to leave.
fn reset_once_sent(first_hop: &FirstHop) -> Progress {
    let pending = || unsent::bytes(first_hop.socket.as_fd()).is_ok_and(|bytes| bytes > 0);
    if pending() && wake_when_sent(&first_hop.socket).is_ok() && pending() {
        return Progress::Waiting;
    }
    let _ = tcp::reset_on_close(&first_hop.socket);
    Progress::Finished
}

/// With this mark the socket is writable only when all is sent, and a poll that finds it not so asks for a wake-up.
fn wake_when_sent(socket: &TcpStream) -> io::Result<()> {
    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    SockRef::from(socket).set_tcp_notsent_lowat(1)?;
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO)?;
    Ok(())
}
