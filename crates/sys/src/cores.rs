//! Which cores a thread may run on.

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

/// The cores of the main thread, which is never pinned.
fn of_process() -> nix::Result<CpuSet> {
    sched_getaffinity(Pid::this())
}

/// The cores that this process may use, starting with the one that this thread is on.
pub fn allowed() -> Vec<usize> {
    let (set, current) = (of_process().unwrap_or_default(), sched_getcpu().unwrap_or(0));
    (current..CpuSet::count()).chain(0..current).filter(|&core| set.is_set(core) == Ok(true)).collect()
}

/// Keeps this thread on one core or, with `None`, frees it again. If the kernel refuses, the thread is only slower.
pub fn pin(core: Option<usize>) {
    let mut one = CpuSet::new();
    let set = core.map_or_else(of_process, |core| one.set(core).map(|()| one));
    let _ = set.and_then(|set| sched_setaffinity(Pid::from_raw(0), &set));
}

/// Runs `work` without this thread's pin, which a process that it starts would inherit.
pub fn unpinned<T>(work: impl FnOnce() -> T) -> T {
    let before = sched_getaffinity(Pid::from_raw(0));
    pin(None);
    let result = work();
    let _ = before.and_then(|set| sched_setaffinity(Pid::from_raw(0), &set));
    result
}
