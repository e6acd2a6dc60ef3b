//! `connect` to a container on another host.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bypassd_core::policy::{Reason, Route};
use bypassd_sys::process::Tid;
use bypassd_sys::sockaddr::for_family;
use bypassd_sys::tcp;
use socket2::Socket;

use super::Attempt;
use super::timed::wait_for;
use crate::net::switched::Settings;
use crate::shared::peers::table::NodeRoute;
use crate::shared::peers::ticket::{ProbeReply, Purpose};
use crate::supervisor::call::Reply;
use crate::supervisor::events::Events;

/// How long a call waits to hear whether a port is open, before it dials anyway: one that is not meant to block for
/// long, and any other.
pub(super) const TIMEOUT: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(2)];
const MAX_PROBES: usize = 256;
/// A node that has just died gives an error after 15 s, rather than two minutes.
const SYN_RETRIES: i32 = 3;
/// Without Fast Open, the supervisor itself waits this long for the handshake.
const HANDSHAKE: Duration = Duration::from_millis(1500);

/// The connection to another node, and the bytes that tell its daemon where the connection goes from there.
pub(crate) struct FirstHop {
    node: SocketAddr,
    ticket: Vec<u8>,
}

impl FirstHop {
    /// `client` is the address that the server is to see.
    pub(crate) fn new(node: &NodeRoute, purpose: Purpose, client: SocketAddr) -> Self {
        Self { node: node.node, ticket: node.ticket(purpose, client).as_ref().into() }
    }

    pub(crate) fn node(&self) -> SocketAddr {
        self.node
    }

    /// Starts to connect, with the ticket ahead of all that the program sends. Fast Open is the one way to queue
    /// bytes before the handshake; the other end need not have it.
    pub(crate) fn start(&self, socket: &Socket, ipv6: bool, settings: &Settings) -> io::Result<()> {
        let node = for_family(self.node, ipv6);
        if ipv6 && self.node.is_ipv4() {
            socket.set_only_v6(false)?;
        }
        if !settings.has(libc::IPPROTO_TCP, libc::TCP_SYNCNT) {
            tcp::set_int(socket, libc::IPPROTO_TCP, libc::TCP_SYNCNT, SYN_RETRIES)?;
        }
        tcp::set_int(socket, libc::IPPROTO_TCP, libc::TCP_FASTOPEN_NO_COOKIE, 1)?;
        let sent = match socket.send_to_with_flags(&self.ticket, &node.into(), libc::MSG_FASTOPEN | libc::MSG_NOSIGNAL)
        {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => tcp::start(socket, node).map(|()| 0)?,
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => 0,
            sent => sent?,
        };
        let rest = &self.ticket[sent..];
        let send_rest = || socket.send_with_flags(rest, libc::MSG_NOSIGNAL).is_ok_and(|size| size == rest.len());
        if rest.is_empty() || (tcp::await_handshake(socket, HANDSHAKE) && send_rest()) {
            return Ok(());
        }
        tcp::disconnect(socket)?;
        Err(io::ErrorKind::HostUnreachable.into())
    }
}

/// A question to a node about a port that the catalog does not list. It outlives a call that a signal repeats.
pub(crate) struct Probe {
    asker: (Tid, SocketAddr),
    socket: Socket,
    cookie: u64,
    deadline: Instant,
}

/// What comes of asking a node about a port.
pub(crate) enum Probing {
    Dial,
    Tunnel,
    Wait(Reply),
    /// The call fails with this `errno`.
    Refuse(i32, Reason),
}

#[derive(Default)]
pub(crate) struct Probes(Vec<Probe>);

impl Probes {
    pub(crate) fn has(&self, cookie: u64) -> bool {
        self.0.iter().any(|probe| probe.cookie == cookie)
    }

    /// The one that an earlier try of this call has sent. Those whose calls never came back go too.
    pub(crate) fn take(&mut self, asker: (Tid, SocketAddr)) -> Option<Probe> {
        self.0.first()?;
        let now = Instant::now();
        self.0.retain(|probe| now < probe.deadline + TIMEOUT[1] && (probe.asker.0 != asker.0 || probe.asker == asker));
        Some(self.0.swap_remove(self.0.iter().position(|probe| probe.asker == asker)?))
    }

    /// Finds out whether the port is open, unless the catalog lists it. `earlier` is from [`Self::take`].
    pub(crate) fn ask(
        &mut self,
        events: &Events,
        attempt: &Attempt<'_>,
        route: Route,
        node: &NodeRoute,
        earlier: Option<Probe>,
    ) -> io::Result<Probing> {
        if node.listed || self.0.len() >= MAX_PROBES {
            return Ok(Probing::Dial);
        }
        let first_hop = || FirstHop::new(node, Purpose::Probe, (route.source, attempt.connect.bound_port).into());
        let Ok(probe) = earlier.map_or_else(|| send_probe(attempt, &first_hop(), route), Ok) else {
            return Ok(Probing::Refuse(libc::EHOSTUNREACH, Reason::HostRoute));
        };
        let mut answer = [0];
        let heard = match io::Read::read(&mut &probe.socket, &mut answer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                if probe.deadline <= Instant::now() {
                    return Ok(Probing::Dial);
                }
                let reply = wait_for(events, &probe.socket, libc::EPOLLIN, Some(probe.deadline))?;
                self.0.push(probe);
                return Ok(Probing::Wait(reply));
            }
            Ok(1) => ProbeReply::from_byte(answer[0]),
            _ => None,
        };
        Ok(match heard {
            Some(ProbeReply::Open) => Probing::Dial,
            Some(ProbeReply::Closed) => Probing::Refuse(attempt.refusal(route)?, Reason::NoListener),
            Some(ProbeReply::Unswitched) => Probing::Tunnel,
            Some(ProbeReply::NoContainer) => Probing::Refuse(libc::EHOSTUNREACH, Reason::NoContainer),
            None => Probing::Refuse(libc::EHOSTUNREACH, Reason::NoNode),
        })
    }
}

fn send_probe(attempt: &Attempt<'_>, first_hop: &FirstHop, route: Route) -> io::Result<Probe> {
    let socket = tcp::tcp_socket(first_hop.node.is_ipv6())?;
    if route.pinned {
        tcp::bind_to_interface(&socket, route.interface)?;
    }
    first_hop.start(&socket, first_hop.node.is_ipv6(), &Settings::default())?;
    let asker = (attempt.call.tid, attempt.connect.to);
    let deadline = Instant::now() + TIMEOUT[usize::from(attempt.is_patient()?)];
    Ok(Probe { asker, cookie: tcp::cookie(&socket)?, socket, deadline })
}
