//! Checks that two sockets from a client are the two ends of one TCP connection that has carried no data.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;

use anyhow::{Context, Result, ensure};
use bypassd_sys::tcp;
use socket2::{Protocol, SockAddr, SockRef, Type};

/// Two sockets that [`Ends::verify`] has accepted.
pub(crate) struct Ends<'a> {
    sockets: [BorrowedFd<'a>; 2],
    cookies: [u64; 2],
}

/// A dual-stack server sees an IPv4 client under a mapped address.
fn canonical(address: SockAddr) -> Option<(IpAddr, u16)> {
    address.as_socket().map(|address: SocketAddr| (address.ip().to_canonical(), address.port()))
}

/// The local and the peer address of a TCP socket that is connected and has received nothing.
fn addresses(socket: BorrowedFd<'_>) -> Result<[(IpAddr, u16); 2]> {
    let socket = SockRef::from(&socket);
    let is_tcp = socket.r#type().is_ok_and(|kind| kind == Type::STREAM) && socket.protocol()? == Some(Protocol::TCP);
    ensure!(is_tcp, "an end is not a TCP socket");
    let info = tcp::Info::of(&*socket)?;
    ensure!(info.state == tcp::ESTABLISHED, "an end is not connected");
    ensure!(info.bytes_received == 0, "the connection has already carried data");
    let both = canonical(socket.local_addr()?).zip(canonical(socket.peer_addr()?));
    Ok(both.context("an end has no IP address")?.into())
}

impl<'a> Ends<'a> {
    pub(crate) fn verify(a: BorrowedFd<'a>, b: BorrowedFd<'a>) -> Result<Self> {
        let ([a_local, a_peer], [b_local, b_peer]) = (addresses(a)?, addresses(b)?);
        let cookies = [tcp::cookie(a)?, tcp::cookie(b)?];
        ensure!(cookies[0] != cookies[1], "both ends are the same socket");
        ensure!(tcp::namespace(a)? == tcp::namespace(b)?, "the ends are in different network namespaces");
        ensure!(a_local == b_peer && b_local == a_peer, "the ends are of different connections");
        Ok(Self { sockets: [a, b], cookies })
    }

    pub(crate) fn sockets(&self) -> [BorrowedFd<'a>; 2] {
        self.sockets
    }

    pub(crate) fn cookies(&self) -> [u64; 2] {
        self.cookies
    }
}
