//! Keeping a program's own Landlock rules for the `connect` and `bind` calls that the daemon makes for it.
//!
//! The kernel does not tell which domain a process is in. So `landlock_restrict_self` is trapped: the daemon keeps the
//! rule set, and gives the process a mark that its children inherit. A child of the daemon's then enters the same rule
//! sets, and the kernel judges that child.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use crate::switched::{self, Guard};
use crate::sys::process::{TargetFd, Tid};
use crate::sys::{fork, landlock, procfs, tcp};

const MOST_DOMAINS: usize = 128;
/// The kernel's own limit.
const MOST_LAYERS: usize = 16;
/// Marks count down from here, with the time since boot. So each is lower than all before it, even after a restart.
const FIRST_MARK: u64 = 1 << 62;
/// `LANDLOCK_RESTRICT_SELF_TSYNC`.
const ALL_THREADS: u64 = 1 << 3;

#[derive(Clone)]
struct Layer {
    rule_set: Rc<OwnedFd>,
    /// The other threads of the process at that time. They share the mark, but not the rules.
    exempt: Vec<Tid>,
}

/// By mark.
#[derive(Default)]
pub struct Domains(BTreeMap<u64, Vec<Layer>>);

fn number(fd: &OwnedFd) -> TargetFd {
    TargetFd(fd.as_raw_fd())
}

impl Domains {
    /// `None` for a mark that an earlier daemon gave, or that the program has lowered.
    fn layers(&self, tid: Tid) -> Option<&[Layer]> {
        match landlock::mark_of(tid).ok()? {
            mark if Some(mark) == landlock::mark_of(Tid::current()).ok() => Some(&[]),
            mark => self.0.get(&mark).map(Vec::as_slice),
        }
    }

    /// Notes that the thread is about to enter a rule set.
    pub fn enter(&mut self, tid: Tid, rule_set: OwnedFd, flags: u64, netns_inode: u64) -> io::Result<()> {
        let Some(mut layers) = self.layers(tid).map(<[_]>::to_vec) else { return Ok(()) };
        let is_same = |layer: &&mut Layer| {
            Tid::current().is_same_file(number(&layer.rule_set), number(&rule_set)).unwrap_or(false)
        };
        // Go, for one, has each of its threads enter the same rule set.
        match layers.last_mut().filter(is_same) {
            Some(layer) => layer.exempt.retain(|&other| other != tid),
            None => {
                let exempt = procfs::threads(tid).filter(|&other| other != tid && flags & ALL_THREADS == 0).collect();
                layers.push(Layer { rule_set: Rc::new(rule_set), exempt });
            }
        }
        if self.0.len() >= MOST_DOMAINS {
            let used: HashSet<_> = procfs::processes_in(netns_inode).flat_map(landlock::mark_of).collect();
            self.0.retain(|mark, _| used.contains(mark));
        }
        let mark = FIRST_MARK - Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME)?).as_micros() as u64;
        landlock::set_mark(tid, mark)?;
        if self.0.len() < MOST_DOMAINS && layers.len() <= MOST_LAYERS {
            self.0.insert(mark, layers);
        }
        Ok(())
    }

    /// `None` if the thread is under rules that we do not know.
    pub fn rule_sets(&self, tid: Tid) -> Option<Vec<BorrowedFd<'_>>> {
        let layers = self.layers(tid)?.iter().filter(|layer| !layer.exempt.contains(&tid));
        Some(layers.map(|layer| layer.rule_set.as_fd()).collect())
    }

    /// Whether the thread's rules are known to allow connections to the port.
    pub fn allow_connect(&self, tid: Tid, port: u16) -> bool {
        let Some(rule_sets) = self.rule_sets(tid) else { return false };
        let probe = || {
            let socket = switched::tcp_socket(false)?;
            Guard::DEAD.pin(&socket).and_then(|()| landlock::restrict(&rule_sets))?;
            // Landlock goes by the port alone, and has its say before the kernel finds that the socket has no way out.
            let tried = tcp::start(&socket, SocketAddr::from((Ipv4Addr::new(192, 0, 2, 1), port)));
            tried.or_else(|error| if error.raw_os_error() == Some(libc::EACCES) { Err(error) } else { Ok(()) })
        };
        rule_sets.is_empty() || fork::in_copy(probe).is_ok()
    }
}
