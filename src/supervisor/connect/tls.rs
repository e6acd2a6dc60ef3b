//! `connect` to another host under `encrypt=on`. The tunnel's process does the handshake while the call waits, and the
//! program gets that socket. If that fails or takes too long, the connection takes the tunnel, which is encrypted too.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Instant;

use bypassd_core::policy::{Reason, Route};
use bypassd_ipc::protocol::Channel;
use bypassd_sys::process::Tid;
use bypassd_sys::tcp;
use bypassd_tunnel::protocol::Order;
use socket2::Socket;

use super::remote::TIMEOUT;
use super::timed::wait_for;
use super::{Attempt, Stop};
use crate::shared::peers::table::NodeRoute;
use crate::shared::peers::ticket::Purpose;
use crate::supervisor::call::Reply;
use crate::supervisor::events::Events;

const MAX_HANDSHAKES: usize = 256;

pub(super) struct Handshake {
    asker: (Tid, SocketAddr),
    channel: Channel,
    cookie: u64,
    deadline: Instant,
}

impl Handshake {
    pub(super) fn begin(attempt: &Attempt<'_>, route: Route, node: &NodeRoute, process: &Path) -> io::Result<Self> {
        let ticket = node.ticket(Purpose::Connect, (route.source, attempt.connect.bound_port).into()).into();
        let (channel, asker) = (Channel::connect(process)?, (attempt.call.tid, attempt.connect.to));
        channel.send(&Order::Dial { node: node.id().0, ticket, ipv6: attempt.ipv6 || node.node.is_ipv6() }, &[])?;
        let deadline = Instant::now() + TIMEOUT[usize::from(attempt.is_patient()?)];
        Ok(Self { asker, cookie: tcp::cookie(&channel)?, channel, deadline })
    }
}

#[derive(Default)]
pub(super) struct Handshakes(Vec<Handshake>);

impl Handshakes {
    pub(super) fn has(&self, cookie: u64) -> bool {
        self.0.iter().any(|handshake| handshake.cookie == cookie)
    }

    /// The one that an earlier try of this call has begun. Those whose calls never came back go too.
    pub(super) fn take(&mut self, asker: (Tid, SocketAddr)) -> Option<Handshake> {
        let is_abandoned = |one: &Handshake| one.asker.0 == asker.0 || one.deadline.elapsed() > TIMEOUT[1];
        self.0.retain(|one| one.asker == asker || !is_abandoned(one));
        Some(self.0.swap_remove(self.0.iter().position(|one| one.asker == asker)?))
    }

    /// Gives the socket, or the reply that parks the call.
    pub(super) fn advance(&mut self, events: &Events, handshake: Handshake) -> Result<Result<Socket, Reply>, Stop> {
        let can_wait = Instant::now() < handshake.deadline && self.0.len() < MAX_HANDSHAKES;
        match handshake.channel.receive() {
            Ok(((), mut fds)) => Ok(Ok(fds.pop().ok_or(Reason::Limit)?.into())),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && can_wait => {
                let reply = wait_for(events, handshake.channel.socket(), libc::EPOLLIN, Some(handshake.deadline))?;
                self.0.push(handshake);
                Ok(Err(reply))
            }
            Err(_) => Err(Reason::Tunnel.into()),
        }
    }
}
