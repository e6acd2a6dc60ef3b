//! Logs what the filter refuses. A packet does not say which program has sent it, so that is searched for.

use std::sync::Arc;
use std::time::Duration;

use bypassd_core::access::packet::Flow;
use bypassd_core::ports::Transport;
use bypassd_sys::procfs;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Handles;
use crate::shared::access::{Member, Ruling};
use crate::shared::meter::Details;

/// Past these, a record has no program.
const MAX_SEARCHES: usize = 2;
const SEARCH_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) struct Refusals {
    handles: Handles,
    searches: Arc<Semaphore>,
}

impl Refusals {
    pub(super) fn new(handles: Handles) -> Self {
        Self { handles, searches: Arc::new(Semaphore::new(MAX_SEARCHES)) }
    }

    /// Counts it. If it gets a record, gives the work of writing that, which has to be done while its socket is open.
    pub(super) fn note(
        &self,
        member: &Member,
        ruling: Ruling,
        (flow, inbound): (Flow, bool),
        protocol: String,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let (meter, account) = (Arc::clone(&self.handles.meter), Arc::clone(&member.account));
        self.handles.counted.notify_one();
        meter.admits_ruling((&account, 0), &ruling).then_some(())?;
        let (searches, inode) = (Arc::clone(&self.searches), member.netns_inode);
        let tables = match flow.transport() {
            Some(Transport::Tcp) => Some(["tcp", "tcp6"]),
            Some(Transport::Udp) => Some(["udp", "udp6"]),
            None => None,
        };
        Some(async move {
            let search = async {
                let (tables, permit) = (tables.filter(|_| !inbound)?, searches.acquire_owned().await);
                let find = move || {
                    (
                        procfs::holder(inode, tables, flow.from.port()).and_then(|found| procfs::program(found).ok()),
                        permit,
                    )
                        .0
                };
                spawn_blocking(find).await.ok()?
            };
            let details = Details::new(inbound, if inbound { [flow.to, flow.from] } else { [flow.from, flow.to] });
            let program = timeout(SEARCH_TIMEOUT, search).await.ok().flatten();
            meter.log_ruling((&account, 0), ruling, &Details { program, ..details }, Some(protocol));
        })
    }
}
