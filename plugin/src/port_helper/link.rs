//! The connection to the daemon, which may crash, restart or stay away. Nothing here ever blocks.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Shutdown};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bypassd_forward::bind::Port;
use bypassd_ipc::protocol::{Channel, FromHelper, Mapping, Request, ToHelper};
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

impl Offer {
    fn reopened(&mut self, place: usize, listeners: Vec<OwnedFd>) {
        let Some(mapping) = self.tcp.get(place).map(|port| port.mapping) else { return };
        let mut ports = listeners.into_iter().map(|listener| Port { mapping, socket: listener.into() });
        if let Some(port) = ports.next() {
            self.tcp[place] = port;
            self.tcp.extend(ports);
        }
    }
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
                Ok((ToHelper::Reopened { place }, listeners)) => self.offer.reopened(place, listeners),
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

#[cfg(test)]
mod tests {
    use bypassd_forward::bind;
    use bypassd_forward::bind::Transport;
    use nix::sys::epoll::EpollCreateFlags;
    use tempfile::TempDir;

    use super::*;

    /// A link on a clock that the test moves.
    struct Rig {
        link: Link,
        epoll: Epoll,
        now: Instant,
        _directory: TempDir,
    }

    impl Rig {
        fn new(udp_ports: usize) -> Self {
            let (directory, now) = (TempDir::new().unwrap(), Instant::now());
            let mapping = Mapping { host: ([127, 0, 0, 1], 0).into(), container_port: 80 };
            let tcp = bind::open(Transport::Tcp, &[mapping]).unwrap();
            let offer = Offer { owner: "box".into(), target: None, tcp, udp: vec![mapping; udp_ports] };
            let link = Link::new(directory.path().join("daemon"), 0, offer, now);
            Self { link, epoll: Epoll::new(EpollCreateFlags::empty()).unwrap(), now, _directory: directory }
        }

        fn listen(&self) -> Socket {
            let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None).unwrap();
            socket.bind(&SockAddr::unix(&self.link.path).unwrap()).unwrap();
            socket.listen(1).unwrap();
            socket
        }

        fn after(&mut self, time: Duration) -> Option<Instant> {
            self.now += time;
            assert!(self.link.receive(self.now).is_none());
            self.link.advance(&self.epoll, self.now)
        }

        /// Plays the daemon up to `Taken`. Returns its end, and each message with the number of its descriptors.
        fn take_over(&mut self, listener: &Socket) -> (Channel, Vec<(FromHelper, usize)>) {
            let daemon = Channel::from(OwnedFd::from(listener.accept().unwrap().0));
            daemon.socket().set_nonblocking(true).unwrap();
            assert_eq!(daemon.receive::<Request>().unwrap().0, Request::Publish { owner: "box".into() });
            let mut heard = Vec::new();
            while heard.last() != Some(&(FromHelper::Ready, 0)) {
                self.after(Duration::ZERO);
                heard.push(daemon.receive().map(|(message, fds)| (message, fds.len())).unwrap());
            }
            daemon.send(&ToHelper::Taken, &[]).unwrap();
            assert_eq!(self.after(Duration::ZERO), None);
            (daemon, heard)
        }
    }

    #[test]
    fn a_daemon_that_never_reads_blocks_nothing_and_can_still_take_over() {
        let mut rig = Rig::new(5000);
        let listener = rig.listen();
        assert_eq!(rig.after(Duration::ZERO), Some(rig.now + GRACE));
        assert!(!rig.link.helper_accepts() && !rig.link.outbox.is_empty());
        assert_eq!(rig.after(GRACE), None);
        assert!(rig.link.helper_accepts());
        let (_daemon, heard) = rig.take_over(&listener);
        assert_eq!(heard[..2], [(FromHelper::Target(None), 0), (FromHelper::Tcp(rig.link.offer.udp[0]), 1)]);
        assert_eq!((heard.len(), rig.link.helper_accepts()), (5003, false));
    }

    #[test]
    fn an_absent_daemon_is_tried_less_and_less_often() {
        let mut rig = Rig::new(0);
        let mut pause = Duration::ZERO;
        for _ in 0..12 {
            pause = rig.after(pause).unwrap() - rig.now;
        }
        assert_eq!((pause, rig.link.helper_accepts()), (LONGEST_PAUSE, true));
    }

    #[test]
    fn a_crash_loses_no_client_and_the_next_daemon_hears_the_latest_address() {
        let mut rig = Rig::new(0);
        let (listener, target) = (rig.listen(), Some([10, 0, 0, 7].into()));
        rig.after(Duration::ZERO);
        let (daemon, _) = rig.take_over(&listener);
        // The daemon dies with this unread, which resets the connection.
        rig.link.retarget(target);
        rig.after(GRACE * 2);
        daemon.send(&"from_the_future", &[]).unwrap();
        daemon.send(&ToHelper::Relay { container_port: 80 }, &[listener.as_fd()]).unwrap();
        drop(daemon);
        assert_eq!(rig.link.receive(rig.now).map(|(port, sockets)| (port, sockets.len())), Some((80, 1)));
        assert_eq!(rig.after(Duration::ZERO), Some(rig.now + GRACE));
        assert!(!rig.link.helper_accepts());
        assert_eq!(rig.take_over(&listener).1[0].0, FromHelper::Target(target));
    }

    #[test]
    fn refusals_are_reported_in_batches() {
        let mut rig = Rig::new(0);
        let listener = rig.listen();
        rig.after(Duration::ZERO);
        let (daemon, _) = rig.take_over(&listener);
        for _ in 0..100 {
            rig.link.count_refused(1);
            rig.after(Duration::ZERO);
        }
        rig.after(REPORT_EVERY);
        let reports: Vec<FromHelper> = std::iter::from_fn(|| Some(daemon.receive().ok()?.0)).collect();
        assert_eq!(reports, [FromHelper::Refused(1), FromHelper::Refused(99)]);
    }
}
