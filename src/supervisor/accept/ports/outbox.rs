//! Messages on their way to the port helper, or to a relay of our own where there is no helper.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use bypassd_forward::relay::apart;
use bypassd_ipc::protocol::{Channel, FromHelper, ToHelper};
use socket2::Socket;

/// No published port admits a client while one waits here, so only those from the inbox can fill it.
const MAX: usize = 4096;
/// A relay that cannot start is not tried more often than this.
const RESTART: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Outbox {
    pub helper: Option<Channel>,
    own_relay: Option<Channel>,
    started: Option<Instant>,
    queue: VecDeque<(ToHelper, Vec<Socket>)>,
    /// Clients that were dropped here, or by our own relay.
    refused: u64,
}

impl Outbox {
    pub fn send(&mut self, message: ToHelper, sockets: Vec<Socket>) {
        self.queue.push_back((message, sockets));
        self.flush();
    }

    pub fn flush(&mut self) {
        while let Some((message, sockets)) = self.queue.pop_front() {
            if self.helper.is_none() {
                self.tend_own_relay();
            }
            let fds: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
            match self.helper.as_ref().or(self.own_relay.as_ref()).map(|channel| channel.send(&message, &fds)) {
                Some(Ok(())) => {}
                Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                    return self.queue.push_front((message, sockets));
                }
                _ => self.refused += u64::from(matches!(message, ToHelper::Relay { .. })),
            }
        }
    }

    /// Hears what it has to say, and starts it if it does not run.
    fn tend_own_relay(&mut self) {
        while let Some(received) = self.own_relay.as_ref().map(Channel::receive) {
            match received {
                Ok((FromHelper::Refused(count), _)) => self.refused += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                _ => self.own_relay = None,
            }
        }
        if self.started.is_none_or(|at| at.elapsed() >= RESTART) {
            (self.own_relay, self.started) = (apart::start().ok(), Some(Instant::now()));
        }
    }

    /// What only the helper could have done goes with it.
    pub fn take_helper(&mut self) -> Option<Channel> {
        self.queue.retain(|(message, sockets)| matches!(message, ToHelper::Relay { .. }) && sockets.len() == 2);
        self.helper.take()
    }

    /// From now on a full channel is waited for, briefly.
    pub fn wait_for_room(&mut self) {
        for socket in self.helper.iter().chain(&self.own_relay).map(Channel::socket) {
            let brief = Some(Duration::from_millis(200));
            let limited =
                socket.set_write_timeout(brief).and_then(|()| socket.set_read_timeout(Some(Duration::from_millis(1))));
            let _ = limited.and_then(|()| socket.set_nonblocking(false));
        }
        self.flush();
    }

    pub fn take_refused(&mut self) -> u64 {
        std::mem::take(&mut self.refused)
    }

    pub fn is_stalled(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.queue.len() >= MAX
    }
}
