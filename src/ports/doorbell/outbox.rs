//! Clients on their way to the port helper's relay.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;

use socket2::Socket;

use crate::protocol::{Channel, ToHelper};

/// No client is admitted while one waits here, so it never holds more than the guests that there were.
#[derive(Default)]
pub struct Outbox {
    pub helper: Option<Channel>,
    queue: VecDeque<(ToHelper, Vec<Socket>)>,
}

impl Outbox {
    pub fn send(&mut self, message: ToHelper, sockets: Vec<Socket>) {
        self.queue.push_back((message, sockets));
        self.flush();
    }

    pub fn flush(&mut self) {
        while let Some((message, sockets)) = self.queue.front() {
            let fds: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
            match self.helper.as_ref().map(|helper| helper.send(message, &fds)) {
                Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => return,
                _ => self.queue.pop_front(),
            };
        }
    }

    pub fn is_stalled(&self) -> bool {
        !self.queue.is_empty()
    }
}
