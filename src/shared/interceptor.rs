//! Giving orders to a network's interceptor, which is started whenever one is needed.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use bypassd_core::record::Network;
use bypassd_ipc::Paths;
use bypassd_ipc::protocol::Channel;
use bypassd_ipc::protocol::intercept::{Carried, Order, Start};
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::process::{self, ANSWER_TIMEOUT};

/// Held while one starts.
static STARTING: Mutex<()> = Mutex::const_new(());

pub(crate) async fn start(paths: &Paths, network: &Network) -> io::Result<()> {
    let (start, _turn) =
        (Start { socket: paths.interceptor_socket(&network.id), network: network.clone() }, STARTING.lock().await);
    if !process::is_gone(&start.socket) {
        return Ok(());
    }
    spawn_blocking(move || process::start(&process::own_program()?, Start::ARGUMENT, &start, [])).await?
}

/// Gives the connection on which the answer comes.
pub(crate) async fn send(
    paths: &Paths,
    network: &Network,
    order: &Order,
    fds: &[BorrowedFd<'_>],
) -> io::Result<Channel> {
    let insist = async {
        loop {
            let connected = Channel::connect(&paths.interceptor_socket(&network.id));
            match connected.and_then(|channel| channel.send(order, fds).map(|()| channel)) {
                Err(error) if process::means_gone(&error) => start(paths, network).await?,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => sleep(Duration::from_millis(10)).await,
                sent => return sent,
            }
        }
    };
    timeout(4 * ANSWER_TIMEOUT, insist).await?
}

pub(crate) async fn answer<T: DeserializeOwned + Send + 'static>(channel: Channel) -> io::Result<T> {
    spawn_blocking(move || process::await_answer(&channel, ANSWER_TIMEOUT)).await?
}

/// The open connections. This starts no interceptor.
pub(crate) async fn list(paths: &Paths, network_id: &str) -> io::Result<Vec<Carried>> {
    let channel = Channel::connect(&paths.interceptor_socket(network_id))?;
    channel.send(&Order::List, &[])?;
    answer(channel).await
}
