//! The connection to the daemon, which may crash, restart or stay away. Nothing here ever blocks.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Shutdown};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bypassd::ports::bind::Port;
use bypassd::protocol::{Channel, FromHelper, Mapping, Request, ToHelper};
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use socket2::{Domain, SockAddr, Socket, Type};

/// How long clients wait in the kernel's backlog for a daemon, which would let them keep their address.
const GRACE: Duration = Duration::from_secs(2);

/// The time between the starts of two attempts doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

const REPORT_EVERY: Duration = Duration::from_secs(1);

/// Who accepts on the TCP ports.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Acceptor {
    Daemon,
    NobodyUntil(Instant),
    Helper,
}

/// What each new daemon is told.
pub struct Offer {
    pub owner: String,
    pub target: Option<IpAddr>,
    pub tcp: Vec<Port>,
    pub udp: Vec<Mapping>,
}

pub struct Link {
    path: PathBuf,
    token: u64,
    offer: Offer,
    channel: Option<Channel>,
    /// Each message with the index of its listener, if it has one.
    outbox: VecDeque<(FromHelper, Option<usize>)>,
    /// Whether epoll is to tell us of room in the channel.
    awaits_room: bool,
    acceptor: Acceptor,
    next_attempt: Instant,
    pause: Duration,
    refused: u64,
    next_report: Instant,
}

impl Link {
    pub fn new(path: PathBuf, token: u64, offer: Offer, now: Instant) -> Self {
        Self {
            path,
            token,
            offer,
            channel: None,
            outbox: VecDeque::new(),
            awaits_room: false,
            acceptor: Acceptor::NobodyUntil(now + GRACE),
            next_attempt: now,
            pause: FIRST_PAUSE,
            refused: 0,
            next_report: now,
        }
    }

    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    pub fn helper_accepts(&self) -> bool {
        self.acceptor == Acceptor::Helper
    }

    pub fn retarget(&mut self, target: Option<IpAddr>) {
        self.offer.target = target;
        self.outbox.push_back((FromHelper::Target(target), None));
    }

    pub fn count_refused(&mut self, clients: u64) {
        self.refused += clients;
    }

    /// The next client that the daemon wants relayed: the container's port, and the sockets that came with it.
    pub fn receive(&mut self, now: Instant) -> Option<(u16, Vec<OwnedFd>)> {
        loop {
            match self.channel.as_ref()?.receive() {
                Ok((ToHelper::Relay { container_port }, sockets)) => return Some((container_port, sockets)),
                Ok((ToHelper::Taken, _)) => {
                    (self.acceptor, self.pause) = (Acceptor::Daemon, FIRST_PAUSE);
                    self.next_attempt = now + FIRST_PAUSE;
                }
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock => return None,
                    // A newer daemon's message; or a dead one's reset, behind which its last clients still wait.
                    ErrorKind::InvalidData | ErrorKind::ConnectionReset => {}
                    _ => {
                        self.channel = None;
                        if self.acceptor == Acceptor::Daemon {
                            self.acceptor = Acceptor::NobodyUntil(now + GRACE);
                        }
                    }
                },
            }
        }
    }

    /// Connects, sends and gives up waiting, as each is due. Returns when to call again if no event comes first.
    pub fn advance(&mut self, epoll: &Epoll, now: Instant) -> Option<Instant> {
        if self.channel.is_none() && self.next_attempt <= now {
            self.next_attempt = now + self.pause;
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
            self.channel = self.connect(epoll).ok();
        }
        let can_report = self.acceptor == Acceptor::Daemon && self.outbox.is_empty();
        if can_report && self.refused > 0 && self.next_report <= now {
            self.outbox.push_back((FromHelper::Refused(std::mem::take(&mut self.refused)), None));
            self.next_report = now + REPORT_EVERY;
        }
        self.flush(epoll);
        let grace = match self.acceptor {
            Acceptor::NobodyUntil(end) if end <= now => {
                self.acceptor = Acceptor::Helper;
                None
            }
            Acceptor::NobodyUntil(end) => Some(end),
            _ => None,
        };
        let attempt = self.channel.is_none().then_some(self.next_attempt);
        let report = (self.acceptor == Acceptor::Daemon && self.outbox.is_empty() && self.refused > 0)
            .then_some(self.next_report);
        [grace, attempt, report].into_iter().flatten().min()
    }

    /// Frees the host's ports at once, even if a daemon is slow to close its copies of the listeners.
    pub fn close(self) {
        drop(self.channel);
        for port in self.offer.tcp {
            let _ = port.socket.shutdown(Shutdown::Both);
        }
    }

    fn connect(&mut self, epoll: &Epoll) -> io::Result<Channel> {
        // Unlike `protocol::connect`, this does not wait when a broken daemon's backlog is full.
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        socket.connect(&SockAddr::unix(&self.path)?)?;
        let channel = Channel::from(OwnedFd::from(socket));
        channel.send(&Request::Publish { owner: self.offer.owner.clone() }, &[])?;
        epoll.add(&channel, EpollEvent::new(EpollFlags::EPOLLIN, self.token))?;
        self.awaits_room = false;
        let Offer { target, tcp, udp, .. } = &self.offer;
        self.outbox = VecDeque::from([(FromHelper::Target(*target), None)]);
        self.outbox.extend(tcp.iter().enumerate().map(|(index, port)| (FromHelper::Tcp(port.mapping), Some(index))));
        self.outbox.extend(udp.iter().map(|&mapping| (FromHelper::Udp(mapping), None)));
        self.outbox.push_back((FromHelper::Ready, None));
        Ok(channel)
    }

    fn flush(&mut self, epoll: &Epoll) {
        let Some(channel) = &self.channel else { return self.outbox.clear() };
        while let Some((message, listener)) = self.outbox.front() {
            let listener = listener.map(|index| self.offer.tcp[index].socket.as_fd());
            match channel.send(message, listener.as_slice()) {
                Ok(()) => drop(self.outbox.pop_front()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => {
                    // `receive` takes what is still queued for us, and then finds the end.
                    let _ = channel.socket().shutdown(Shutdown::Both);
                    self.outbox.clear();
                }
            }
        }
        if self.awaits_room == self.outbox.is_empty() {
            self.awaits_room = !self.awaits_room;
            let room = if self.awaits_room { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
            let _ = epoll.modify(channel, &mut EpollEvent::new(EpollFlags::EPOLLIN | room, self.token));
        }
    }
}
