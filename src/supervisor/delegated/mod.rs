//! `bind` and `setsockopt` in a container that may hold sealed sockets. Either could undo a seal, and a call that the
//! kernel goes on with can meet another socket than the one that we checked. So the daemon makes these calls itself,
//! on its own copy of the descriptor and of the arguments.

mod bind;
mod option;

use std::io;
use std::os::fd::BorrowedFd;

use socket2::Socket;

use super::call::{Call, Kind, Reply, errno};
use super::events::Events;
use super::tasks::{Task, Tasks};
use crate::switched::{self, seal};
use crate::sys::caller::Caller;

/// One call, with all that deciding on it takes.
pub struct Delegated<'a> {
    pub call: &'a Call,
    pub task: &'a Task,
    pub socket: &'a Socket,
    /// The socket is one that we switched.
    pub switched: bool,
    /// For a socket of the container's own namespace, the lowest port that needs no capability there.
    pub first_unprivileged_port: Option<u16>,
    /// The caller's Landlock rule sets, unless it has some that we do not know.
    pub rule_sets: Option<Vec<BorrowedFd<'a>>>,
}

impl Delegated<'_> {
    pub fn make(&self) -> io::Result<Reply> {
        // Asking a file that is no socket fails as the call itself would.
        let made = self.socket.domain().and_then(|domain| match self.call.kind {
            Kind::Bind => self.bind(domain),
            _ => self.set_option(),
        });
        Ok(made.map_or_else(|error| Reply::Fail(error.raw_os_error().unwrap_or(libc::EIO)), |()| Reply::Done))
    }

    fn is_own(&self) -> bool {
        self.first_unprivileged_port.is_some()
    }

    /// The second test holds even if we could not find out where the socket is from.
    fn is_guarded(&self) -> bool {
        self.switched || (!self.is_own() && seal::is_sealed(self.socket) && switched::is_tcp(self.socket))
    }

    fn read(&self, address: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.call.tid.read(address, &mut bytes).map(|()| bytes)
    }

    /// Fails if the call is gone, after which its thread's number and memory may be another's.
    fn still_waits(&self) -> io::Result<()> {
        if self.call.is_waiting() { Ok(()) } else { Err(errno(libc::ENOENT)) }
    }

    fn caller(&self) -> io::Result<Caller> {
        Caller::open(self.call.tid).and_then(|caller| self.still_waits().map(|()| caller))
    }

    /// Runs a step that fails if it is made twice, as it is when a signal or a restart repeats the call.
    fn once(&self, step: impl FnOnce() -> io::Result<()>, is_done: impl FnOnce() -> bool) -> io::Result<()> {
        if !(self.task.repeats.is_repeat(self.call) && is_done()) {
            self.still_waits().and_then(|()| step())?;
        }
        self.task.repeats.owe(self.call, super::repeats::Debt::Started);
        Ok(())
    }
}

/// For a supervisor that knows nothing of its namespace: before the plugin has run, or after a panic.
pub fn without_network(call: &Call, events: &Events) -> io::Result<Reply> {
    let (task, socket) = Tasks::default().socket(call, events)?;
    let rule_sets = Some(Vec::new());
    Delegated { call, task: &task, socket: &socket, switched: false, first_unprivileged_port: None, rule_sets }.make()
}
