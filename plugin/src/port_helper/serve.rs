//! The port helper's event loop.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bypassd_forward::bind::Port;
use bypassd_forward::relay::{FIRST_FREE_TOKEN, Relays};
use bypassd_forward::{timeout_until, udp};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::SockFlag;
use socket2::Socket;

use super::link::{Link, Offer};
use super::reload;

const EXIT: u64 = FIRST_FREE_TOKEN;
const LINK: u64 = EXIT + 1;
const RELOAD: u64 = EXIT + 2;
const FIRST_PORT: u64 = EXIT + 3;
const FIRST_CALL: u64 = EXIT + (1 << 32);

/// New clients from one source before the relays get their turn.
const TURN: usize = 32;

/// How long relayed clients get to read what a container wrote just before it ended.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Edge-triggered, so that a client that cannot be accepted does not make the loop spin.
const ARRIVALS: EpollFlags = EpollFlags::EPOLLIN.union(EpollFlags::EPOLLET);

pub struct Server {
    epoll: Epoll,
    exit: File,
    link: Link,
    relays: Relays,
    udp: Option<udp::Forwarder>,
    reload: Option<reload::Listener>,
    calls: HashMap<u64, reload::Call>,
    next_call: u64,
    /// Whether the listeners are in our epoll.
    accepting: bool,
    /// Given up to accept a connection when descriptors have run out.
    spare: Option<OwnedFd>,
}

impl Server {
    /// The thread must be in the container's network namespace.
    pub fn new(
        daemon: PathBuf,
        offer: Offer,
        udp: Vec<Port>,
        reload: Option<reload::Listener>,
        exit: OwnedFd,
    ) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&exit, EpollEvent::new(EpollFlags::EPOLLIN, EXIT))?;
        if let Some(reload) = &reload {
            epoll.add(reload.socket(), EpollEvent::new(ARRIVALS, RELOAD))?;
        }
        let udp = (!udp.is_empty()).then(|| udp::Forwarder::start(udp, offer.target, udp::Limits::default()));
        let now = Instant::now();
        let mut link = Link::new(daemon, LINK, offer, now);
        // The daemon then has the ports on its way before the container starts.
        link.advance(&epoll, now);
        Ok(Self {
            spare: Some(epoll.0.try_clone()?),
            epoll,
            exit: exit.into(),
            link,
            relays: Relays::default(),
            udp: udp.transpose()?,
            reload,
            calls: HashMap::new(),
            next_call: FIRST_CALL,
            accepting: false,
        })
    }

    /// Serves until the container ends.
    pub fn run(mut self) -> io::Result<()> {
        let mut events = [EpollEvent::empty(); 256];
        loop {
            let now = Instant::now();
            let relays = self.relays.advance(now);
            self.link.count_refused(self.relays.take_refused());
            let link = self.link.advance(&self.epoll, now);
            self.follow_acceptor();
            let mut ended = false;
            for event in wait(&self.epoll, &mut events, relays.into_iter().chain(link).min())? {
                match event.data() {
                    ..FIRST_FREE_TOKEN => self.relays.notice(event),
                    EXIT => ended = !matches!(self.exit.read(&mut [0; 64]), Ok(1..)),
                    LINK => self.take_from_daemon(),
                    RELOAD => self.take_calls(),
                    token @ FIRST_PORT..FIRST_CALL => self.take_from_port(token),
                    token => self.serve_call(token),
                }
            }
            if ended {
                return self.finish(&mut events);
            }
        }
    }

    fn follow_acceptor(&mut self) {
        if self.accepting != self.link.helper_accepts() {
            self.accepting = !self.accepting;
            for (port, token) in self.link.offer().tcp.iter().zip(FIRST_PORT..) {
                // One port that epoll has no room for is no reason to close the others.
                let _ = match self.accepting {
                    true => self.epoll.add(&port.socket, EpollEvent::new(ARRIVALS, token)),
                    false => self.epoll.delete(&port.socket),
                };
            }
        }
    }

    fn take_from_daemon(&mut self) {
        let now = Instant::now();
        for _ in 0..TURN {
            let Some((container_port, sockets)) = self.link.receive(now) else { return };
            let mut sockets = sockets.into_iter().map(TcpStream::from);
            match (sockets.next(), sockets.next()) {
                (Some(client), Some(inner)) => self.relays.join(&self.epoll, client, inner),
                (Some(client), None) => self.relay(client, container_port),
                // The kernel has closed the client, as we had no descriptor for it.
                (None, _) => self.link.count_refused(1),
            }
        }
    }

    fn take_from_port(&mut self, token: u64) {
        let index = (token - FIRST_PORT) as usize;
        if !self.link.helper_accepts() {
            return;
        }
        for _ in 0..TURN {
            let port = &self.link.offer().tcp[index];
            match accept(&port.socket, &mut self.spare) {
                // If it took the spare descriptor, the relay finds none for its inner leg, and drops it.
                Some(client) => self.relay(client.into(), port.mapping.container_port),
                None => return self.restore_spare(),
            }
            self.restore_spare();
        }
        // Asks for another event if clients are left.
        let _ = self.epoll.modify(&self.link.offer().tcp[index].socket, &mut EpollEvent::new(ARRIVALS, token));
    }

    /// With no address the client is dropped. Stock Podman would take it to the container's 127.0.0.1.
    fn relay(&mut self, client: TcpStream, container_port: u16) {
        if let Some(target) = self.link.offer().target {
            self.relays.dial(&self.epoll, client, SocketAddr::new(target, container_port));
        }
    }

    fn take_calls(&mut self) {
        while let Some(socket) = self.reload.as_ref().and_then(|reload| accept(reload.socket(), &mut self.spare)) {
            if self.epoll.add(socket.as_fd(), EpollEvent::new(EpollFlags::EPOLLIN, self.next_call)).is_ok() {
                self.calls.insert(self.next_call, reload::Call(socket));
                self.next_call += 1;
            }
        }
        self.restore_spare();
    }

    fn serve_call(&mut self, token: u64) {
        let Some(call) = self.calls.remove(&token) else { return };
        call.serve(|target| {
            self.udp.iter().for_each(|udp| udp.retarget(target));
            self.link.retarget(target);
            self.link.advance(&self.epoll, Instant::now());
        });
        self.restore_spare();
    }

    fn restore_spare(&mut self) {
        if self.spare.is_none() {
            self.spare = self.epoll.0.try_clone().ok();
        }
    }

    fn finish(self, events: &mut [EpollEvent]) -> io::Result<()> {
        let Self { epoll, mut relays, .. } = self;
        // In this order: a restarted container's helper takes the ports first, and then the reload socket's name.
        drop((self.reload, self.calls, self.udp));
        self.link.close();
        epoll.delete(&self.exit)?;
        relays.wind_down();
        let end = Instant::now() + LAST_WORDS;
        loop {
            let now = Instant::now();
            let next = relays.advance(now).map_or(end, |next| next.min(end));
            if relays.is_empty() || now >= end {
                return Ok(());
            }
            wait(&epoll, events, Some(next))?.iter().for_each(|event| relays.notice(event));
        }
    }
}

fn wait<'a>(epoll: &Epoll, events: &'a mut [EpollEvent], until: Option<Instant>) -> io::Result<&'a [EpollEvent]> {
    match epoll.wait(events, timeout_until(until)) {
        Ok(count) => Ok(&events[..count]),
        Err(Errno::EINTR) => Ok(&[]),
        Err(error) => Err(error.into()),
    }
}

fn accept(listener: &Socket, spare: &mut Option<OwnedFd>) -> Option<Socket> {
    loop {
        match listener.accept4((SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC).bits()) {
            Ok((socket, _)) => return Some(socket),
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) if error.raw_os_error() == Some(Errno::EMFILE as i32) && spare.take().is_some() => {}
            Err(_) => return None,
        }
    }
}
