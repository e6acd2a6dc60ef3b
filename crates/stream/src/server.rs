//! The main loop of a process that takes the daemon's orders, one on each connection to its socket, and ends when idle.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use bypassd_ipc::files::listen_at;
use bypassd_ipc::protocol::{Channel, HelperAnswer};
use bypassd_sys::reactor;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::de::DeserializeOwned;
use socket2::{Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

const IDLE: Duration = Duration::from_secs(30);

pub trait Server: Send + Sync + 'static {
    type Order: DeserializeOwned + Send;

    fn obey(
        self: Arc<Self>,
        order: Self::Order,
        fds: Vec<OwnedFd>,
        channel: AsyncFd<Channel>,
    ) -> impl Future<Output = io::Result<()>> + Send;

    /// Whether the process has to stay though no order is under way.
    fn is_needed(&self) -> bool;
}

async fn obey(server: Arc<impl Server>, socket: Socket) -> io::Result<()> {
    let channel = reactor::register(Channel::from(OwnedFd::from(socket)))?;
    let (order, fds) = channel.async_io(Interest::READABLE, Channel::receive).await?;
    server.obey(order, fds, channel).await
}

async fn serve(server: Arc<impl Server>, listener: Socket, path: &Path) -> io::Result<()> {
    let (listener, mut tasks) = (reactor::register(listener)?, JoinSet::new());
    let accept = |listener: &Socket| listener.accept4(nix::libc::SOCK_NONBLOCK | nix::libc::SOCK_CLOEXEC);
    // Once its file is gone, the daemon starts another process, and this one takes the last orders.
    let mut is_ending = false;
    loop {
        tokio::select! {
            accepted = timeout(IDLE, listener.async_io(Interest::READABLE, accept)) => match accepted {
                Ok(Ok((socket, _))) => _ = tasks.spawn(obey(Arc::clone(&server), socket)),
                Ok(Err(_)) => sleep(Duration::from_millis(50)).await,
                Err(_) if !tasks.is_empty() || server.is_needed() => {}
                Err(_) if std::mem::replace(&mut is_ending, true) => return Ok(()),
                Err(_) => fs::remove_file(path)?,
            },
            Some(_) = tasks.join_next() => {}
        }
    }
}

/// The standard input is a channel from the daemon. `start` gets its message, and gives the socket's path and the server.
pub fn run<T: DeserializeOwned, S: Server>(name: &CStr, start: impl FnOnce(T) -> (PathBuf, Arc<S>)) -> io::Result<()> {
    nix::sys::prctl::set_name(name)?;
    let limit = getrlimit(Resource::RLIMIT_NOFILE)?.1;
    setrlimit(Resource::RLIMIT_NOFILE, limit, limit)?;
    let channel = Channel::from(io::stdin().as_fd().try_clone_to_owned()?);
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(async {
        let (path, server) = start(channel.receive()?.0);
        let listener = listen_at(&path, Type::SEQPACKET.nonblocking())?;
        channel.send_large(&HelperAnswer::Ready)?;
        serve(server, listener, &path).await
    })
}
