//! `connect` through a proxy. The call waits for the proxy's handshake, and the program then gets that socket. A call
//! that cannot wait takes the bridge, where the filter diverts it to a relay.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bypassd_sys::process::Tid;
use bypassd_sys::sockaddr::for_family;
use bypassd_sys::{procfs, tcp};
use socket2::Socket;

use super::Attempt;
use super::timed::{SIGNAL_POLL, wait_for};
use crate::shared::access::{Subject, Tunnel};
use crate::supervisor::call::Reply;
use crate::supervisor::events::Events;

/// A call that is not meant to block waits only for a proxy whose last handshake was this quick, and only this long.
const QUICK: Duration = Duration::from_millis(20);
const SHORT_WAIT: Duration = Duration::from_millis(250);
const MAX_DIALS: usize = 256;

pub(super) struct Dial {
    asker: (Tid, SocketAddr),
    proxy: SocketAddr,
    socket: Socket,
    cookie: u64,
    tunnel: Tunnel,
}

pub(super) enum Dialling {
    /// With the proxy's address.
    Open(Socket, SocketAddr),
    Wait(Reply),
    Refused(io::Error),
    Relay,
}

#[derive(Default)]
pub(super) struct Dials(Vec<Dial>);

fn begin(attempt: &Attempt<'_>, subject: Subject<'_>, is_patient: bool) -> Option<Dial> {
    let last = subject.interception()?.last_tunnel().filter(|last| is_patient || last.took < QUICK)?;
    let ipv6 = attempt.ipv6 || last.proxy.is_ipv6();
    let (socket, tunnel) = (tcp::tcp_socket(ipv6).ok()?, subject.tunnel(attempt.connect.to)?);
    ipv6.then(|| socket.set_only_v6(false))
        .transpose()
        .and_then(|_| tcp::start(&socket, for_family(last.proxy, ipv6)))
        .ok()?;
    let asker = (attempt.call.tid, attempt.connect.to);
    Some(Dial { asker, proxy: last.proxy, cookie: tcp::cookie(&socket).ok()?, socket, tunnel })
}

impl Dials {
    pub(super) fn has(&self, cookie: u64) -> bool {
        self.0.iter().any(|dial| dial.cookie == cookie)
    }

    /// The one that an earlier try of this call has begun. Those whose calls never came back go too.
    pub(super) fn take(&mut self, asker: (Tid, SocketAddr)) -> Option<Dial> {
        let is_abandoned = |dial: &Dial| dial.asker.0 == asker.0 || dial.tunnel.began.elapsed() > 2 * Tunnel::TIMEOUT;
        self.0.retain(|dial| dial.asker == asker || !is_abandoned(dial));
        Some(self.0.swap_remove(self.0.iter().position(|dial| dial.asker == asker)?))
    }

    /// `earlier` is from [`Self::take`].
    pub(super) fn advance(
        &mut self,
        events: &Events,
        attempt: &Attempt<'_>,
        subject: Subject<'_>,
        earlier: Option<Dial>,
    ) -> io::Result<Dialling> {
        let is_patient = attempt.is_patient()?;
        let new = || (self.0.len() < MAX_DIALS).then(|| begin(attempt, subject, is_patient))?;
        let Some(mut dial) = earlier.or_else(new) else { return Ok(Dialling::Relay) };
        let (advanced, now) = (dial.tunnel.advance(&dial.socket), Instant::now());
        let end = dial.tunnel.began + if is_patient { Tunnel::TIMEOUT } else { SHORT_WAIT };
        let is_waiting = advanced.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        // Such a call hears no signal while it is parked.
        let is_deaf = is_patient && attempt.call.source.traps().killable;
        if is_waiting && now < end && !(is_deaf && procfs::is_signalled(attempt.call.tid)?) {
            let event = if dial.tunnel.awaits_reply() { libc::EPOLLIN } else { libc::EPOLLOUT };
            let reply = wait_for(events, &dial.socket, event, Some(if is_deaf { now + SIGNAL_POLL } else { end }))?;
            self.0.push(dial);
            return Ok(Dialling::Wait(reply));
        }
        subject.interception().inspect(|found| found.note_tunnel(dial.proxy, &dial.tunnel));
        Ok(match advanced {
            Ok(()) => {
                events.unwatch(&dial.socket);
                Dialling::Open(dial.socket, dial.proxy)
            }
            Err(_) if is_waiting && is_patient && now >= end => Dialling::Refused(io::ErrorKind::TimedOut.into()),
            // The filter looks the proxy's name up again.
            Err(error) if is_waiting || error.raw_os_error().is_some() => Dialling::Relay,
            Err(error) => Dialling::Refused(error),
        })
    }
}
