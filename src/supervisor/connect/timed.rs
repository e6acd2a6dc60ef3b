//! A blocking `connect` with a time limit (`SO_SNDTIMEO`). The kernel would end it with `EALREADY`, as it has
//! started already, so we do the waiting.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use bypassd_sys::{procfs, tcp};
use socket2::Socket;

use crate::supervisor::call::{Call, Reply};
use crate::supervisor::events::{Events, Token};
use crate::supervisor::parked::Wait;
use crate::supervisor::process::Tasks;

/// How often we look for a signal, on behalf of a call that cannot hear one.
pub(super) const SIGNAL_POLL: Duration = Duration::from_millis(10);
/// A call that has not come back for this long has been killed.
const ABANDONED: Duration = Duration::from_secs(10);

/// For such calls, by the socket's cookie: when the time is up, and when we last looked.
#[derive(Default)]
pub(crate) struct TimedConnects(HashMap<u64, (Option<Instant>, Instant)>);

/// Parks a call until the socket has this event.
pub(crate) fn wait_for(events: &Events, socket: &Socket, event: i32, deadline: Option<Instant>) -> io::Result<Reply> {
    let cookie = tcp::cookie(socket)?;
    events.once(socket, Token::Ready(cookie), event)?;
    Ok(Reply::Park(Wait { cookie, deadline, direct: None }))
}

impl TimedConnects {
    /// The first answer for a connection that we have started.
    pub(crate) fn under_way(&mut self, events: &Events, call: &Call, socket: &Socket) -> io::Result<Reply> {
        if socket.nonblocking()? {
            return Ok(Reply::Fail(libc::EINPROGRESS));
        }
        let Some(limit) = socket.write_timeout()? else { return Ok(Reply::Continue) };
        self.0.retain(|_, (_, looked)| looked.elapsed() < ABANDONED);
        self.wait_until(events, call, socket, Instant::now().checked_add(limit))
    }

    fn wait_until(&mut self, events: &Events, call: &Call, socket: &Socket, end: Option<Instant>) -> io::Result<Reply> {
        if !call.source.traps().killable {
            return wait_for(events, socket, libc::EPOLLOUT, end);
        }
        let now = Instant::now();
        self.0.insert(tcp::cookie(socket)?, (end, now));
        wait_for(events, socket, libc::EPOLLOUT, end.into_iter().chain([now + SIGNAL_POLL]).min())
    }

    /// The socket is ready, or the wait's deadline has come.
    pub(crate) fn wait_on(&mut self, events: &Events, call: &Call, wait: Wait, tasks: &mut Tasks) -> io::Result<Reply> {
        let end = self.0.remove(&wait.cookie).map_or(wait.deadline, |(end, _)| end);
        let (_, socket) = tasks.socket(call)?;
        if tcp::cookie(&socket).ok() != Some(wait.cookie) || tcp::Info::of(&socket)?.state != tcp::SYN_SENT {
            Ok(Reply::Continue)
        } else if end.is_some_and(|end| end <= Instant::now()) {
            Ok(Reply::Fail(libc::EINPROGRESS))
        } else if procfs::is_signalled(call.tid)? {
            Ok(Reply::Fail(libc::EINTR))
        } else {
            self.wait_until(events, call, &socket, end)
        }
    }
}
