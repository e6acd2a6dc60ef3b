//! What we know of a program's listening sockets.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bypassd_sys::tcp;
use socket2::Socket;

use super::Acceptor;
use super::ports::Server;
use crate::net::switched::{Purpose, Settings};
use crate::supervisor::network::{Network, Origin};

/// Reading a listener's options takes longer than the rest of an `accept`. They are kept for a tenth of the time for
/// which it has been accepting without a pause, up to this long.
const MAX_KEPT: Duration = Duration::from_millis(20);
const PAUSE: Duration = Duration::from_millis(1);
const MAX_KNOWN: usize = 16;

pub struct Listening {
    pub server: Server,
    pub settings: Settings,
    busy_since: Instant,
    fresh_until: Instant,
}

/// The last to be read comes last.
#[derive(Default)]
pub struct Listeners(Vec<Rc<Listening>>);

/// TCP, or multipath TCP, whose listener also takes plain clients.
fn is_stream(socket: &Socket) -> bool {
    tcp::Info::of(socket).is_ok()
}

impl Acceptor {
    /// `None` unless it is a TCP socket of the container's that a guest can come for.
    pub(super) fn listening(
        &mut self,
        network: &mut Network,
        socket: &Socket,
        cookie: u64,
    ) -> io::Result<Option<Rc<Listening>>> {
        let now = Instant::now();
        let busy_since = match self.listeners.0.iter().rfind(|known| known.server.cookie == cookie) {
            Some(known) if now < known.fresh_until => return Ok(Some(Rc::clone(known))),
            Some(known) if now < known.fresh_until + PAUSE => known.busy_since,
            // A short pause only halves the time: on a busy machine it is the scheduler's doing.
            Some(known) if now < known.fresh_until + MAX_KEPT => {
                now - known.fresh_until.duration_since(known.busy_since).min(10 * MAX_KEPT) / 2
            }
            _ => now,
        };
        let address = tcp::local_address(socket).ok().filter(|&address| self.ports.may_serve(address));
        let Some(address) = address.filter(|_| network.origin(socket) == Origin::Own && is_stream(socket)) else {
            return Ok(None);
        };
        let (server, settings) = self.meet(network, socket, cookie, address, false)?;
        let fresh_until = now + ((now - busy_since) / 10).min(MAX_KEPT);
        let (listening, known) =
            (Rc::new(Listening { server, settings, busy_since, fresh_until }), &mut self.listeners.0);
        known.retain(|old| old.server.cookie != cookie);
        if known.len() == MAX_KNOWN {
            known.remove(0);
        }
        known.push(Rc::clone(&listening));
        Ok(Some(listening))
    }

    /// The program is about to listen on `socket`. Its first client can have a pair only if neighbours know of it.
    pub(super) fn listener_changed(&mut self, network: &mut Network, socket: &Socket, address: SocketAddr) {
        self.ports.listener_changed(address.port());
        if self.ports.makes_pairs() && address.port() != 0 && self.ports.may_serve(address) && is_stream(socket) {
            let _ = tcp::cookie(socket).and_then(|cookie| self.meet(network, socket, cookie, address, true));
        }
    }

    fn meet(
        &mut self,
        network: &mut Network,
        socket: &Socket,
        cookie: u64,
        address: SocketAddr,
        fresh: bool,
    ) -> io::Result<(Server, Settings)> {
        let settings = network.read_settings(socket, address.is_ipv6(), Purpose::Accept)?;
        let server = Server {
            cookie,
            address,
            only_v6: address.is_ipv6() && socket.only_v6().unwrap_or(false),
            shared: settings.has(libc::SOL_SOCKET, libc::SO_REUSEPORT),
            barred: settings.barred,
            deferring: tcp::get_int(socket, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT).is_ok_and(|seconds| seconds > 0),
        };
        self.ports.meet(&server, fresh);
        self.ports.advertise(network.view_mut());
        Ok((server, settings))
    }
}
