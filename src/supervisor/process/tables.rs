//! The descriptor tables of the processes that have made trapped calls lately, with their epoll instances.

use std::sync::Arc;

use bypassd_sys::process::{PidFd, Tid};
use bypassd_sys::procfs;
use parking_lot::Mutex;

use super::epolls::Epolls;

const MAX_TABLES: usize = 32;

/// A descriptor table, known by the process that has it. Threads come and go too quickly to hold its state.
struct Table {
    leader: Tid,
    handle: PidFd,
    epolls: Arc<Mutex<Epolls>>,
}

/// The most recent comes last.
#[derive(Default)]
pub(crate) struct Tables(Mutex<Vec<Table>>);

impl Tables {
    /// What we know of the epoll instances in this thread's table.
    pub(crate) fn of(&self, tid: Tid) -> Option<Arc<Mutex<Epolls>>> {
        let mut tables = self.0.lock();
        let shares = |leader| tid.shares_descriptors_with(leader).unwrap_or(false);
        if let Some(index) = tables.iter().rposition(|table| shares(table.leader) && table.handle.is_alive()) {
            tables[index..].rotate_left(1);
        } else {
            let leader = Some(Tid(procfs::status(tid, "Tgid", 0).ok()? as i32)).filter(|&leader| shares(leader))?;
            let handle = PidFd::of_process(leader).ok()?;
            tables.retain(|table| table.handle.is_alive());
            if tables.len() == MAX_TABLES {
                tables.remove(0);
            }
            tables.push(Table { leader, handle, epolls: Arc::default() });
        }
        tables.last().map(|table| Arc::clone(&table.epolls))
    }
}
