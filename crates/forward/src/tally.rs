//! What a service has to tell the daemon of the clients that it relays.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use bypassd_core::policy::Reason;
use bypassd_core::ports::Transport;
use bypassd_ipc::protocol::{Flow, FromHelper};
use bypassd_sys::{lock, tcp};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::dial::{Client, Dialled};

/// As many fit into one message.
const MAX_FLOWS: usize = 256;

/// What is yet to be sent.
#[derive(Default)]
struct News {
    refused: u64,
    relayed: BTreeMap<Reason, u64>,
    flows: Vec<Flow>,
    left_out: u64,
    denied: Vec<(Transport, SocketAddr, u16)>,
    more_denied: u64,
}

#[derive(Default)]
struct State {
    news: Option<News>,
    logs: bool,
    /// Of the flows that have ended, and did not cross the bridge.
    bytes: [u64; 2],
}

pub struct Tally {
    state: Mutex<State>,
    /// Is written to when there comes to be news.
    event: EventFd,
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}

impl Tally {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { state: Mutex::default(), event: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)? }))
    }

    fn note(&self, change: impl FnOnce(&mut News)) {
        change(lock(&self.state).news.get_or_insert_with(|| (self.event.write(1), News::default()).1));
    }

    fn log(&self, flow: &Flow) {
        if lock(&self.state).logs {
            self.note(|news| match news.flows.len() < MAX_FLOWS {
                true => news.flows.push(flow.clone()),
                false => news.left_out += 1,
            });
        }
    }

    pub fn set_logging(&self, logs: bool) {
        lock(&self.state).logs = logs;
    }

    /// A client has been dropped at a limit.
    pub fn refuse(&self) {
        self.note(|news| news.refused += 1);
    }

    /// A policy refuses the client, or would.
    pub(crate) fn deny(&self, client: &Client) {
        self.note(|news| match news.denied.len() < MAX_FLOWS {
            true => news.denied.push((client.transport, client.peer, client.port)),
            false => news.more_denied += 1,
        });
    }

    /// Counts a client that could not be relayed, unless that was for want of a server.
    pub(crate) fn fail(&self, error: &io::Error) {
        use io::ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable};
        if !matches!(error.kind(), ConnectionRefused | HostUnreachable | NetworkUnreachable) {
            self.refuse();
        }
    }

    pub(crate) fn begin(self: &Arc<Self>, client: &Client, dialled: &Dialled) -> Tracked {
        let &Client { transport, reason, peer, .. } = client;
        let &Dialled { shown, server, crosses_bridge, .. } = dialled;
        let id = tcp::cookie(&dialled.socket).unwrap_or_default();
        let flow = Flow { id, transport, reason, peer, shown, server, began: now(), ended: None, bytes: [0; 2] };
        if !client.is_counted {
            self.note(|news| *news.relayed.entry(reason).or_default() += 1);
        }
        self.log(&flow);
        Tracked { flow, crosses_bridge, tally: Arc::clone(self), _rule: dialled.rule.clone() }
    }

    pub(crate) fn bytes(&self) -> [u64; 2] {
        lock(&self.state).bytes
    }

    pub fn has_news(&self) -> bool {
        lock(&self.state).news.is_some()
    }

    pub fn take_news(&self) -> Vec<FromHelper> {
        let News { refused, relayed, flows, left_out, denied, more_denied } =
            lock(&self.state).news.take().unwrap_or_default();
        let relayed = relayed.into_iter().map(|(reason, count)| FromHelper::Relayed(reason, count));
        let flows = (!flows.is_empty()).then_some(FromHelper::Flows(flows, left_out));
        let denied = (!denied.is_empty()).then_some(FromHelper::Denied(denied, more_denied));
        (refused > 0)
            .then_some(FromHelper::Refused(refused))
            .into_iter()
            .chain(relayed)
            .chain(flows)
            .chain(denied)
            .collect()
    }
}

impl AsFd for Tally {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// An open flow. Dropping it tells the tally of its end.
pub(crate) struct Tracked {
    pub(crate) flow: Flow,
    crosses_bridge: bool,
    tally: Arc<Tally>,
    _rule: Option<Arc<()>>,
}

impl Tracked {
    /// Adds its bytes, unless the container's interface has counted them.
    pub(crate) fn add_to(&self, total: &mut [u64; 2]) {
        if !self.crosses_bridge {
            *total = [0, 1].map(|index| total[index] + self.flow.bytes[index]);
        }
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        self.flow.ended = Some(now());
        self.add_to(&mut lock(&self.tally.state).bytes);
        self.tally.log(&self.flow);
    }
}
