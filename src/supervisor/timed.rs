//! A blocking `connect` with a time limit (`SO_SNDTIMEO`). The kernel would end it with `EALREADY`, as it has
//! started already, so we do the waiting.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::Site;
use super::call::{Call, Reply};
use super::events::Token;
use super::parked::Wait;
use crate::sys::{procfs, tcp};

/// How often we look for a signal, on behalf of a call that cannot hear one.
const LISTEN_EVERY: Duration = Duration::from_millis(10);
/// A call that has not come back for this long has been killed.
const ABANDONED: Duration = Duration::from_secs(10);

/// For such calls, by the socket's cookie: when the time is up, and when we last looked.
#[derive(Default)]
pub struct Limits(HashMap<u64, (Option<Instant>, Instant)>);

impl Site {
    /// The first answer for a connection that we have started.
    pub(super) fn under_way(&mut self, call: &Call, socket: &Socket) -> io::Result<Reply> {
        if socket.nonblocking()? {
            return Ok(Reply::Fail(libc::EINPROGRESS));
        }
        let Some(limit) = socket.write_timeout()? else { return Ok(Reply::Continue) };
        self.outbound.limits.0.retain(|_, (_, looked)| looked.elapsed() < ABANDONED);
        self.wait_until(call, socket, Instant::now().checked_add(limit))
    }

    fn wait_until(&mut self, call: &Call, socket: &Socket, end: Option<Instant>) -> io::Result<Reply> {
        if !call.source.traps.get().killable {
            return self.wait_for(socket, libc::EPOLLOUT, end);
        }
        let now = Instant::now();
        self.outbound.limits.0.insert(tcp::cookie(socket)?, (end, now));
        self.wait_for(socket, libc::EPOLLOUT, end.into_iter().chain([now + LISTEN_EVERY]).min())
    }

    pub(super) fn wait_for(&self, socket: &Socket, event: i32, deadline: Option<Instant>) -> io::Result<Reply> {
        let cookie = tcp::cookie(socket)?;
        self.events.once(socket, Token::Ready(cookie), event)?;
        Ok(Reply::Park(Wait { cookie, deadline, direct: None }))
    }

    /// The socket is ready, or the wait's deadline has come.
    pub(super) fn wait_on(&mut self, call: &Call, wait: Wait) -> io::Result<Reply> {
        let end = self.outbound.limits.0.remove(&wait.cookie).map_or(wait.deadline, |(end, _)| end);
        let (_, socket) = self.tasks.socket(call, &self.events)?;
        if tcp::cookie(&socket).ok() != Some(wait.cookie) || tcp::Info::of(&socket)?.state != tcp::SYN_SENT {
            Ok(Reply::Continue)
        } else if end.is_some_and(|end| end <= Instant::now()) {
            Ok(Reply::Fail(libc::EINPROGRESS))
        } else if procfs::is_signalled(call.tid)? {
            Ok(Reply::Fail(libc::EINTR))
        } else {
            self.wait_until(call, &socket, end)
        }
    }
}
