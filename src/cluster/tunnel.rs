//! Keeps the tunnel's process running, and in step with the cluster, while this node has containers.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bypassd_core::record::Attachment;
use bypassd_ipc::protocol::Channel;
use bypassd_sys::netlink::Netlink;
use bypassd_sys::netns::NetNs;
use bypassd_sys::routes::cluster::lead_to_gateway;
use bypassd_sys::{lock, reactor};
use bypassd_tunnel::protocol::{ARGUMENT, Config, Order, Peer};
use tokio::io::unix::AsyncFd;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::member::Member;
use crate::shared::process;

const RETRY: Duration = Duration::from_secs(1);

/// Where the network's containers are.
#[derive(Clone)]
pub(crate) struct Site {
    pub(crate) bridge: String,
    /// The inode of Podman's namespace, and one container's two namespaces.
    pub(crate) podman: (u64, Arc<[OwnedFd; 2]>),
}

/// What the process was last told, and a connection that closes when it ends.
type Told = (Option<Config>, Option<Arc<AsyncFd<Channel>>>);

pub(crate) struct Tunnel {
    socket: PathBuf,
    site: Mutex<Option<Site>>,
    told: tokio::sync::Mutex<Option<Told>>,
}

impl Tunnel {
    pub(crate) fn new(socket: PathBuf) -> Self {
        Self { socket, site: Mutex::default(), told: Default::default() }
    }

    /// Gives whether that is news.
    pub(crate) fn set_site(&self, site: Option<Site>) -> bool {
        let inode = |site: &Option<Site>| site.as_ref().map(|site| site.podman.0);
        inode(&site) != inode(&std::mem::replace(&mut *lock(&self.site), site))
    }

    /// Frees its port and Podman's namespace.
    pub(crate) fn rest(&self) {
        let _ = Channel::connect(&self.socket).and_then(|channel| channel.send(&Order::Rest, &[]));
    }
}

/// For a container that has been running since the first release. The plugin does this for all others.
pub(crate) fn add_routes(netns: &OwnedFd, attachment: &Attachment) -> io::Result<()> {
    let mut routes = NetNs::new(netns.try_clone()?)?.enter(|| Netlink::open(libc::NETLINK_ROUTE))?;
    lead_to_gateway(&mut routes, attachment)
}

/// A node that is down stays a peer, since its tunnel may well run without its daemon.
fn config(member: &Member, site: &Site) -> Option<Config> {
    let state = member.state();
    let peers = state.peers().values().map(|known| &known.peer).filter_map(|peer| {
        Some(Peer {
            id: peer.id.0,
            keys: peer.node.keys?,
            address: peer.node.address,
            subnets: peer.node.subnets.clone(),
        })
    });
    (!state.has_lease_conflict()).then(|| Config {
        seed: state.membership().seed.clone(),
        port: state.membership().address.port(),
        device: format!("tunnel{:.8}", member.id),
        bridge: site.bridge.clone(),
        podman: site.podman.0,
        subnets: state.membership().subnets.clone(),
        peers: peers.collect(),
    })
}

/// This blocks.
fn configure(socket: PathBuf, config: &Config, site: &Site) -> io::Result<Channel> {
    if process::is_gone(&socket) {
        process::start(&process::own_program()?, ARGUMENT, &socket, [])?;
    }
    let channel = Channel::connect(&socket)?;
    channel.send(&Order::Configure, &[site.podman.1[1].as_fd()]).and_then(|()| channel.send_large(config))?;
    process::await_answer::<Result<(), String>>(&channel, process::ANSWER_TIMEOUT)?.map_err(io::Error::other)?;
    channel.socket().set_nonblocking(true).map(|()| channel)
}

/// Returns once the process is up to date. Gives the connection that shows its end.
pub(crate) async fn refresh(member: &Member) -> io::Result<Option<Arc<AsyncFd<Channel>>>> {
    let Tunnel { socket, site, told } = &member.tunnel;
    let (mut told, site) = (told.lock().await, lock(site).clone());
    let wanted = site.as_ref().and_then(|site| config(member, site));
    if let Some((_, channel)) = told.as_ref().filter(|(last, _)| *last == wanted) {
        return Ok(channel.clone());
    }
    *told = None;
    let channel = match wanted.clone().zip(site) {
        Some((config, site)) => {
            let socket = socket.clone();
            Some(Arc::new(reactor::register(spawn_blocking(move || configure(socket, &config, &site)).await??)?))
        }
        None => {
            member.tunnel.rest();
            None
        }
    };
    *told = Some((wanted, channel.clone()));
    Ok(channel)
}

pub(crate) async fn run(member: Arc<Member>) {
    loop {
        let refreshed = refresh(&member).await;
        member.state().set_tunnel_error(refreshed.as_ref().err().map(io::Error::to_string));
        let ended = async {
            match refreshed {
                Ok(Some(channel)) => drop(channel.readable().await),
                Ok(None) => std::future::pending().await,
                Err(_) => sleep(RETRY).await,
            }
        };
        tokio::select! {
            () = member.signals.tunnel.notified() => {}
            () = ended => *member.tunnel.told.lock().await = None,
        }
    }
}
