//! `getsockname` and `getpeername`, which show a switched socket with the container's addresses.

use std::io;

use bypassd_sys::sockaddr::for_family;
use bypassd_sys::tcp;

use super::call::{Call, Kind, Reply};
use super::network::{Network, Origin};
use super::process::Tasks;

pub(crate) fn give(call: &Call, network: &Network, tasks: &mut Tasks) -> io::Result<Reply> {
    let (task, socket) = tasks.socket(call)?;
    let label = (network.origin(&socket) == Origin::Switched).then(|| network.label_of(&socket)).flatten();
    let Some(label) = label else { return Ok(Reply::Continue) };
    let real = tcp::local_address(&socket)?;
    let address = match call.kind {
        Kind::SockName => label.local_address(real),
        _ => match socket.peer_addr().ok().and_then(|peer| peer.as_socket()) {
            Some(peer) if label.as_ipv4 || label.peer_address(peer) != peer => label.peer_address(peer),
            _ => return Ok(Reply::Continue),
        },
    };
    task.give_address(call, for_family(address, real.is_ipv6() && !label.as_ipv4)).map(|()| Reply::Done)
}
