//! Keeping a program's own Landlock rules for the `connect` and `bind` calls that the daemon makes for it.
//!
//! The kernel does not tell which domain a process is in. So `landlock_restrict_self` is trapped: the daemon keeps the
//! rule set, and gives the process a mark that its children inherit. A child of the daemon's then enters the same rule
//! sets, and the kernel judges that child.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bypassd_sys::process::{TargetFd, Tid};
use bypassd_sys::{fork, landlock, procfs, tcp};
use nix::time::{ClockId, clock_gettime};

use super::Tasks;
use crate::net::switched::Guard;
use crate::shared::journal::{Journal, Used};
use crate::supervisor::call::{Call, Reply};

const MAX_DOMAINS: usize = 128;
/// The kernel's own limit.
const MAX_LAYERS: usize = 16;
/// Marks count down from here, with the time since boot. So each is lower than all before it, even after a restart.
const FIRST_MARK: u64 = 1 << 62;
/// `LANDLOCK_RESTRICT_SELF_TSYNC`.
const ALL_THREADS: u64 = 1 << 3;

#[derive(Clone)]
struct Layer {
    rule_set: Arc<OwnedFd>,
    /// The other threads of the process at that time. They share the mark, but not the rules.
    exempt: Vec<Tid>,
}

pub(crate) struct Landlock {
    journal: Arc<Journal>,
    /// By mark.
    domains: BTreeMap<u64, Vec<Layer>>,
}

fn number(fd: &OwnedFd) -> TargetFd {
    TargetFd(fd.as_raw_fd())
}

impl Landlock {
    pub(crate) fn new(journal: Arc<Journal>) -> Self {
        Self { journal, domains: BTreeMap::new() }
    }

    /// `landlock_restrict_self`. Whatever is wrong with its arguments is the kernel's to report.
    pub(crate) fn restrict_self(&mut self, call: &Call, tasks: &mut Tasks, netns_inode: u64) -> Reply {
        let rule_set = match tasks.socket(call) {
            Ok((_, file)) if landlock::is_rule_set(file.as_fd()) => file,
            Err(error) if error.raw_os_error() != Some(libc::EBADF) => return Reply::Fail(libc::ENOMEM),
            _ => return Reply::Continue,
        };
        self.journal.note(Used::Landlock);
        // If the mark cannot be set, the process has a lower one already, which stands for unknown rules.
        let _ = self.enter(call.tid, rule_set.into(), call.args[1], netns_inode);
        Reply::Continue
    }

    /// `None` for a mark that an earlier daemon gave, or that the program has lowered.
    fn layers(&self, tid: Tid) -> Option<&[Layer]> {
        match landlock::mark_of(tid).ok()? {
            mark if Some(mark) == landlock::mark_of(Tid::current()).ok() => Some(&[]),
            mark => self.domains.get(&mark).map(Vec::as_slice),
        }
    }

    /// Notes that the thread is about to enter a rule set.
    fn enter(&mut self, tid: Tid, rule_set: OwnedFd, flags: u64, netns_inode: u64) -> io::Result<()> {
        let Some(mut layers) = self.layers(tid).map(<[_]>::to_vec) else { return Ok(()) };
        let is_same = |layer: &&mut Layer| {
            Tid::current().is_same_file(number(&layer.rule_set), number(&rule_set)).unwrap_or(false)
        };
        // Go, for one, has each of its threads enter the same rule set.
        match layers.last_mut().filter(is_same) {
            Some(layer) => layer.exempt.retain(|&other| other != tid),
            None => {
                let exempt = procfs::threads(tid).filter(|&other| other != tid && flags & ALL_THREADS == 0).collect();
                layers.push(Layer { rule_set: Arc::new(rule_set), exempt });
            }
        }
        if self.domains.len() >= MAX_DOMAINS {
            let used: HashSet<_> = procfs::processes_in(netns_inode).flat_map(landlock::mark_of).collect();
            self.domains.retain(|mark, _| used.contains(mark));
        }
        let mark = FIRST_MARK - Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME)?).as_micros() as u64;
        landlock::set_mark(tid, mark)?;
        if self.domains.len() < MAX_DOMAINS && layers.len() <= MAX_LAYERS {
            self.domains.insert(mark, layers);
        }
        Ok(())
    }

    /// `None` if the thread is under rules that we do not know.
    pub(crate) fn rule_sets(&self, tid: Tid) -> Option<Vec<BorrowedFd<'_>>> {
        if !self.journal.has_seen(Used::Landlock) {
            return Some(Vec::new());
        }
        let layers = self.layers(tid)?.iter().filter(|layer| !layer.exempt.contains(&tid));
        Some(layers.map(|layer| layer.rule_set.as_fd()).collect())
    }

    /// Whether the thread's rules are known to allow connections to the port.
    pub(crate) fn allow_connect(&self, tid: Tid, port: u16) -> bool {
        let Some(rule_sets) = self.rule_sets(tid) else { return false };
        let probe = || {
            let socket = tcp::tcp_socket(false)?;
            Guard::DEAD.pin(&socket).and_then(|()| landlock::restrict(&rule_sets))?;
            // Landlock goes by the port alone, and has its say before the kernel finds that the socket has no way out.
            let tried = tcp::start(&socket, SocketAddr::from((Ipv4Addr::new(192, 0, 2, 1), port)));
            tried.or_else(|error| if error.raw_os_error() == Some(libc::EACCES) { Err(error) } else { Ok(()) })
        };
        rule_sets.is_empty() || fork::run_in_child(probe).is_ok()
    }
}
