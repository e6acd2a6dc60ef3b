//! `bind`, `listen` and sends with `MSG_FASTOPEN`: the calls that could give a host socket a new purpose.

use std::io;

use bypassd_sys::tcp;
use socket2::Socket;

use super::Report;
use super::accept::{Acceptor, Listen};
use super::call::{Call, Kind, Reply};
use super::connect::{Connector, is_unconnected_tcp};
use super::counters::Counters;
use super::network::{Network, Origin};
use super::process::Task;

/// Whether `bind` has an address of the socket's family. The kernel would look for it among the host's.
fn is_well_formed(call: &Call, socket: &Socket) -> bool {
    call.address().zip(tcp::local_address(socket).ok()).is_some_and(|(wanted, own)| wanted.is_ipv6() == own.is_ipv6())
}

/// What is left to do for one of these calls.
pub(crate) enum Checked {
    Reply(Reply),
    /// The call may be made. This is our copy of the socket that its descriptor holds now.
    Make(Socket),
}

/// One such call, with the parts of the supervisor that have a say in it.
pub(crate) struct Reuse<'a> {
    pub(crate) call: &'a Call,
    pub(crate) task: &'a Task,
    pub(crate) network: &'a mut Network,
    pub(crate) connector: &'a mut Connector,
    pub(crate) acceptor: &'a mut Acceptor,
    pub(crate) counters: &'a Counters,
}

impl Reuse<'_> {
    /// `socket` is our copy of the call's descriptor.
    pub(crate) fn check(mut self, mut socket: Socket) -> io::Result<Checked> {
        let (call, origin) = (self.call, self.network.origin(&socket));
        if let Some(wanted) = (call.kind == Kind::Bind && call.source.traps().direct).then(|| call.address()).flatten()
        {
            self.acceptor.free_direct(wanted.port());
        }
        if origin == Origin::Switched {
            let info = tcp::Info::of(&socket)?;
            if !info.is_unconnected() && (call.kind, info.state) != (Kind::Bind, tcp::CLOSE) {
                return Ok(match call.kind {
                    // For a listener, it only sets the backlog's length.
                    Kind::Listen if info.state == tcp::LISTEN => Checked::Reply(Reply::Continue),
                    Kind::Listen => Checked::Reply(Reply::Fail(libc::EINVAL)),
                    Kind::Bind if is_well_formed(call, &socket) => Checked::Reply(Reply::Fail(libc::EINVAL)),
                    _ => Checked::Make(socket),
                });
            }
            if let Some(label) = self.network.view().labels().read(&socket).filter(|label| label.listener) {
                self.acceptor.free_direct(label.address.port());
            }
            socket = self.connector.restore(call, self.task, socket, self.network)?;
        }
        Ok(match (origin, call.kind) {
            (Origin::Own, Kind::Bind) if self.connector.holds_port_of(call, &socket) => {
                Checked::Reply(Reply::Fail(libc::EADDRINUSE))
            }
            (Origin::Own | Origin::Switched, Kind::Listen) => Checked::Reply(self.listen(socket)),
            _ => Checked::Make(socket),
        })
    }

    /// `socket` is one of the container's own.
    fn listen(&mut self, socket: Socket) -> Reply {
        let Self { call, task, network, connector, acceptor, counters } = self;
        let may_be_direct = call.source.traps().direct && is_unconnected_tcp(&socket);
        let port = may_be_direct.then(|| tcp::local_address(&socket).ok()).flatten().map(|own| own.port());
        port.inspect(|&port| acceptor.free_direct(port));
        acceptor.before_listen(network, &socket);
        if network.view().is_multinode() && tcp::is_tcp(&socket) {
            counters.tell(&Report::Listening);
        }
        let Some((port, route)) =
            port.and_then(|port| Some((port, network.view_mut().direct(call.source.max_mode()).ok()?)))
        else {
            return Reply::Continue;
        };
        let backlog = call.args[1] as i32;
        let is_replaced = connector.replace_listener((call, task), socket, network, |socket, settings, network| {
            acceptor.open_direct(Listen { socket, settings, backlog, route }, network)
        });
        if is_replaced {
            acceptor.steer_direct(network.view_mut());
            return Reply::Done;
        }
        acceptor.free_direct(port);
        Reply::Continue
    }
}
