//! A set of open ports with their clients. The caller runs its loop, and may add sources of its own to that.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_core::policy::Reason;
use bypassd_core::ports::Transport;
use bypassd_ipc::protocol::Flow;
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::{lock, tcp};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use socket2::Socket;

use crate::bind::Port;
use crate::dial::{Client, Origin, SharedDial};
use crate::relay::Relays;
use crate::tally::{Tally, Tracked};
use crate::{udp, wait};

/// Epoll tokens from here up are the caller's. Below these come the listeners', and then the relay's.
pub const FIRST_FREE_TOKEN: u64 = 1 << 63;
const FIRST_LISTENER: u64 = 1 << 62;
/// How many new clients are taken from one listener before the open connections are served again.
const MAX_BATCH: usize = 32;
/// How long relayed clients get to read what a container wrote just before it ended.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// Edge-triggered, so that a client that cannot be accepted does not make the loop spin.
const ACCEPT_EVENTS: EpollFlags = EpollFlags::EPOLLIN.union(EpollFlags::EPOLLET);

pub struct Service {
    epoll: Epoll,
    dial: SharedDial,
    tally: Arc<Tally>,
    relays: Relays,
    udp: Option<udp::Forwarder>,
    /// By epoll token.
    listeners: BTreeMap<u64, Port>,
    next_token: u64,
    /// Whether it accepts on the host's TCP ports, which is otherwise the daemon's work.
    accepts_on_host: bool,
    /// A descriptor that is closed to accept a connection when all others are in use.
    spare: Option<OwnedFd>,
}

impl Service {
    pub fn new(dial: SharedDial, tally: Arc<Tally>) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let (spare, relays) = (Some(epoll.0.try_clone()?), Relays::new(Arc::clone(&tally)));
        let (udp, listeners, accepts_on_host) = Default::default();
        Ok(Self { epoll, dial, tally, relays, udp, listeners, next_token: FIRST_LISTENER, accepts_on_host, spare })
    }

    pub fn epoll(&self) -> &Epoll {
        &self.epoll
    }

    /// Has [`Self::turn`] give this token whenever there is more to read.
    pub fn watch(&self, source: impl AsFd, token: u64) -> io::Result<()> {
        Ok(self.epoll.add(source, EpollEvent::new(ACCEPT_EVENTS, token))?)
    }

    pub fn open(&mut self, port: Port) -> io::Result<()> {
        if port.published.transport == Transport::Udp {
            let start =
                || udp::Forwarder::start(Arc::clone(&self.dial), Arc::clone(&self.tally), udp::Limits::default());
            let running = self.udp.take().map_or_else(start, Ok)?;
            return self.udp.insert(running).open(port);
        }
        if port.for_containers || self.accepts_on_host {
            self.watch(&*port.socket, self.next_token)?;
        }
        self.listeners.insert(self.next_token, port);
        self.next_token += 1;
        Ok(())
    }

    /// Closes ports, and ends their UDP flows. A listener is shut down, since the daemon may be slow to close its copy.
    pub fn close(&mut self, unwanted: impl Fn(&Port) -> bool) {
        self.udp.iter().for_each(|udp| udp.close(&unwanted));
        self.take_listeners(unwanted).into_iter().for_each(|port| drop(port.socket.shutdown(Shutdown::Both)));
    }

    pub fn take_listeners(&mut self, wanted: impl Fn(&Port) -> bool) -> Vec<Port> {
        let tokens: Vec<_> = self.listeners.iter().filter(|(_, port)| wanted(port)).map(|(&token, _)| token).collect();
        let taken = tokens.iter().filter_map(|token| self.listeners.remove(token));
        taken.inspect(|port| _ = self.epoll.delete(&*port.socket)).collect()
    }

    /// The host's TCP ports.
    pub fn listeners(&self) -> impl Iterator<Item = &Port> {
        self.listeners.values().filter(|port| !port.for_containers)
    }

    pub fn set_accepts_on_host(&mut self, accepts: bool) {
        if std::mem::replace(&mut self.accepts_on_host, accepts) != accepts {
            for (&token, port) in self.listeners.iter().filter(|(_, port)| !port.for_containers) {
                // If epoll refuses one port, the others must go on working.
                let _ =
                    if accepts { self.watch(&*port.socket, token) } else { Ok(_ = self.epoll.delete(&*port.socket)) };
            }
        }
    }

    /// Forgets all UDP clients. Each gets a new socket with its next datagram.
    pub fn forget_udp_clients(&self) {
        self.udp.iter().for_each(|udp| udp.forget_clients(|_| true));
    }

    /// Ends the flows with these IDs.
    pub fn reset(&mut self, ids: &BTreeSet<u64>) {
        let unwanted = |tracked: &Tracked| ids.contains(&tracked.flow.id);
        self.udp.iter().for_each(|udp| udp.forget_clients(unwanted));
        self.relays.reset(unwanted);
    }

    pub fn relay(&mut self, socket: TcpStream, client: &Client) {
        self.relays.connect(&self.epoll, socket, client, || lock(&self.dial).dial(client));
    }

    /// Joins a client to a connection to its server that is already made.
    pub fn join(&mut self, client: TcpStream, server: TcpStream) {
        self.relays.join(&self.epoll, client, server);
    }

    /// Shows `each` every open flow, and then calls `last` before any can end.
    fn visit<T>(&self, mut each: impl FnMut(&Tracked), last: impl FnOnce() -> T) -> T {
        self.relays.flows().for_each(&mut each);
        match &self.udp {
            Some(udp) => udp.visit(each, last),
            None => last(),
        }
    }

    pub fn flows(&self) -> Vec<Flow> {
        let mut flows = Vec::new();
        self.visit(|tracked| flows.push(tracked.flow.clone()), || ());
        flows
    }

    /// What servers have sent and received so far, without what has crossed a bridge.
    pub fn bytes(&self) -> [u64; 2] {
        let mut open = [0; 2];
        let ended = self.visit(|tracked| tracked.add_to(&mut open), || self.tally.bytes());
        [0, 1].map(|index| open[index] + ended[index])
    }

    /// With no descriptor free, a waiting connection is accepted on the spare one and dropped, so that it does not hang.
    pub fn accept(&mut self, listener: &Socket) -> Option<Socket> {
        loop {
            self.spare = self.spare.take().or_else(|| self.epoll.0.try_clone().ok());
            match listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
                Ok((socket, _)) => return Some(socket),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) && self.spare.take().is_some() => {
                    let was_waiting = listener.accept().is_ok();
                    self.spare = self.epoll.0.try_clone().ok();
                    was_waiting.then(|| self.tally.refuse())?;
                }
                Err(_) => return None,
            }
        }
    }

    fn accept_clients(&mut self, token: u64) {
        let is_ours = |port: &&Port| port.for_containers || self.accepts_on_host;
        let Some(port) = self.listeners.get(&token).filter(is_ours).cloned() else { return };
        for _ in 0..MAX_BATCH {
            let Some(socket) = self.accept(&port.socket) else { return };
            let ipv6 = socket.domain().is_ok_and(|domain| domain == socket2::Domain::IPV6);
            let Some(peer) = tcp::peer(&socket, ipv6).map(canonical) else { continue };
            let (origin, reason) = match port.for_containers {
                true => (Origin::Bridge(tcp::arrival_interface(&socket, ipv6).unwrap_or(0)), Reason::LocalClient),
                false => (Origin::HostPort, Reason::Restart),
            };
            let port = port.published.mapping.container_port;
            let client =
                Client { transport: Transport::Tcp, peer, origin, port, reason, is_counted: false, keeps_port: true };
            self.relay(socket.into(), &client);
        }
        // Asks for another event if clients are left.
        let _ = self.epoll.modify(&*port.socket, &mut EpollEvent::new(ACCEPT_EVENTS, token));
    }

    /// Moves data, and waits for events until the deadline. Gives the tokens of those that are the caller's.
    pub fn turn(&mut self, until: Option<Instant>) -> io::Result<Vec<u64>> {
        let (mut events, mut others) = ([EpollEvent::empty(); 256], Vec::new());
        let next = self.relays.advance(Instant::now()).into_iter().chain(until).min();
        for event in wait(&self.epoll, &mut events, next)? {
            match event.data() {
                ..FIRST_LISTENER => self.relays.on_event(event),
                token @ FIRST_LISTENER..FIRST_FREE_TOKEN => self.accept_clients(token),
                token => others.push(token),
            }
        }
        Ok(others)
    }

    /// Closes all ports, and returns once the relayed clients have had time to read the rest of their data.
    pub fn finish(mut self) -> io::Result<()> {
        self.close(|_| true);
        self.relays.prepare_exit();
        let end = Instant::now() + DRAIN_TIMEOUT;
        let mut events = [EpollEvent::empty(); 256];
        loop {
            let next = self.relays.advance(Instant::now()).map_or(end, |next| next.min(end));
            if self.relays.is_empty() || Instant::now() >= end {
                return Ok(());
            }
            wait(&self.epoll, &mut events, Some(next))?.iter().for_each(|event| self.relays.on_event(event));
        }
    }
}
