//! The port helper's connection to the daemon, which may crash, restart or be absent. Nothing here ever blocks.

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

/// How long clients wait in the backlog for a daemon before we relay them, which hides their address from the server.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(2);

/// The time between two attempts to connect doubles from the first of these to the second.
const MIN_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Who accepts on the TCP ports.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Acceptor {
    Daemon,
    NobodyUntil(Instant),
    Helper,
}

/// The container and its published ports, which are sent to each new daemon.
pub(crate) struct Published {
    pub(crate) owner: String,
    pub(crate) target: Option<IpAddr>,
    pub(crate) tcp: Vec<Port>,
    pub(crate) udp: Vec<Mapping>,
}

pub(crate) struct Link {
    path: PathBuf,
    token: u64,
    published: Published,
    channel: Option<Channel>,
    /// The messages to send, each with the index of the listener to attach, if any.
    send_queue: VecDeque<(FromHelper, Option<usize>)>,
    /// Whether the channel is registered for `EPOLLOUT`.
    wants_writable: bool,
    acceptor: Acceptor,
    next_attempt: Instant,
    backoff: Duration,
    refused: u64,
    next_report: Instant,
}

impl Link {
    pub(crate) fn new(path: PathBuf, token: u64, published: Published, now: Instant) -> Self {
        Self {
            path,
            token,
            published,
            channel: None,
            send_queue: VecDeque::new(),
            wants_writable: false,
            acceptor: Acceptor::NobodyUntil(now + DAEMON_TIMEOUT),
            next_attempt: now,
            backoff: MIN_BACKOFF,
            refused: 0,
            next_report: now,
        }
    }

    pub(crate) fn published(&self) -> &Published {
        &self.published
    }

    pub(crate) fn helper_accepts(&self) -> bool {
        self.acceptor == Acceptor::Helper
    }

    pub(crate) fn retarget(&mut self, target: Option<IpAddr>) {
        self.published.target = target;
        self.send_queue.push_back((FromHelper::Target(target), None));
    }

    pub(crate) fn count_refused(&mut self, clients: u64) {
        self.refused += clients;
    }

    /// The next client that the daemon wants relayed: the container's port, and the sockets that came with it.
    pub(crate) fn receive(&mut self, now: Instant) -> Option<(u16, Vec<OwnedFd>)> {
        loop {
            match self.channel.as_ref()?.receive() {
                Ok((ToHelper::Relay { container_port }, sockets)) => return Some((container_port, sockets)),
                Ok((ToHelper::Reopened { position }, listeners)) => self.replace_listener(position, listeners),
                Ok((ToHelper::Taken, _)) => {
                    (self.acceptor, self.backoff) = (Acceptor::Daemon, MIN_BACKOFF);
                    self.next_attempt = now + MIN_BACKOFF;
                }
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock => return None,
                    // Skip a newer daemon's message. After a dead daemon's reset, its last clients can still be read.
                    ErrorKind::InvalidData | ErrorKind::ConnectionReset => {}
                    _ => {
                        self.channel = None;
                        if self.acceptor == Acceptor::Daemon {
                            self.acceptor = Acceptor::NobodyUntil(now + DAEMON_TIMEOUT);
                        }
                    }
                },
            }
        }
    }

    /// Connects, sends and gives up waiting, as each is due. Returns when to call again if no event comes first.
    pub(crate) fn advance(&mut self, epoll: &Epoll, now: Instant) -> Option<Instant> {
        if self.channel.is_none() && self.next_attempt <= now {
            self.next_attempt = now + self.backoff;
            self.backoff = MAX_BACKOFF.min(self.backoff * 2);
            self.channel = self.connect(epoll).ok();
        }
        if self.has_report() && self.next_report <= now {
            self.send_queue.push_back((FromHelper::Refused(std::mem::take(&mut self.refused)), None));
            self.next_report = now + REPORT_INTERVAL;
        }
        self.flush(epoll);
        let daemon_deadline = match self.acceptor {
            Acceptor::NobodyUntil(end) if end <= now => {
                self.acceptor = Acceptor::Helper;
                None
            }
            Acceptor::NobodyUntil(end) => Some(end),
            _ => None,
        };
        let attempt = self.channel.is_none().then_some(self.next_attempt);
        [daemon_deadline, attempt, self.has_report().then_some(self.next_report)].into_iter().flatten().min()
    }

    /// Frees the host's ports at once, even if a daemon is slow to close its copies of the listeners.
    pub(crate) fn close(self) {
        drop(self.channel);
        for port in self.published.tcp {
            let _ = port.socket.shutdown(Shutdown::Both);
        }
    }

    fn replace_listener(&mut self, index: usize, listeners: Vec<OwnedFd>) {
        let tcp = &mut self.published.tcp;
        let Some(mapping) = tcp.get(index).map(|port| port.mapping) else { return };
        let mut ports = listeners.into_iter().map(|listener| Port { mapping, socket: listener.into() });
        if let Some(port) = ports.next() {
            tcp[index] = port;
            tcp.extend(ports);
        }
    }

    fn has_report(&self) -> bool {
        self.acceptor == Acceptor::Daemon && self.send_queue.is_empty() && self.refused > 0
    }

    fn connect(&mut self, epoll: &Epoll) -> io::Result<Channel> {
        // Unlike `protocol::connect`, this does not wait when a broken daemon's backlog is full.
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        socket.connect(&SockAddr::unix(&self.path)?)?;
        let channel = Channel::from(OwnedFd::from(socket));
        channel.send(&Request::Publish { owner: self.published.owner.clone() }, &[])?;
        epoll.add(&channel, EpollEvent::new(EpollFlags::EPOLLIN, self.token))?;
        self.wants_writable = false;
        let Published { target, tcp, udp, .. } = &self.published;
        self.send_queue = VecDeque::from([(FromHelper::Target(*target), None)]);
        self.send_queue.extend(tcp.iter().zip(0..).map(|(port, index)| (FromHelper::Tcp(port.mapping), Some(index))));
        self.send_queue.extend(udp.iter().map(|&mapping| (FromHelper::Udp(mapping), None)));
        self.send_queue.push_back((FromHelper::Ready, None));
        Ok(channel)
    }

    fn flush(&mut self, epoll: &Epoll) {
        let Some(channel) = &self.channel else { return self.send_queue.clear() };
        while let Some((message, listener)) = self.send_queue.front() {
            let listener = listener.map(|index| self.published.tcp[index].socket.as_fd());
            match channel.send(message, listener.as_slice()) {
                Ok(()) => drop(self.send_queue.pop_front()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => {
                    // `receive` then reads what is still queued for us, and sees the end of file.
                    let _ = channel.socket().shutdown(Shutdown::Both);
                    self.send_queue.clear();
                }
            }
        }
        if self.wants_writable == self.send_queue.is_empty() {
            self.wants_writable = !self.wants_writable;
            let writable = if self.wants_writable { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
            let _ = epoll.modify(channel, &mut EpollEvent::new(EpollFlags::EPOLLIN | writable, self.token));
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
    struct Fixture {
        link: Link,
        epoll: Epoll,
        now: Instant,
        _directory: TempDir,
    }

    impl Fixture {
        fn new(udp_ports: usize) -> Self {
            let (directory, now) = (TempDir::new().unwrap(), Instant::now());
            let mapping = Mapping { host: ([127, 0, 0, 1], 0).into(), container_port: 80 };
            let tcp = bind::open(Transport::Tcp, &[mapping]).unwrap();
            let published = Published { owner: "box".into(), target: None, tcp, udp: vec![mapping; udp_ports] };
            let link = Link::new(directory.path().join("daemon"), 0, published, now);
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
            let mut received = Vec::new();
            while received.last() != Some(&(FromHelper::Ready, 0)) {
                self.after(Duration::ZERO);
                received.push(daemon.receive().map(|(message, fds)| (message, fds.len())).unwrap());
            }
            daemon.send(&ToHelper::Taken, &[]).unwrap();
            assert_eq!(self.after(Duration::ZERO), None);
            (daemon, received)
        }
    }

    #[test]
    fn a_daemon_that_never_reads_blocks_nothing_and_can_still_take_over() {
        let mut fixture = Fixture::new(5000);
        let listener = fixture.listen();
        assert_eq!(fixture.after(Duration::ZERO), Some(fixture.now + DAEMON_TIMEOUT));
        assert!(!fixture.link.helper_accepts() && !fixture.link.send_queue.is_empty());
        assert_eq!(fixture.after(DAEMON_TIMEOUT), None);
        assert!(fixture.link.helper_accepts());
        let (_daemon, received) = fixture.take_over(&listener);
        assert_eq!(received[..2], [(FromHelper::Target(None), 0), (FromHelper::Tcp(fixture.link.published.udp[0]), 1)]);
        assert_eq!((received.len(), fixture.link.helper_accepts()), (5003, false));
    }

    #[test]
    fn an_absent_daemon_is_tried_less_and_less_often() {
        let mut fixture = Fixture::new(0);
        let mut backoff = Duration::ZERO;
        for _ in 0..12 {
            backoff = fixture.after(backoff).unwrap() - fixture.now;
        }
        assert_eq!((backoff, fixture.link.helper_accepts()), (MAX_BACKOFF, true));
    }

    #[test]
    fn a_crash_loses_no_client_and_the_next_daemon_gets_the_latest_address() {
        let mut fixture = Fixture::new(0);
        let (listener, target) = (fixture.listen(), Some([10, 0, 0, 7].into()));
        fixture.after(Duration::ZERO);
        let (daemon, _) = fixture.take_over(&listener);
        // The daemon dies with this unread, which resets the connection.
        fixture.link.retarget(target);
        fixture.after(DAEMON_TIMEOUT * 2);
        daemon.send(&"from_the_future", &[]).unwrap();
        daemon.send(&ToHelper::Relay { container_port: 80 }, &[listener.as_fd()]).unwrap();
        drop(daemon);
        assert_eq!(fixture.link.receive(fixture.now).map(|(port, sockets)| (port, sockets.len())), Some((80, 1)));
        assert_eq!(fixture.after(Duration::ZERO), Some(fixture.now + DAEMON_TIMEOUT));
        assert!(!fixture.link.helper_accepts());
        assert_eq!(fixture.take_over(&listener).1[0].0, FromHelper::Target(target));
    }

    #[test]
    fn refusals_are_reported_in_batches() {
        let mut fixture = Fixture::new(0);
        let listener = fixture.listen();
        fixture.after(Duration::ZERO);
        let (daemon, _) = fixture.take_over(&listener);
        for _ in 0..100 {
            fixture.link.count_refused(1);
            fixture.after(Duration::ZERO);
        }
        fixture.after(REPORT_INTERVAL);
        let reports: Vec<FromHelper> = std::iter::from_fn(|| Some(daemon.receive().ok()?.0)).collect();
        assert_eq!(reports, [FromHelper::Refused(1), FromHelper::Refused(99)]);
    }
}
