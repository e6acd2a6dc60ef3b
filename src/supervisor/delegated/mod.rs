//! `bind` and `setsockopt` in a container that may hold sealed sockets. Either could undo a seal, and a call that the
//! kernel goes on with can meet another socket than the one that we checked. So the daemon makes these calls itself,
//! on its own copy of the descriptor and of the arguments.

mod bind;
mod option;

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;

use bypassd_sys::caller::Caller;
use bypassd_sys::tcp;
use socket2::Socket;

use crate::net::switched::seal;
use crate::supervisor::call::{Call, Kind, Reply, errno};
use crate::supervisor::network::{Network, Origin};
use crate::supervisor::process::{Landlock, PendingReply, Task, Tasks};

#[derive(Default)]
pub(crate) struct Delegate {
    /// The container's `ip_unprivileged_port_start`.
    unprivileged_ports: Option<File>,
}

impl Delegate {
    fn first_unprivileged_port(&mut self, network: &Network) -> Option<u16> {
        if self.unprivileged_ports.is_none() {
            let open = || File::open("/proc/sys/net/ipv4/ip_unprivileged_port_start");
            self.unprivileged_ports = network.view().namespace().enter(open).ok();
        }
        let mut text = [0; 8];
        let size = self.unprivileged_ports.as_ref()?.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..size]).ok()?.trim().parse().ok()
    }

    /// Makes a `bind` or a `setsockopt` for the caller. `socket` is our copy of its descriptor.
    pub(crate) fn make(
        &mut self,
        call: &Call,
        task: &Task,
        socket: &Socket,
        network: &Network,
        landlock: &Landlock,
    ) -> io::Result<Reply> {
        let origin = network.origin(socket);
        let first_unprivileged_port =
            (origin == Origin::Own).then(|| self.first_unprivileged_port(network).unwrap_or(u16::MAX));
        let (switched, rule_sets) = (origin == Origin::Switched, landlock.rule_sets(call.tid));
        Delegated { call, task, socket, switched, first_unprivileged_port, rule_sets }.make()
    }
}

/// One call, with all that deciding on it takes.
struct Delegated<'a> {
    call: &'a Call,
    task: &'a Task,
    socket: &'a Socket,
    /// The socket is one that we switched.
    switched: bool,
    /// For a socket of the container's own namespace, the lowest port that needs no capability there.
    first_unprivileged_port: Option<u16>,
    /// The caller's Landlock rule sets, unless it has some that we do not know.
    rule_sets: Option<Vec<BorrowedFd<'a>>>,
}

impl Delegated<'_> {
    fn make(&self) -> io::Result<Reply> {
        // Asking a file that is no socket fails as the call itself would.
        let made = self.socket.domain().and_then(|domain| match self.call.kind {
            Kind::Bind => bind::bind(self, domain),
            _ => option::set_option(self),
        });
        Ok(made.map_or_else(|error| Reply::Fail(error.raw_os_error().unwrap_or(libc::EIO)), |()| Reply::Done))
    }

    fn is_own(&self) -> bool {
        self.first_unprivileged_port.is_some()
    }

    /// Whether the socket is a switched one. Its seal tells so even if its namespace could not be identified.
    fn is_guarded(&self) -> bool {
        self.switched || (!self.is_own() && seal::is_sealed(self.socket) && tcp::is_tcp(self.socket))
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
        if !(self.task.pending(self.call).is_some() && is_done()) {
            self.still_waits().and_then(|()| step())?;
        }
        self.task.remember(self.call, PendingReply::Started);
        Ok(())
    }
}

/// For a supervisor that knows nothing of its namespace: before the plugin has run, or after a panic.
pub(crate) fn without_network(call: &Call, tasks: &mut Tasks) -> io::Result<Reply> {
    let (task, socket) = tasks.socket(call)?;
    let rule_sets = Some(Vec::new());
    Delegated { call, task: &task, socket: &socket, switched: false, first_unprivileged_port: None, rule_sets }.make()
}
