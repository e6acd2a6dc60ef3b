//! The interceptor's process: its start, the daemon's orders, and its end.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io};

use bypassd_core::record::Network;
use bypassd_ipc::files::listen_at;
use bypassd_ipc::protocol::intercept::{Job, News, Order, Start};
use bypassd_ipc::protocol::{Channel, HelperAnswer};
use bypassd_sys::{lock, reactor};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Socket, Type};
use tokio::io::Interest;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::capture::Captures;
use crate::connection::Connection;
use crate::monitor::Monitor;
use crate::tls::Opener;
use crate::{daemon, secrets};

const IDLE: Duration = Duration::from_secs(30);
/// For each container or pod.
const MAX_CONNECTIONS: usize = 16_384;

pub(crate) struct Service {
    network: Network,
    opener: Mutex<Option<Arc<Opener>>>,
    pub(crate) captures: Captures,
    pub(crate) monitor: Option<Monitor>,
    /// By their owner and their ID.
    connections: Mutex<HashMap<String, HashMap<u64, Arc<Connection>>>>,
}

impl Service {
    /// A failure is not kept, so that the next connection finds a corrected `inspect_trust`.
    pub(crate) fn opener(&self) -> Result<Arc<Opener>, String> {
        let mut known = lock(&self.opener);
        let opener = known.take().map_or_else(|| Opener::new(&self.network).map(Arc::new), Ok)?;
        Ok(Arc::clone(known.insert(opener)))
    }

    async fn carry(&self, job: Job, sockets: [OwnedFd; 2]) {
        let (owner, id) = (job.owner.clone(), job.id);
        if lock(&self.connections).get(&owner).is_some_and(|own| own.len() >= MAX_CONNECTIONS) {
            let why = format!("the container has {MAX_CONNECTIONS} such connections open already; close some");
            return drop(tokio::spawn(daemon::tell(job, News::Failed(why))));
        }
        let connection = Arc::new(Connection::new(job));
        lock(&self.connections).entry(owner.clone()).or_default().insert(id, Arc::clone(&connection));
        connection.run(self, sockets).await;
        let mut all = lock(&self.connections);
        all.get_mut(&owner).map(|own| own.remove(&id));
        all.retain(|_, own| !own.is_empty());
    }

    async fn obey(self: Arc<Self>, socket: Socket) -> io::Result<()> {
        let channel = reactor::register(Channel::from(OwnedFd::from(socket)))?;
        let (order, mut fds) = channel.async_io(Interest::READABLE, Channel::receive).await?;
        let (channel, mut next) = (channel.into_inner(), || fds.pop().ok_or(io::ErrorKind::InvalidInput));
        match order {
            Order::Carry(job) => {
                let (server, client, ()) = (next()?, next()?, drop(channel));
                self.carry(*job, [client, server]).await;
            }
            Order::List => {
                let all = lock(&self.connections).values().flat_map(HashMap::values).cloned().collect::<Vec<_>>();
                channel.send_large(&all.iter().map(|connection| connection.describe()).collect::<Vec<_>>())?;
            }
            Order::Capture { owner } => {
                let socket = next()?;
                let (_, answered) =
                    tokio::join!(biased; self.captures.serve(owner, socket), async { channel.send_large(&()) });
                answered?;
            }
            Order::Monitor => {
                let monitor = self.monitor.as_ref().ok_or(io::ErrorKind::InvalidInput)?;
                channel.send_large(&monitor.attach(next()?, false))?;
            }
        }
        Ok(())
    }

    /// A monitor keeps its interfaces for as long as it and the network exist.
    fn has_monitor(&self) -> bool {
        self.monitor.as_ref().is_some_and(Monitor::is_attached)
            && secrets::path(&self.network.id).is_ok_and(|path| path.exists())
    }
}

async fn run(Start { socket, network }: Start, listener: Socket) -> io::Result<()> {
    let (listener, mut tasks) = (reactor::register(listener)?, JoinSet::new());
    let (monitor, (opener, captures, connections)) =
        (network.options.inspect_through.clone().map(Monitor::new), Default::default());
    let service = Arc::new(Service { network, opener, captures, monitor, connections });
    let searcher = Arc::clone(&service);
    tokio::spawn(async move { searcher.monitor.as_ref()?.search().await.ok() });
    let accept = |listener: &Socket| listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
    // Once its file is gone, the daemon starts another process, and this one takes the last orders.
    let mut is_ending = false;
    loop {
        tokio::select! {
            accepted = timeout(IDLE, listener.async_io(Interest::READABLE, accept)) => match accepted {
                Ok(Ok((order, _))) => _ = tasks.spawn(Arc::clone(&service).obey(order)),
                Ok(Err(_)) => sleep(Duration::from_millis(50)).await,
                Err(_) if !tasks.is_empty() || service.has_monitor() => {}
                Err(_) if std::mem::replace(&mut is_ending, true) => return Ok(()),
                Err(_) => fs::remove_file(&socket)?,
            },
            Some(_) = tasks.join_next() => {}
        }
    }
}

/// The process's main loop. Its standard input is a channel from the daemon.
pub fn serve() -> io::Result<()> {
    nix::sys::prctl::set_name(c"bypassd-inspect")?;
    let limit = getrlimit(Resource::RLIMIT_NOFILE)?.1;
    setrlimit(Resource::RLIMIT_NOFILE, limit, limit)?;
    let channel = Channel::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (start, _): (Start, _) = channel.receive()?;
    let listener = listen_at(&start.socket, Type::SEQPACKET.nonblocking())?;
    channel.send_large(&HelperAnswer::Ready)?;
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(run(start, listener))
}
