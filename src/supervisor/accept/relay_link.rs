//! The channel to the process that relays the clients which cannot be handed over. That is the container's port
//! helper or, where there is none, a relay process that the supervisor starts itself.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_core::policy::Reason;
use bypassd_forward::relay::standalone;
use bypassd_ipc::protocol::{Channel, FromHelper, ToHelper};
use bypassd_sys::cores;
use bypassd_sys::netns::NetNs;
use bypassd_sys::tcp::reset;
use socket2::Socket;

use super::waker::Waker;
use crate::shared::journal::Outcome;
use crate::supervisor::counters::Counters;

/// No client of a published port is accepted while a message is unsent, so only the inbox's clients can reach this.
const MAX_UNSENT: usize = 4096;
/// The pause after the channel had no room.
const SEND_RETRY: Duration = Duration::from_millis(2);
/// A relay process that cannot start is not tried more often than this.
const START_RETRY: Duration = Duration::from_secs(1);

pub(crate) struct RelayLink {
    counters: Arc<Counters>,
    helper: Option<Channel>,
    own_relay: Option<Channel>,
    last_start: Option<Instant>,
    unsent: VecDeque<(ToHelper, Vec<Socket>)>,
    /// Clients that still need their connection into the container, each with the address to connect to.
    undialled: Vec<(Socket, SocketAddr, Reason)>,
    /// Clients that were dropped here or by our own relay, and are not counted yet.
    dropped: u64,
}

impl RelayLink {
    pub(crate) fn new(counters: Arc<Counters>) -> Self {
        let (helper, own_relay, last_start, unsent, undialled, dropped) = Default::default();
        Self { counters, helper, own_relay, last_start, unsent, undialled, dropped }
    }

    pub(crate) fn helper(&self) -> Option<&Channel> {
        self.helper.as_ref()
    }

    pub(crate) fn set_helper(&mut self, helper: Channel) {
        self.helper = Some(helper);
    }

    /// Also drops the messages that only the helper could have acted on.
    pub(crate) fn take_helper(&mut self) -> Option<Channel> {
        self.unsent.retain(|(message, sockets)| matches!(message, ToHelper::Relay { .. }) && sockets.len() == 2);
        self.helper.take()
    }

    /// `sockets` are the client's, and then the connection into the container unless the port helper is to make it.
    pub(crate) fn relay(&mut self, container_port: u16, sockets: Vec<Socket>, reason: Reason) {
        if self.unsent.len() < MAX_UNSENT {
            self.counters.add(0, Outcome::Relayed(reason), 1);
        }
        self.join(container_port, sockets);
    }

    /// Resets a client for want of something that relaying it takes.
    pub(crate) fn refuse(&self, sockets: Vec<Socket>) {
        sockets.into_iter().for_each(reset);
        self.counters.add(0, Outcome::Refused(Reason::Limit), 1);
    }

    /// Like [`Self::relay`], without counting the client.
    pub(crate) fn join(&mut self, container_port: u16, sockets: Vec<Socket>) {
        if self.unsent.len() >= MAX_UNSENT {
            return self.refuse(sockets);
        }
        self.send(ToHelper::Relay { container_port }, sockets);
        if self.dropped > 0 {
            self.counters.add(0, Outcome::Refused(Reason::Limit), std::mem::take(&mut self.dropped));
        }
    }

    /// Has the client relayed to `to` at the next [`Self::dial`]. The helper knows only one address of the container,
    /// so it cannot make this connection.
    pub(crate) fn dial_later(&mut self, client: Socket, to: SocketAddr, reason: Reason) {
        self.undialled.push((client, to, reason));
    }

    pub(crate) fn has_undialled(&self) -> bool {
        !self.undialled.is_empty()
    }

    pub(crate) fn dial(&mut self, waker: &mut Waker, namespace: &NetNs) {
        for (client, to, reason) in std::mem::take(&mut self.undialled) {
            match waker.wake(to, true, namespace) {
                Ok(inner) => self.relay(to.port(), vec![client, inner.into_socket()], reason),
                Err(refusal) => {
                    reset(client);
                    self.counters.add(0, Outcome::Refused(refusal), 1);
                }
            }
        }
    }

    pub(crate) fn send(&mut self, message: ToHelper, sockets: Vec<Socket>) {
        self.unsent.push_back((message, sockets));
        self.flush();
    }

    pub(crate) fn flush(&mut self) {
        while let Some((message, sockets)) = self.unsent.pop_front() {
            if self.helper.is_none() {
                self.ensure_own_relay();
            }
            let fds: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
            match self.helper.as_ref().or(self.own_relay.as_ref()).map(|channel| channel.send(&message, &fds)) {
                Some(Ok(())) => {}
                Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                    return self.unsent.push_front((message, sockets));
                }
                _ => self.dropped += u64::from(matches!(message, ToHelper::Relay { .. })),
            }
        }
    }

    /// Reads the relay process's reports, and starts one if none is running.
    fn ensure_own_relay(&mut self) {
        while let Some(received) = self.own_relay.as_ref().map(Channel::receive) {
            match received {
                Ok((FromHelper::Refused(count), _)) => self.dropped += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                _ => self.own_relay = None,
            }
        }
        if self.last_start.is_none_or(|at| at.elapsed() >= START_RETRY) {
            (self.own_relay, self.last_start) = (cores::unpinned(standalone::start).ok(), Some(Instant::now()));
        }
    }

    /// From now on a send waits briefly for room in the channel. A daemon that is stopping cannot retry later.
    pub(crate) fn make_blocking(&mut self) {
        for socket in self.helper.iter().chain(&self.own_relay).map(Channel::socket) {
            let _ = socket
                .set_write_timeout(Some(Duration::from_millis(200)))
                .and_then(|()| socket.set_read_timeout(Some(Duration::from_millis(1))))
                .and_then(|()| socket.set_nonblocking(false));
        }
        self.flush();
    }

    pub(crate) fn is_stalled(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// When to flush again.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.is_stalled().then(|| Instant::now() + SEND_RETRY)
    }
}
