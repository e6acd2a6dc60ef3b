//! The port helper's connection to the daemon, which may crash, restart or be absent. Nothing here ever blocks.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_forward::Tally;
use bypassd_ipc::protocol::{Channel, FromHelper, Request, ToHelper};
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use socket2::Socket;

/// How long clients wait in the backlog for a daemon before we relay them.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(2);

/// The time between two attempts to connect doubles from the first of these to the second.
const MIN_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

const REPORT_INTERVAL: Duration = Duration::from_millis(250);

/// Who accepts on the TCP ports.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Acceptor {
    Daemon,
    NobodyUntil(Instant),
    Helper,
}

/// A message, with the listener to attach, if any.
pub(crate) type Outgoing = (FromHelper, Option<Arc<Socket>>);

pub(crate) struct Link {
    path: PathBuf,
    token: u64,
    owner: String,
    tally: Arc<Tally>,
    channel: Option<Channel>,
    send_queue: VecDeque<Outgoing>,
    /// Whether the channel is registered for `EPOLLOUT`.
    wants_writable: bool,
    acceptor: Acceptor,
    next_attempt: Instant,
    backoff: Duration,
    next_report: Instant,
}

impl Link {
    pub(crate) fn new(path: PathBuf, token: u64, owner: String, tally: Arc<Tally>, now: Instant) -> Self {
        Self {
            path,
            token,
            owner,
            tally,
            channel: None,
            send_queue: VecDeque::new(),
            wants_writable: false,
            acceptor: Acceptor::NobodyUntil(now + DAEMON_TIMEOUT),
            next_attempt: now,
            backoff: MIN_BACKOFF,
            next_report: now,
        }
    }

    pub(crate) fn helper_accepts(&self) -> bool {
        self.acceptor == Acceptor::Helper
    }

    /// Tells the daemon of ports that have opened or closed.
    pub(crate) fn announce(&mut self, changes: Vec<Outgoing>) {
        self.send_queue.extend(changes.into_iter().chain([(FromHelper::Ready, None)]));
    }

    /// The daemon's next message, with the sockets that came with it.
    pub(crate) fn receive(&mut self, now: Instant) -> Option<(ToHelper, Vec<OwnedFd>)> {
        loop {
            match self.channel.as_ref()?.receive() {
                Ok((ToHelper::Taken, _)) => {
                    (self.acceptor, self.backoff) = (Acceptor::Daemon, MIN_BACKOFF);
                    self.next_attempt = now + MIN_BACKOFF;
                }
                Ok(received) => return Some(received),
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

    /// Connects, sends and gives up waiting, as each is due. A new daemon is told of `all` ports. Returns when to call
    /// again if no event comes first.
    pub(crate) fn advance(
        &mut self,
        epoll: &Epoll,
        now: Instant,
        all: impl FnOnce() -> Vec<Outgoing>,
    ) -> Option<Instant> {
        if self.channel.is_none() && self.next_attempt <= now {
            self.next_attempt = now + self.backoff;
            self.backoff = MAX_BACKOFF.min(self.backoff * 2);
            self.channel = self.connect(epoll).ok();
            self.send_queue.clear();
            self.announce(self.channel.as_ref().map(|_| all()).unwrap_or_default());
        }
        if self.has_report() && self.next_report <= now {
            self.send_queue.extend(self.tally.take_news().into_iter().map(|news| (news, None)));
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

    fn has_report(&self) -> bool {
        self.acceptor == Acceptor::Daemon && self.send_queue.is_empty() && self.tally.has_news()
    }

    fn connect(&mut self, epoll: &Epoll) -> io::Result<Channel> {
        let channel = Channel::connect(&self.path)?;
        channel.send(&Request::Publish { owner: self.owner.clone() }, &[])?;
        epoll.add(&channel, EpollEvent::new(EpollFlags::EPOLLIN, self.token))?;
        self.wants_writable = false;
        Ok(channel)
    }

    fn flush(&mut self, epoll: &Epoll) {
        let Some(channel) = &self.channel else { return self.send_queue.clear() };
        while let Some((message, listener)) = self.send_queue.front() {
            match channel.send(message, listener.as_ref().map(|listener| listener.as_fd()).as_slice()) {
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
    use bypassd_core::ports::Mapping;
    use bypassd_ipc::files::listen_at;
    use nix::sys::epoll::EpollCreateFlags;
    use socket2::Type;
    use tempfile::TempDir;

    use super::*;

    /// A link on a clock that the test moves.
    struct Fixture {
        link: Link,
        epoll: Epoll,
        now: Instant,
        ports: Vec<Outgoing>,
        _directory: TempDir,
    }

    impl Fixture {
        fn new(udp_ports: usize) -> Self {
            let (directory, now) = (TempDir::new().unwrap(), Instant::now());
            let mapping = Mapping { host: ([127, 0, 0, 1], 0).into(), container_port: 80 };
            let mut ports =
                vec![(FromHelper::Tcp(mapping), Some(Arc::new(bypassd_sys::tcp::tcp_socket(false).unwrap())))];
            ports.resize(1 + udp_ports, (FromHelper::Udp(mapping), None));
            let link = Link::new(directory.path().join("daemon"), 0, "box".into(), Tally::new().unwrap(), now);
            Self { link, epoll: Epoll::new(EpollCreateFlags::empty()).unwrap(), now, ports, _directory: directory }
        }

        fn listen(&self) -> Socket {
            listen_at(&self.link.path, Type::SEQPACKET.nonblocking()).unwrap()
        }

        fn after(&mut self, time: Duration) -> Option<Instant> {
            self.now += time;
            assert!(self.link.receive(self.now).is_none());
            self.link.advance(&self.epoll, self.now, || self.ports.clone())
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
        assert_eq!(received[..2], [(fixture.ports[0].0.clone(), 1), (fixture.ports[1].0.clone(), 0)]);
        assert_eq!((received.len(), fixture.link.helper_accepts()), (5002, false));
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
    fn a_crash_loses_no_client_and_the_next_daemon_gets_the_latest_ports() {
        let mut fixture = Fixture::new(0);
        let listener = fixture.listen();
        fixture.after(Duration::ZERO);
        let (daemon, _) = fixture.take_over(&listener);
        // The daemon dies with this unread, which resets the connection.
        fixture.link.announce(std::mem::take(&mut fixture.ports));
        fixture.after(DAEMON_TIMEOUT * 2);
        daemon.send(&"from_the_future", &[]).unwrap();
        let client = ToHelper::Relay { container_port: 80, ends: None, reason: None };
        daemon.send(&client, &[listener.as_fd()]).unwrap();
        drop(daemon);
        assert_eq!(
            fixture.link.receive(fixture.now).map(|(message, sockets)| (message, sockets.len())),
            Some((client, 1))
        );
        assert_eq!(fixture.after(Duration::ZERO), Some(fixture.now + DAEMON_TIMEOUT));
        assert!(!fixture.link.helper_accepts());
        assert_eq!(fixture.take_over(&listener).1, [(FromHelper::Ready, 0)]);
    }

    #[test]
    fn refusals_are_reported_in_batches() {
        let mut fixture = Fixture::new(0);
        let listener = fixture.listen();
        fixture.after(Duration::ZERO);
        let (daemon, _) = fixture.take_over(&listener);
        for _ in 0..100 {
            fixture.link.tally.refuse();
            fixture.after(Duration::ZERO);
        }
        fixture.after(REPORT_INTERVAL);
        let reports: Vec<FromHelper> = std::iter::from_fn(|| Some(daemon.receive().ok()?.0)).collect();
        assert_eq!(reports, [FromHelper::Refused(1), FromHelper::Refused(99)]);
    }
}
