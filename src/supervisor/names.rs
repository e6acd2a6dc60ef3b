//! `getsockname` and `getpeername`.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use socket2::Socket;

use super::call::{Call, Kind, Reply, errno};
use super::repeats::Debt;
use super::tasks::Task;
use super::{Origin, Site};
use crate::switched::{self, Label};
use crate::sys::sockaddr::{encode, for_family};
use crate::sys::tcp;

impl Site {
    /// The label of a switched socket, or what can be told without one.
    pub(super) fn label_of(&self, socket: &Socket) -> Option<Label> {
        self.view.labels.read(socket).or_else(|| {
            let paired = tcp::namespace(socket).ok()? != self.view.host_cookie;
            self.view.labels.infer(socket, paired, |port| self.ports.container_port(port))
        })
    }

    pub(super) fn name(&mut self, call: &Call) -> io::Result<Reply> {
        let (task, socket) = self.tasks.socket(call, &self.events)?;
        let label = (self.origin(&socket) == Origin::Switched).then(|| self.label_of(&socket)).flatten();
        let Some(label) = label else { return Ok(Reply::Continue) };
        let real = switched::local_address(&socket)?;
        let address = match call.kind {
            Kind::SockName => label.seen(real),
            _ => match socket.peer_addr().ok().and_then(|peer| peer.as_socket()) {
                Some(peer) if label.as_ipv4 || label.disguise(peer) != peer => label.disguise(peer),
                _ => return Ok(Reply::Continue),
            },
        };
        self.give_address(call, &task, for_family(address, real.is_ipv6() && !label.as_ipv4)).map(|()| Reply::Done)
    }

    /// Fills the address and length arguments of `accept` or `getsockname`, as the kernel does.
    pub(super) fn give_address(&self, call: &Call, task: &Task, address: SocketAddr) -> io::Result<()> {
        let (bytes, mut room, note) = (encode(address), [0; 4], self.journal.slot(0).note);
        call.tid.read(call.args[2], &mut room)?;
        let mut room = usize::try_from(i32::from_ne_bytes(room)).map_err(|_| errno(libc::EINVAL))?;
        if let Some(Debt::Room(real)) = task.repeats.debt(call, note.load(Relaxed)) {
            room = room.min(real);
        }
        if room < bytes.len() {
            task.repeats.owe(call, Debt::Room(room));
            note.store(Debt::Room(room).note(), Relaxed);
        }
        // Once a signal has ended the call, that memory may be in use for something else.
        if !call.is_waiting() {
            return Err(errno(libc::ENOENT));
        }
        let length = (bytes.len() as i32).to_ne_bytes();
        call.tid.write([(call.args[1], &bytes[..room.min(bytes.len())]), (call.args[2], &length)])
    }
}
