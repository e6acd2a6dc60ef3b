//! The port helper's event loop, which serves the daemon, relayed clients and Podman until the container exits.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bypassd_core::policy::Reason;
use bypassd_core::ports::{PublishedPort, Transport};
use bypassd_forward::bind::{self, Port};
use bypassd_forward::dial::{Client, Container, Origin, Screen};
use bypassd_forward::{FIRST_FREE_TOKEN, Service, Tally};
use bypassd_ipc::Paths;
use bypassd_ipc::client_rules::ClientRules;
use bypassd_ipc::files::listen_at;
use bypassd_ipc::protocol::{Channel, Ends, FromHelper, HelperAnswer, HelperRequest, Site, ToHelper};
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::{lock, tcp};
use socket2::{Domain, SockRef, Socket, Type};

use super::link::{Link, Outgoing};
use super::saved::Saved;
use super::{ports, reload};

const EXIT: u64 = FIRST_FREE_TOKEN;
const LINK: u64 = EXIT + 1;
const NEWS: u64 = EXIT + 2;
const ADDRESSES: u64 = EXIT + 3;
const RELOAD: u64 = EXIT + 4;
const CONTROL: u64 = EXIT + 5;
const FIRST_CALLER: u64 = EXIT + 6;

/// How many of the daemon's messages are taken before the open connections are served again.
const MAX_BATCH: usize = 32;
/// How often routing rules that are no longer wanted are looked at, while connections still use them.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Server {
    service: Service,
    container: Arc<Mutex<Container>>,
    screen: Arc<Mutex<Screen>>,
    paths: Paths,
    owner: String,
    tally: Arc<Tally>,
    link: Link,
    saved: Saved,
    saved_path: PathBuf,
    /// Podman's pipe or a pidfd. Either turns readable, with nothing to read, when the container ends.
    exit: File,
    reload: Option<reload::Listener>,
    control: Option<(Socket, PathBuf)>,
    /// Connections whose request is yet to come, each with the token of its listener.
    callers: HashMap<u64, (Socket, u64)>,
    next_token: u64,
    next_sweep: Option<Instant>,
}

fn announcement(port: &Port) -> Outgoing {
    match port.published.transport {
        Transport::Tcp => (FromHelper::Tcp(port.published.mapping), Some(Arc::clone(&port.socket))),
        Transport::Udp => (FromHelper::Udp(port.published.mapping), None),
    }
}

impl Server {
    /// `netns` is the container's. The calling thread must be in the host's.
    pub(crate) fn new(
        paths: Paths,
        site: Site,
        saved: Saved,
        ports: Vec<Port>,
        [netns, exit]: [OwnedFd; 2],
    ) -> io::Result<Self> {
        let (owner, tally) = (site.owner.clone(), Tally::new()?);
        let container = Arc::new(Mutex::new(Container::open(site, netns, saved.target)?));
        let screen = Screen::new(container.clone(), Arc::clone(&tally), ClientRules::policies(&paths, &owner));
        let screen = Arc::new(Mutex::new(screen));
        let service = Service::new(screen.clone(), Arc::clone(&tally))?;
        let reload =
            saved.reload_dir.as_ref().map(|directory| reload::Listener::open(directory, &owner)).transpose()?;
        // A full runtime directory must not keep a container from starting.
        let path = paths.helper_socket(&owner);
        let control = listen_at(&path, Type::SEQPACKET.nonblocking()).ok().map(|socket| (socket, path));
        service.watch(&exit, EXIT).and_then(|()| service.watch(&*tally, NEWS))?;
        service.watch(lock(&container).events(), ADDRESSES)?;
        reload.iter().try_for_each(|reload| service.watch(reload.socket(), RELOAD))?;
        control.iter().try_for_each(|control| service.watch(&control.0, CONTROL))?;
        let mut server = Self {
            saved_path: paths.saved_ports(&owner),
            saved,
            link: Link::new(paths.podman_socket(), LINK, owner.clone(), Arc::clone(&tally), Instant::now()),
            exit: exit.into(),
            callers: HashMap::new(),
            next_token: FIRST_CALLER,
            next_sweep: None,
            service,
            container,
            screen,
            paths,
            owner,
            tally,
            reload,
            control,
        };
        server.saved.ports = ports.iter().map(|port| port.published).collect();
        let _ = server.saved.save(&server.saved_path);
        ports.into_iter().try_for_each(|port| server.service.open(port))?;
        // Send the ports to the daemon now, before the container starts.
        server.advance_link();
        server.refresh();
        Ok(server)
    }

    /// Serves until the container ends.
    pub(crate) fn run(mut self) -> io::Result<()> {
        loop {
            if self.next_sweep.take_if(|due| *due <= Instant::now()).is_some() {
                self.sweep();
            }
            let deadline = self.advance_link().into_iter().chain(self.next_sweep).min();
            for token in self.service.turn(deadline)? {
                match token {
                    EXIT if !matches!(self.exit.read(&mut [0; 64]), Ok(1..)) => return self.finish(),
                    LINK => self.read_link(),
                    EXIT | NEWS => {}
                    ADDRESSES => self.refresh(),
                    RELOAD | CONTROL => self.accept_callers(token),
                    caller => self.serve_caller(caller),
                }
            }
        }
    }

    fn advance_link(&mut self) -> Option<Instant> {
        let (service, saved) = (&self.service, &self.saved);
        let all = || {
            let udp = saved.ports.iter().filter(|port| port.transport == Transport::Udp);
            service.listeners().map(announcement).chain(udp.map(|port| (FromHelper::Udp(port.mapping), None))).collect()
        };
        let deadline = self.link.advance(service.epoll(), Instant::now(), all);
        self.service.set_accepts_on_host(self.link.helper_accepts());
        deadline
    }

    /// Follows a change to the container's networks.
    fn refresh(&mut self) {
        if !lock(&self.container).refresh() {
            return;
        }
        self.service.forget_udp_clients();
        self.service.close(|port| port.for_containers);
        self.open_for_containers(&self.saved.ports.clone());
    }

    fn open_for_containers(&mut self, ports: &[PublishedPort]) {
        let opened = lock(&self.container).open_for_containers(ports);
        opened.into_iter().for_each(|port| drop(self.service.open(port)));
    }

    fn sweep(&mut self) {
        self.next_sweep = lock(&self.container).sweep(&self.saved.ports).then(|| Instant::now() + SWEEP_INTERVAL);
    }

    fn read_link(&mut self) {
        for _ in 0..MAX_BATCH {
            let Some((message, fds)) = self.link.receive(Instant::now()) else { return };
            match message {
                ToHelper::Relay { container_port, ends, reason } => self.relay(fds, container_port, ends, reason),
                ToHelper::Reopened { position, cookie } => self.replace_listener(position, cookie, fds),
                ToHelper::Log(logs) => self.tally.set_logging(logs),
                ToHelper::Taken => {}
            }
        }
    }

    fn relay(&mut self, fds: Vec<OwnedFd>, port: u16, ends: Option<Ends>, reason: Option<Reason>) {
        let mut sockets = fds.into_iter().map(TcpStream::from);
        // The kernel has closed the client if we had no descriptor for it.
        let Some(socket) = sockets.next() else { return self.tally.refuse() };
        if let Some(inner) = sockets.next() {
            return self.service.join(socket, inner);
        }
        let real = tcp::peer(&socket, SockRef::from(&socket).domain().is_ok_and(|domain| domain == Domain::IPV6));
        let (peer, origin) = match ends {
            None => (real, Origin::HostPort),
            Some(Ends { peer: None, local }) => (real, Origin::Neighbour(local)),
            Some(Ends { peer, local }) => (peer, Origin::Node(local)),
        };
        let (Some(peer), reason) = (peer.map(canonical), reason.unwrap_or(Reason::Unsupervised)) else { return };
        let transport = Transport::Tcp;
        self.service
            .relay(socket, &Client { transport, peer, origin, port, reason, is_counted: true, keeps_port: true });
        // The port may be one that is not published.
        if ends.is_some() {
            self.next_sweep.get_or_insert(Instant::now() + SWEEP_INTERVAL);
        }
    }

    /// The port may have been unpublished since, and then the new listeners just close.
    fn replace_listener(&mut self, position: usize, cookie: Option<u64>, listeners: Vec<OwnedFd>) {
        let cookie_of = |port: &Port| tcp::cookie(&*port.socket).ok();
        let cookie = cookie.or_else(|| self.service.listeners().nth(position).and_then(cookie_of));
        for old in self.service.take_listeners(|port| !listeners.is_empty() && cookie_of(port) == cookie) {
            for listener in listeners.iter().flat_map(OwnedFd::try_clone) {
                let _ = self.service.open(Port { socket: Arc::new(listener.into()), ..old.clone() });
            }
        }
    }

    fn accept_callers(&mut self, kind: u64) {
        let listener = match kind {
            RELOAD => self.reload.as_ref().map(reload::Listener::socket),
            _ => self.control.as_ref().map(|control| &control.0),
        };
        while let Some(socket) = listener.and_then(|listener| self.service.accept(listener)) {
            if self.service.watch(&socket, self.next_token).is_ok() {
                self.callers.insert(self.next_token, (socket, kind));
                self.next_token += 1;
            }
        }
    }

    fn serve_caller(&mut self, token: u64) {
        match self.callers.remove(&token) {
            Some((podman, RELOAD)) => reload::serve(&podman, |target| {
                self.saved.target = target;
                let _ = self.saved.save(&self.saved_path);
                lock(&self.container).retarget(target);
                self.refresh();
            }),
            Some((daemon, _)) => {
                let channel = Channel::from(OwnedFd::from(daemon));
                if let Ok((request, _)) = channel.receive() {
                    let _ = channel.send_large(&self.answer(request).unwrap_or_else(HelperAnswer::Error));
                }
            }
            None => {}
        }
    }

    fn answer(&mut self, request: HelperRequest) -> Result<HelperAnswer, String> {
        Ok(match request {
            HelperRequest::Publish(mappings) => HelperAnswer::Ports(self.publish(&mappings)?),
            HelperRequest::Unpublish(selectors) => HelperAnswer::Ports(self.unpublish(&selectors)?),
            HelperRequest::Flows => HelperAnswer::Flows(self.service.flows()),
            HelperRequest::Bytes => HelperAnswer::Bytes(self.service.bytes()),
            HelperRequest::ReloadRules => {
                let policies = ClientRules::policies(&self.paths, &self.owner);
                lock(&self.screen).set_policies(policies);
                HelperAnswer::Flows(self.service.flows())
            }
            HelperRequest::Reset(ids) => {
                self.service.reset(&ids.into_iter().collect());
                HelperAnswer::Ready
            }
        })
    }

    /// A list that cannot be saved is not taken.
    fn set_ports(&mut self, ports: Vec<PublishedPort>) -> Result<(), String> {
        let before = std::mem::replace(&mut self.saved.ports, ports);
        self.saved.save(&self.saved_path).map_err(|error| {
            self.saved.ports = before;
            format!("cannot write {}: {error}; see that its directory has room", self.saved_path.display())
        })
    }

    fn publish(&mut self, mappings: &[String]) -> Result<Vec<PublishedPort>, String> {
        let opened =
            bind::open(&ports::to_open(&self.saved.ports, mappings)?, false).map_err(|error| error.to_string())?;
        let new: Vec<_> = opened.iter().map(|port| port.published).collect();
        let announcements: Vec<_> = opened.iter().map(announcement).collect();
        let served = opened.into_iter().try_for_each(|port| self.service.open(port)).map_err(|error| error.to_string());
        if let Err(error) = served.and_then(|()| self.set_ports([&self.saved.ports[..], &new].concat())) {
            let new: HashSet<_> = new.into_iter().collect();
            self.service.close(|port| new.contains(&port.published));
            return Err(error);
        }
        self.open_for_containers(&new);
        self.link.announce(announcements);
        Ok(new)
    }

    fn unpublish(&mut self, selectors: &[String]) -> Result<Vec<PublishedPort>, String> {
        let unwanted = ports::to_close(&self.saved.ports, selectors)?;
        let is_shared = |port: &&Port| unwanted.contains(&port.published) && port.socket.reuse_port().unwrap_or(false);
        if let Some(Port { published, .. }) = self.service.listeners().find(is_shared) {
            return Err(format!(
                "under accept=direct the server itself holds {published}; start the container without that port"
            ));
        }
        let (closed, kept): (Vec<_>, _) = self.saved.ports.iter().partition(|port| unwanted.contains(port));
        self.set_ports(kept)?;
        self.service.close(|port| unwanted.contains(&port.published));
        self.link.announce(closed.iter().map(|&port| (FromHelper::Closed(port), None)).collect());
        self.sweep();
        Ok(closed)
    }

    fn finish(self) -> io::Result<()> {
        // Remove the files before freeing the ports: a restarted container's helper binds the ports, and then makes
        // files of the same names.
        self.control
            .iter()
            .map(|control| &control.1)
            .chain([&self.saved_path])
            .for_each(|path| drop(fs::remove_file(path)));
        drop((self.reload, self.control, self.callers, self.link));
        let finished = self.service.finish();
        lock(&self.container).sweep(&[]);
        finished
    }
}
