//! The node port: the one TCP port of this host through which other nodes reach all containers of a multinode network.

mod handler;
mod listener;
pub(crate) mod replay;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use bypassd_sys::tcp;
use nix::sys::eventfd::{EfdFlags, EventFd};
use socket2::{Domain, Socket, Type};
use tracing::warn;

use crate::shared::inbox::{Directory, InboxSender};
use crate::shared::peers::Id;
use crate::shared::store::Stored;
use listener::TicketListener;

pub(crate) use handler::{HandlerConfig, SharedConfig, TicketHandler};

/// Each network of each user takes the first of these that is free.
const DEFAULT_PORTS: RangeInclusive<u16> = 7490..=7553;

/// Frees the port at once, though systemd drops its copy only later.
pub(crate) fn close(node: Id, listener: &Socket) {
    let _ = listener.shutdown(Shutdown::Read);
    let _ = Stored::NodePort { node }.try_forget();
}

fn listen_at(port: u16) -> io::Result<Socket> {
    let open = |domain| Socket::new(domain, Type::STREAM.nonblocking(), None);
    let (socket, address) = match open(Domain::IPV6) {
        // An accepted `AF_INET6` socket can pass for an `AF_INET` one, but not the other way round.
        Ok(socket) => socket.set_only_v6(false).map(|()| (socket, SocketAddr::from((Ipv6Addr::UNSPECIFIED, port))))?,
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
            let socket = open(Domain::IPV4)?;
            // Without this option, an IPv4 socket cannot tell on which interface it has come in.
            tcp::set_int(&socket, libc::IPPROTO_IP, libc::IP_PKTINFO, 1)?;
            (socket, (Ipv4Addr::UNSPECIFIED, port).into())
        }
        Err(error) => return Err(error),
    };
    socket.set_reuse_address(true)?;
    // Wake the thread only once a client has sent something. Accepted sockets do not inherit this.
    tcp::set_int(&socket, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, 5)?;
    socket.bind(&address.into())?;
    socket.listen(i32::MAX).map(|()| socket)
}

/// `given` is the port that the user has asked for, and `last` the one that other nodes know. 0 stands for none.
pub(crate) fn listen(given: u16, last: u16) -> io::Result<Socket> {
    if given != 0 {
        let hint = "give another in -o advertise=IP:PORT";
        return listen_at(given)
            .map_err(|error| io::Error::other(format!("cannot open port {given}: {error}; {hint}")));
    }
    let mut ports = [last].into_iter().filter(|&port| port != 0).chain(DEFAULT_PORTS);
    ports.find_map(|port| listen_at(port).ok()).ok_or_else(|| {
        let (first, last) = DEFAULT_PORTS.into_inner();
        io::Error::other(format!("no port from {first} to {last} is free; give one in -o advertise=IP:PORT"))
    })
}

/// The port is served until this is dropped. It then stays open in systemd's store, and clients wait in its backlog.
pub(crate) struct NodePort {
    listener: Arc<Socket>,
    stop: EventFd,
    thread: Option<JoinHandle<()>>,
}

impl NodePort {
    pub(crate) fn serve(inboxes: &Directory, listener: Socket, handler: TicketHandler) -> io::Result<Self> {
        let (listener, stop) = (Arc::new(listener), EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
        let server = TicketListener::new(Arc::clone(&listener), &stop, handler, InboxSender::new(inboxes)?)?;
        let thread = thread::Builder::new().name("node port".into()).spawn(|| server.run())?;
        Ok(Self { listener, stop, thread: Some(thread) })
    }

    /// Gives systemd a copy, so that the port stays open while the daemon restarts.
    pub(crate) fn store(&self, node: Id) {
        if let Err(error) = (Stored::NodePort { node }).try_keep(self.listener.as_fd()) {
            warn!("systemd did not take the node port, which will refuse clients during a restart: {error}");
        }
    }

    pub(crate) fn close(self, node: Id) {
        let listener = Arc::clone(&self.listener);
        drop(self);
        close(node, &listener);
    }

    pub(crate) fn number(&self) -> io::Result<u16> {
        Ok(self.listener.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidData)?.port())
    }
}

impl Drop for NodePort {
    fn drop(&mut self) {
        if let (Ok(_), Some(thread)) = (self.stop.write(1), self.thread.take()) {
            let _ = thread.join();
        }
    }
}
