//! The main thread's end of the channel to one supervisor thread: orders go out, and reports come in.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::Duration;

use bypassd_ipc::protocol::Channel;
use bypassd_sys::{lock, passing, reactor};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

use crate::supervisor::{Order, Report};

/// More orders than this wait only for a supervisor that is stuck.
const MAX_WAITING: usize = 4096;
/// The pause after the kernel has refused to pass more descriptors.
const RETRY: Duration = Duration::from_millis(20);

pub(crate) struct Link {
    owner: String,
    channel: AsyncFd<Channel>,
    /// Orders that found the channel full. The main thread never waits for a supervisor.
    backlog: Mutex<VecDeque<(Order, Vec<OwnedFd>)>>,
    backed_up: Notify,
}

impl Link {
    pub(crate) fn new(channel: Channel, owner: String) -> io::Result<Self> {
        Ok(Self { owner, channel: reactor::register(channel)?, backlog: Mutex::default(), backed_up: Notify::new() })
    }

    /// The ID by which the registry knows the supervisor's namespace.
    pub(crate) fn owner(&self) -> &str {
        &self.owner
    }

    pub(super) fn order(&self, order: Order, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut backlog = lock(&self.backlog);
        match backlog.is_empty().then(|| self.channel.get_ref().send(&order, fds)) {
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock || passing::is_over_limit(&error) => {}
            Some(sent) => return sent,
            None if backlog.len() >= MAX_WAITING => return Err(io::Error::other("its supervisor is stuck")),
            None => {}
        }
        backlog.push_back((order, fds.iter().map(BorrowedFd::try_clone_to_owned).collect::<io::Result<_>>()?));
        self.backed_up.notify_one();
        Ok(())
    }

    fn flush(&self, channel: &Channel) -> io::Result<()> {
        let mut backlog = lock(&self.backlog);
        while let Some((order, fds)) = backlog.front() {
            channel.send(order, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
            backlog.pop_front();
        }
        Ok(())
    }

    /// The next report, or `None` once the supervisor has ended. The backlog is sent meanwhile.
    pub(crate) async fn report(&self) -> Option<(Report, Vec<OwnedFd>)> {
        loop {
            let waiting = !lock(&self.backlog).is_empty();
            let flushing = self.channel.async_io(Interest::WRITABLE, |channel| self.flush(channel));
            tokio::select! {
                received = self.channel.async_io(Interest::READABLE, Channel::receive) => return received.ok(),
                sent = flushing, if waiting => match sent {
                    Err(error) if passing::is_over_limit(&error) => tokio::time::sleep(RETRY).await,
                    sent => sent.ok()?,
                },
                () = self.backed_up.notified() => {}
            }
        }
    }

    /// The supervisor ends when it sees this.
    pub(super) fn close(&self) {
        let _ = self.channel.get_ref().socket().shutdown(std::net::Shutdown::Both);
    }
}
