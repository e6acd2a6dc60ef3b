//! The tunnel's process: its start, the daemon's orders, and its end.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use bypassd_ipc::protocol::Channel;
use bypassd_stream::server::{self, Server};
use bypassd_sys::lock;
use bypassd_sys::netns::NetNs;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::device::Device;
use crate::keys::PrivateKeys;
use crate::protocol::{Config, Order};
use crate::streams;
use crate::tls::Identity;
use crate::wireguard::{Peers, Wire};

struct Running {
    /// Podman's namespace, and the port.
    place: (u64, u16),
    device: Device,
    peers: Arc<Mutex<Peers>>,
    /// It owns the device's file, and the port.
    task: JoinSet<io::Result<()>>,
}

#[derive(Default)]
struct Service {
    running: tokio::sync::Mutex<Option<Running>>,
    identity: watch::Sender<Option<Arc<Identity>>>,
}

async fn stop(running: &mut Option<Running>) {
    if let Some(mut old) = running.take() {
        old.task.shutdown().await;
    }
}

impl Service {
    async fn configure(&self, config: &Config, podman: OwnedFd) -> io::Result<()> {
        let (mut running, keys, place) =
            (self.running.lock().await, PrivateKeys::new(&config.seed.0), (config.podman, config.port));
        self.identity.send_replace(Some(Identity::new(&keys, &config.peers).map_err(io::Error::other)?.into()));
        if running.as_mut().is_some_and(|old| old.place != place || old.task.try_join_next().is_some()) {
            stop(&mut running).await;
        }
        let running = match &mut *running {
            Some(running) => running,
            none => {
                let (device, file) = Device::open(&NetNs::new(podman)?, config)?;
                let (peers, mut task) = (Arc::new(Mutex::new(Peers::new(&keys))), JoinSet::new());
                task.spawn(Wire::open(file, config.port)?.run(Arc::clone(&peers)));
                none.insert(Running { place, device, peers, task })
            }
        };
        lock(&running.peers).configure(&keys, config);
        running.device.route(config.peers.iter().flat_map(|peer| peer.subnets.clone()).collect())
    }
}

impl Server for Service {
    type Order = Order;

    async fn obey(self: Arc<Self>, order: Order, mut fds: Vec<OwnedFd>, channel: AsyncFd<Channel>) -> io::Result<()> {
        let (mut next, identities) = (|| fds.pop().ok_or(io::ErrorKind::InvalidInput), self.identity.subscribe());
        match order {
            Order::Configure => {
                let config = channel.async_io(Interest::READABLE, Channel::receive_large).await?;
                channel
                    .get_ref()
                    .send_large(&self.configure(&config, next()?).await.map_err(|error| error.to_string()))?;
                channel.async_io(Interest::READABLE, Channel::receive::<()>).await.map(drop)
            }
            Order::Rest => {
                stop(&mut *self.running.lock().await).await;
                Ok(())
            }
            Order::Dial { node, ticket, ipv6 } => streams::dial(channel, identities, node, &ticket, ipv6).await,
            Order::Accept { ticket_length } => streams::accept(channel, identities, next()?, ticket_length).await,
        }
    }

    fn is_needed(&self) -> bool {
        self.running.try_lock().map_or(true, |running| running.is_some())
    }
}

/// The process's main loop. Its standard input is a channel from the daemon.
pub fn serve() -> io::Result<()> {
    server::run(c"bypassd-tunnel", |socket| (socket, Arc::new(Service::default())))
}
