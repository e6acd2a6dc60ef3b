//! `connect` to a container on another host.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::Site;
use super::call::Reply;
use super::connect::{Attempt, Stop, route};

use crate::cluster::{self, Probed, Purpose};
use crate::policy::{Reason, Route};
use crate::switched::{self, Settings};
use crate::sys::process::Tid;
use crate::sys::sockaddr::for_family;
use crate::sys::tcp;

/// How long a call waits to hear whether a port is open, before it dials anyway: one that is not meant to block for
/// long, and any other.
const PATIENCE: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(2)];
const MOST_PROBES: usize = 256;
/// A node that has just died gives an error after 15 s, rather than two minutes.
const SYN_RETRIES: i32 = 3;
/// Without Fast Open, the supervisor itself waits this long for the handshake.
const HANDSHAKE: Duration = Duration::from_millis(1500);

/// The stretch to another node, and the bytes that tell its daemon where the connection goes from there.
pub struct Leg {
    pub node: SocketAddr,
    ticket: Vec<u8>,
}

impl Leg {
    /// Starts to connect, with the ticket ahead of all that the program sends. Fast Open is the one way to queue
    /// bytes before the handshake; the other end need not have it.
    pub fn start(&self, socket: &Socket, ipv6: bool, settings: &Settings) -> io::Result<()> {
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
struct Probe {
    asker: (Tid, SocketAddr),
    socket: Socket,
    cookie: u64,
    deadline: Instant,
}

#[derive(Default)]
pub struct Probes(Vec<Probe>);

impl Probes {
    pub fn has(&self, cookie: u64) -> bool {
        self.0.iter().any(|probe| probe.cookie == cookie)
    }

    /// The one that an earlier try of this call has sent. Those whose calls never came back go too.
    fn take(&mut self, asker: (Tid, SocketAddr)) -> Option<Probe> {
        let now = Instant::now();
        self.0.retain(|probe| now < probe.deadline + PATIENCE[1] && (probe.asker.0 != asker.0 || probe.asker == asker));
        Some(self.0.swap_remove(self.0.iter().position(|probe| probe.asker == asker)?))
    }
}

fn send_probe(attempt: &Attempt<'_>, leg: &Leg, route: Route) -> io::Result<Probe> {
    let socket = switched::tcp_socket(leg.node.is_ipv6())?;
    if route.pinned {
        tcp::bind_to_interface(&socket, route.interface)?;
    }
    leg.start(&socket, leg.node.is_ipv6(), &Settings::default())?;
    let patient = !attempt.socket.nonblocking()? && attempt.socket.write_timeout()?.is_none();
    let (asker, deadline) = ((attempt.call.tid, attempt.to), Instant::now() + PATIENCE[usize::from(patient)]);
    Ok(Probe { asker, cookie: tcp::cookie(&socket)?, socket, deadline })
}

impl Site {
    pub(super) fn connect_remote(&mut self, attempt: Attempt<'_>, network: &str) -> Result<Reply, Stop> {
        let (call, to, (address, port)) = (attempt.call, attempt.to, attempt.bound);
        let earlier = self.outbound.probes.take((call.tid, to));
        let way = match cluster::way_to(network, to) {
            Ok(way) => way,
            Err(reason) => return Ok(self.refuse(call, libc::EHOSTUNREACH, reason)),
        };
        let route = route(self.view.remote(call.source.cap.get(), port, to, way.node.ip(), None))?;
        if address.is_some_and(|address| address != route.source) {
            return Err(Reason::OwnRoute.into());
        }
        if attempt.ipv6 && to.is_ipv4() && attempt.socket.only_v6()? {
            return Ok(Reply::Continue);
        }
        let leg =
            |purpose| Leg { node: way.node, ticket: way.ticket(purpose, (route.source, port).into()).as_ref().into() };
        if !way.listed && self.outbound.probes.0.len() < MOST_PROBES {
            let Ok(probe) = earlier.map_or_else(|| send_probe(&attempt, &leg(Purpose::Probe), route), Ok) else {
                return Ok(self.refuse(call, libc::EHOSTUNREACH, Reason::HostRoute));
            };
            if let Some(reply) = self.heed(&attempt, route, probe)? {
                return Ok(reply);
            }
        }
        self.switch(attempt, route, Some(&leg(Purpose::Connect)))
    }

    /// `None` says to dial.
    fn heed(&mut self, attempt: &Attempt<'_>, route: Route, probe: Probe) -> io::Result<Option<Reply>> {
        let mut answer = [0];
        let heard = match io::Read::read(&mut &probe.socket, &mut answer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                if probe.deadline <= Instant::now() {
                    return Ok(None);
                }
                let reply = self.wait_for(&probe.socket, libc::EPOLLIN, Some(probe.deadline))?;
                self.outbound.probes.0.push(probe);
                return Ok(Some(reply));
            }
            Ok(1) => Probed::from_byte(answer[0]),
            _ => None,
        };
        Ok(match heard {
            Some(Probed::Open) => None,
            Some(Probed::Closed) => {
                // A non-blocking program expects the refusal later. Nothing listens on the container's own port 0.
                let nobody = for_family((route.source, 0).into(), attempt.ipv6);
                let later = attempt.socket.nonblocking()? && tcp::start(&attempt.socket, nobody).is_ok();
                Some(self.refuse(
                    attempt.call,
                    if later { libc::EINPROGRESS } else { libc::ECONNREFUSED },
                    Reason::NoListener,
                ))
            }
            Some(Probed::NoContainer) => Some(self.refuse(attempt.call, libc::EHOSTUNREACH, Reason::NoContainer)),
            None => Some(self.refuse(attempt.call, libc::EHOSTUNREACH, Reason::NoNode)),
        })
    }
}
