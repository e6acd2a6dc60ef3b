//! The channel to the container's port helper, which relays the clients that cannot be handed over. For a container
//! that has none, the main thread is asked to start one.

use std::collections::VecDeque;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_core::policy::Reason;
use bypassd_ipc::protocol::{Channel, Ends, ToHelper};
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::tcp::reset;
use socket2::Socket;

use crate::shared::journal::Outcome;
use crate::supervisor::Report;
use crate::supervisor::counters::Counters;

/// No client of a published port is accepted while a message is unsent, so only the inbox's clients can reach this.
const MAX_UNSENT: usize = 4096;
/// The pause after the channel had no room.
const SEND_RETRY: Duration = Duration::from_millis(2);
/// How long clients wait for a helper to start.
const START_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) struct RelayLink {
    counters: Arc<Counters>,
    helper: Option<Channel>,
    /// Until when the helper that has been asked for may come.
    awaited_until: Option<Instant>,
    unsent: VecDeque<(ToHelper, Vec<Socket>)>,
}

impl RelayLink {
    pub(crate) fn new(counters: Arc<Counters>) -> Self {
        Self { counters, helper: None, awaited_until: None, unsent: VecDeque::new() }
    }

    pub(crate) fn helper(&self) -> Option<&Channel> {
        self.helper.as_ref()
    }

    pub(crate) fn set_helper(&mut self, helper: Channel) {
        (self.helper, self.awaited_until) = (Some(helper), None);
    }

    /// Also drops the messages that only this helper could have acted on.
    pub(crate) fn take_helper(&mut self) -> Option<Channel> {
        self.unsent.retain(|(message, _)| matches!(message, ToHelper::Relay { .. }));
        self.helper.take()
    }

    /// `sockets` are the client's, and then the connection into the container unless the port helper is to make it.
    /// Without a reason, the client is not counted.
    pub(crate) fn relay(
        &mut self,
        (container_port, ends): (u16, Option<Ends>),
        sockets: Vec<Socket>,
        reason: Option<Reason>,
    ) {
        if self.unsent.len() >= MAX_UNSENT {
            return self.refuse(container_port, sockets, Reason::Limit);
        }
        reason.inspect(|&reason| self.counters.add(0, Outcome::Relayed(reason), 1));
        self.send(ToHelper::Relay { container_port, ends, reason }, sockets);
    }

    pub(crate) fn refuse(&self, container_port: u16, sockets: Vec<Socket>, reason: Reason) {
        let peer = sockets.first().and_then(|client| client.peer_addr().ok()?.as_socket()).map(canonical);
        sockets.into_iter().for_each(reset);
        self.counters.refused_client(reason, peer.map(|peer| [(Ipv4Addr::UNSPECIFIED, container_port).into(), peer]));
    }

    pub(crate) fn send(&mut self, message: ToHelper, sockets: Vec<Socket>) {
        self.unsent.push_back((message, sockets));
        self.flush();
    }

    pub(crate) fn flush(&mut self) {
        if self.helper.is_none() && !self.unsent.is_empty() {
            let ask = || (self.counters.tell(&Report::NeedsHelper), Instant::now() + START_TIMEOUT).1;
            if Instant::now() < *self.awaited_until.get_or_insert_with(ask) {
                return;
            }
            self.awaited_until = None;
        }
        while let Some((message, sockets)) = self.unsent.pop_front() {
            let fds: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
            match self.helper.as_ref().map(|channel| channel.send(&message, &fds)) {
                Some(Ok(())) => {}
                // A helper that has died is about to be replaced.
                Some(Err(error)) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::BrokenPipe) => {
                    return self.unsent.push_front((message, sockets));
                }
                _ => {
                    if let ToHelper::Relay { container_port, .. } = message {
                        self.refuse(container_port, sockets, Reason::Limit);
                    }
                }
            }
        }
    }

    /// From now on a send waits briefly for room in the channel. A daemon that is stopping cannot retry later.
    pub(crate) fn make_blocking(&mut self) {
        if let Some(socket) = self.helper.as_ref().map(Channel::socket) {
            let _ =
                socket.set_write_timeout(Some(Duration::from_millis(200))).and_then(|()| socket.set_nonblocking(false));
        }
        self.flush();
    }

    pub(crate) fn is_stalled(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// When to flush again.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.awaited_until.or_else(|| self.is_stalled().then(|| Instant::now() + SEND_RETRY))
    }
}
