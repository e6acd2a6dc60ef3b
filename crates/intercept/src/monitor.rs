//! `inspect_through`: the plain text crosses a real TCP connection, with the monitor's container in its middle. So the
//! kernel deals with what the monitor drops.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bypassd_core::ports::Transport;
use bypassd_stream::{End, Tcp};
use bypassd_sys::netns::NetNs;
use bypassd_sys::routes::Routes;
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::spares::Spares;
use bypassd_sys::{lock, tcp};
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::oneshot;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::wire;

const CROSSING_TIMEOUT: Duration = Duration::from_secs(5);
/// Podman is asked for the monitor no more often than this.
const SEARCH_INTERVAL: Duration = Duration::from_secs(1);

/// The connections under way, by their client's and their server's address.
type Expected = Mutex<HashMap<[SocketAddr; 2], oneshot::Sender<TcpStream>>>;

struct Attached {
    clients: NetNs,
    spares: Spares,
    routes: Routes,
    /// It owns the listener, and so the servers' namespace.
    _accepting: JoinSet<()>,
}

pub(crate) struct Monitor {
    name: String,
    attached: Mutex<Option<Attached>>,
    expected: Arc<Expected>,
    last_search: tokio::sync::Mutex<Option<Instant>>,
}

async fn accept_all(listener: TcpListener, expected: Arc<Expected>) {
    loop {
        let Ok((stream, client)) = listener.accept().await else {
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        let server = tcp::original_destination(&SockRef::from(&stream));
        let waiting = server.ok().and_then(|server| lock(&expected).remove(&[canonical(client), server]));
        waiting.map(|waiting| waiting.send(stream));
    }
}

/// The network namespace of a running container.
fn namespace_of(name: &str) -> Option<OwnedFd> {
    let mut podman = Command::new("podman");
    let output = podman.args(["container", "inspect", "--format={{.State.Pid}}", name]).stdin(Stdio::null()).output();
    let pid: u32 = String::from_utf8(output.ok()?.stdout).ok()?.trim().parse().ok()?;
    File::open(format!("/proc/{pid}/ns/net")).ok().map(OwnedFd::from)
}

impl Monitor {
    pub(crate) fn new(name: String) -> Self {
        let (attached, expected, last_search) = Default::default();
        Self { name, attached, expected, last_search }
    }

    /// Gives this network namespace the two interfaces. With `only_first`, not if another has them.
    pub(crate) fn attach(&self, namespace: OwnedFd, only_first: bool) -> Result<(), String> {
        let mut attached = lock(&self.attached);
        if only_first && attached.is_some() {
            return Ok(());
        }
        let lay = || -> io::Result<_> {
            let ((clients, listener), mut _accepting) = (wire::lay(&NetNs::new(namespace)?)?, JoinSet::new());
            _accepting.spawn(accept_all(TcpListener::from_std(listener.into())?, Arc::clone(&self.expected)));
            Ok(Attached { routes: clients.enter(Routes::open)?, clients, spares: Spares::default(), _accepting })
        };
        let cure = "run it on any network but the host's";
        *attached =
            Some(lay().map_err(|error| format!("the monitor {} gets no interfaces ({error}); {cure}", self.name))?);
        Ok(())
    }

    pub(crate) fn is_attached(&self) -> bool {
        let mut attached = lock(&self.attached);
        attached.take_if(|attached| !wire::is_intact(&mut attached.routes));
        attached.is_some()
    }

    /// Attaches a monitor that has started before its network, or before this process. The hook brings the others.
    pub(crate) async fn search(&self) -> Result<(), String> {
        let mut last = self.last_search.lock().await;
        if !self.is_attached() && last.is_none_or(|last| last.elapsed() > SEARCH_INTERVAL) {
            let name = self.name.clone();
            let found = spawn_blocking(move || namespace_of(&name)).await.ok().flatten();
            *last = Some(Instant::now());
            found.map_or(Ok(()), |namespace| self.attach(namespace, true))?;
        }
        Ok(())
    }

    async fn connect(&self, socket: socket2::Socket, ends: [SocketAddr; 2]) -> io::Result<[TcpStream; 2]> {
        tcp::make_transparent(&socket, ends[0].is_ipv6()).and_then(|()| socket.set_reuse_address(true))?;
        socket.bind(&ends[0].into())?;
        let (sender, accepted) = oneshot::channel();
        lock(&self.expected).insert(ends, sender);
        let entry = TcpSocket::from_std_stream(socket.into()).connect(ends[1]).await?;
        let exit = accepted.await.map_err(io::Error::other)?;
        entry.set_nodelay(true).and(exit.set_nodelay(true)).map(|()| [entry, exit])
    }

    /// Connects through the monitor, with these addresses. Gives the end on the client's side, and that on the server's.
    pub(crate) async fn cross(&self, ends: [SocketAddr; 2]) -> Result<[End; 2], String> {
        let name = &self.name;
        self.search().await?;
        let take = |found: &mut Attached| found.spares.take(&found.clients, Transport::Tcp, ends[0].is_ipv6());
        let socket = lock(&self.attached).as_mut().map(take);
        let socket = socket.ok_or_else(|| format!("the monitor {name} is not running; start that container"))?;
        let crossed = timeout(CROSSING_TIMEOUT, async { self.connect(socket?, ends).await }).await;
        lock(&self.expected).remove(&ends);
        let streams = crossed.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
            format!(
                "the monitor {name} has not let it through ({error}); it must pass frames between inspect0 and inspect1"
            )
        })?;
        Ok(streams.map(|stream| Tcp::new(&stream.into(), Vec::new()).into()))
    }
}
