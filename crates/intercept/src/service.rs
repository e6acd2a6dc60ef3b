//! The interceptor's process: its start, the daemon's orders, and its end.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use bypassd_core::record::Network;
use bypassd_ipc::protocol::Channel;
use bypassd_ipc::protocol::intercept::{Job, News, Order, Start};
use bypassd_stream::server::{self, Server};
use bypassd_sys::lock;
use tokio::io::unix::AsyncFd;

use crate::capture::Captures;
use crate::connection::Connection;
use crate::monitor::Monitor;
use crate::tls::Opener;
use crate::{daemon, secrets};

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
}

impl Server for Service {
    type Order = Order;

    async fn obey(self: Arc<Self>, order: Order, mut fds: Vec<OwnedFd>, channel: AsyncFd<Channel>) -> io::Result<()> {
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
    fn is_needed(&self) -> bool {
        self.monitor.as_ref().is_some_and(Monitor::is_attached)
            && secrets::path(&self.network.id).is_ok_and(|path| path.exists())
    }
}

/// The process's main loop. Its standard input is a channel from the daemon.
pub fn serve() -> io::Result<()> {
    server::run(c"bypassd-inspect", |Start { socket, network }| {
        let (monitor, (opener, captures, connections)) =
            (network.options.inspect_through.clone().map(Monitor::new), Default::default());
        let service = Arc::new(Service { network, opener, captures, monitor, connections });
        let searcher = Arc::clone(&service);
        tokio::spawn(async move { searcher.monitor.as_ref()?.search().await.ok() });
        (socket, service)
    })
}
