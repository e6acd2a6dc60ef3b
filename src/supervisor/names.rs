//! `getsockname` and `getpeername`.

use std::io;

use super::call::{Call, Kind, Reply};
use super::{Origin, Site};
use crate::switched::{self, Label};
use crate::sys::sockaddr::for_family;

impl Site {
    pub(super) fn name(&mut self, call: &Call) -> io::Result<Reply> {
        let (_, socket) = self.tasks.socket(call, &self.events)?;
        let label = (self.origin(&socket) == Origin::Switched).then(|| Label::read(&socket)).flatten();
        let Some(label) = label else { return Ok(Reply::Continue) };
        let real = switched::local_address(&socket)?;
        let address = match call.kind {
            Kind::SockName => label.seen(real),
            _ => match socket.peer_addr().ok().and_then(|peer| peer.as_socket()) {
                Some(peer) if label.as_ipv4 || peer.ip().to_canonical().is_loopback() => label.disguise(peer),
                _ => return Ok(Reply::Continue),
            },
        };
        call.give_address(for_family(address, real.is_ipv6() && !label.as_ipv4)).map(|()| Reply::Done)
    }
}
