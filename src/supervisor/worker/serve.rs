//! The connect worker's own thread.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_core::record::Record;
use bypassd_ipc::protocol::Channel;
use bypassd_sys::seccomp::Listener;
use bypassd_sys::table::OwnTable;

use super::receive_lock::ReceiveLock;
use crate::supervisor::call::{CallSource, Kind, Reply};
use crate::supervisor::connect::Connector;
use crate::supervisor::counters::Counters;
use crate::supervisor::decoder::Decoder;
use crate::supervisor::events::{Events, Token};
use crate::supervisor::network::Network;
use crate::supervisor::process::{Landlock, Tasks};
use crate::supervisor::{Handles, names};

/// A worker ends after this long without a call.
const IDLE: Duration = Duration::from_millis(100);

/// All that a worker knows, apart from its descriptors.
pub(crate) struct WorkerConfig {
    pub(crate) handles: Handles,
    pub(crate) record: Record,
    /// The serial number and the container of each listener.
    pub(crate) sources: Vec<(u64, String)>,
    pub(crate) receive_lock: ReceiveLock,
}

/// Ends at the first call that is not for a worker. That stays in the journal, where the supervisor finds it.
pub(crate) fn run(config: WorkerConfig, table: OwnTable, link: OwnedFd) -> io::Result<()> {
    let Handles { context, journal, .. } = &config.handles;
    let (link, events) = (Rc::new(Channel::from(link)), Rc::new(Events::new()?));
    let ((), mut fds) = link.receive()?;
    let namespaces = fds.split_off(config.sources.len().min(fds.len())).try_into();
    let mut network =
        Network::open(namespaces.map_err(|_| io::Error::from_raw_os_error(libc::EMFILE))?, &config.handles)?;
    network.configure(&config.record);
    let counters = Rc::new(Counters::new(Arc::clone(context), Arc::clone(journal), Rc::clone(&link)));
    let mut connector = Connector::new(context, &network, Rc::new(table), Rc::clone(&events), counters)?.for_worker();
    let (mut tasks, landlock) =
        (Tasks::new(Rc::clone(&events), Arc::clone(journal)), Landlock::new(Arc::clone(journal)));
    for fd in network.view().event_sockets().map(|socket| socket.0).chain([link.as_fd()]) {
        events.once(fd, Token::Orders, libc::EPOLLIN)?;
    }
    let mut sources = Vec::new();
    for ((serial, container), fd) in config.sources.into_iter().zip(fds) {
        sources.push(Rc::new(CallSource::new(serial, Listener::new(fd)?, container)));
    }
    sources.iter().for_each(|source| source.follow(&config.record));

    let (mut decoder, mut ready, mut until) = (Decoder::default(), Vec::new(), Instant::now() + IDLE);
    while Instant::now() < until {
        if events.wait(&sources, Some(until), &mut ready)? && !forget_ended(&events, &mut tasks) {
            break;
        }
        for (source, open) in ready.drain(..) {
            let mut state = config.receive_lock.lock();
            if state.is_stopped() || !open {
                return Ok(());
            }
            let Some(notification) = state.take(&source, &events, journal) else { continue };
            drop(state);
            let Ok(Some(call)) = decoder.decode(&source, notification, false) else { return Ok(()) };
            let reply = match call.kind {
                Kind::Connect => connector.connect(&call, None, &mut network, &mut tasks, &landlock),
                Kind::SockName => names::give(&call, &network, &mut tasks).unwrap_or_else(|error| call.after(&error)),
                _ => Reply::Pass,
            };
            if matches!(reply, Reply::Pass | Reply::Park(_)) {
                return Ok(());
            }
            tasks.answer(&call, reply);
            until = Instant::now() + IDLE;
        }
    }
    Ok(())
}

/// Gives whether threads that have ended are the only news.
fn forget_ended(events: &Events, tasks: &mut Tasks) -> bool {
    let (tokens, more) = events.take();
    for token in tokens {
        let Token::Exit(tid) = token else { return false };
        tasks.forget(tid);
    }
    !more
}
