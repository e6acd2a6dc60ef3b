//! The port helper's event loop, which serves the daemon, relayed clients and Podman until the container exits.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bypassd_forward::bind::Port;
use bypassd_forward::relay::{FIRST_FREE_TOKEN, Relays};
use bypassd_forward::{udp, wait};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::SockFlag;
use socket2::Socket;

use super::link::{Link, Published};
use super::reload;

const EXIT: u64 = FIRST_FREE_TOKEN;
const LINK: u64 = EXIT + 1;
const RELOAD: u64 = EXIT + 2;
const FIRST_PORT: u64 = EXIT + 3;
const FIRST_RELOAD_CLIENT: u64 = EXIT + (1 << 32);

/// How many new clients are taken from one source before the open connections are served again.
const MAX_BATCH: usize = 32;

/// How long relayed clients get to read what a container wrote just before it ended.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Edge-triggered, so that a client that cannot be accepted does not make the loop spin.
const ACCEPT_EVENTS: EpollFlags = EpollFlags::EPOLLIN.union(EpollFlags::EPOLLET);

pub(crate) struct Server {
    epoll: Epoll,
    exit: File,
    link: Link,
    relays: Relays,
    udp: Option<udp::Forwarder>,
    reload: Option<reload::Listener>,
    reload_clients: HashMap<u64, Socket>,
    next_reload_token: u64,
    /// Whether the listeners are in our epoll.
    accepting: bool,
    /// A descriptor that is closed to accept a connection when all others are in use.
    spare: Option<OwnedFd>,
}

impl Server {
    /// The thread must be in the container's network namespace.
    pub(crate) fn new(
        daemon: PathBuf,
        published: Published,
        udp: Vec<Port>,
        reload: Option<reload::Listener>,
        exit: OwnedFd,
    ) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&exit, EpollEvent::new(EpollFlags::EPOLLIN, EXIT))?;
        if let Some(reload) = &reload {
            epoll.add(reload.socket(), EpollEvent::new(ACCEPT_EVENTS, RELOAD))?;
        }
        let udp = (!udp.is_empty()).then(|| udp::Forwarder::start(udp, published.target, udp::Limits::default()));
        let now = Instant::now();
        let mut link = Link::new(daemon, LINK, published, now);
        // Send the ports to the daemon now, before the container starts.
        link.advance(&epoll, now);
        Ok(Self {
            spare: Some(epoll.0.try_clone()?),
            epoll,
            exit: exit.into(),
            link,
            relays: Relays::default(),
            udp: udp.transpose()?,
            reload,
            reload_clients: HashMap::new(),
            next_reload_token: FIRST_RELOAD_CLIENT,
            accepting: false,
        })
    }

    /// Serves until the container ends.
    pub(crate) fn run(mut self) -> io::Result<()> {
        let mut events = [EpollEvent::empty(); 256];
        loop {
            let now = Instant::now();
            let relays = self.relays.advance(now);
            self.link.count_refused(self.relays.take_refused());
            let link = self.link.advance(&self.epoll, now);
            self.update_listeners();
            let mut ended = false;
            for event in wait(&self.epoll, &mut events, relays.into_iter().chain(link).min())? {
                match event.data() {
                    ..FIRST_FREE_TOKEN => self.relays.on_event(event),
                    EXIT => ended = !matches!(self.exit.read(&mut [0; 64]), Ok(1..)),
                    LINK => self.receive_clients(),
                    RELOAD => self.accept_reload_clients(),
                    token @ FIRST_PORT..FIRST_RELOAD_CLIENT => self.accept_clients(token),
                    token => self.serve_reload_client(token),
                }
            }
            if ended {
                return self.finish(&mut events);
            }
        }
    }

    fn update_listeners(&mut self) {
        if self.accepting != self.link.helper_accepts() {
            self.accepting = !self.accepting;
            for (port, token) in self.link.published().tcp.iter().zip(FIRST_PORT..) {
                // If epoll refuses one port, the others must go on working.
                let _ = match self.accepting {
                    true => self.epoll.add(&port.socket, EpollEvent::new(ACCEPT_EVENTS, token)),
                    false => self.epoll.delete(&port.socket),
                };
            }
        }
    }

    fn receive_clients(&mut self) {
        let now = Instant::now();
        for _ in 0..MAX_BATCH {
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

    fn accept_clients(&mut self, token: u64) {
        let index = (token - FIRST_PORT) as usize;
        if !self.link.helper_accepts() {
            return;
        }
        for _ in 0..MAX_BATCH {
            let port = &self.link.published().tcp[index];
            match accept(&port.socket, &mut self.spare) {
                // If the client took the spare descriptor, the relay has none to connect with, and drops the client.
                Some(client) => self.relay(client.into(), port.mapping.container_port),
                None => return self.restore_spare(),
            }
            self.restore_spare();
        }
        // Asks for another event if clients are left.
        let _ = self.epoll.modify(&self.link.published().tcp[index].socket, &mut EpollEvent::new(ACCEPT_EVENTS, token));
    }

    /// Drops the client if the container has no address. Stock Podman would take it to the container's 127.0.0.1.
    fn relay(&mut self, client: TcpStream, container_port: u16) {
        if let Some(target) = self.link.published().target {
            self.relays.connect(&self.epoll, client, SocketAddr::new(target, container_port));
        }
    }

    fn accept_reload_clients(&mut self) {
        while let Some(socket) = self.reload.as_ref().and_then(|reload| accept(reload.socket(), &mut self.spare)) {
            if self.epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, self.next_reload_token)).is_ok() {
                self.reload_clients.insert(self.next_reload_token, socket);
                self.next_reload_token += 1;
            }
        }
        self.restore_spare();
    }

    fn serve_reload_client(&mut self, token: u64) {
        let Some(client) = self.reload_clients.remove(&token) else { return };
        reload::serve(&client, |target| {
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
        // Remove the reload socket before freeing the ports: a restarted container's helper binds the ports, and then
        // makes a socket of the same name.
        drop((self.reload, self.reload_clients, self.udp));
        self.link.close();
        epoll.delete(&self.exit)?;
        relays.prepare_exit();
        let end = Instant::now() + DRAIN_TIMEOUT;
        loop {
            let now = Instant::now();
            let next = relays.advance(now).map_or(end, |next| next.min(end));
            if relays.is_empty() || now >= end {
                return Ok(());
            }
            wait(&epoll, events, Some(next))?.iter().for_each(|event| relays.on_event(event));
        }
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
