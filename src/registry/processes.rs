//! Finding out from `/proc` what runs in a container's network namespace.

use bypassd_core::record::Record;
use bypassd_sys::process::Tid;
use bypassd_sys::procfs;

/// A field of a `stat` file, counted from the one after the name.
const START_TIME: usize = 19;

/// Podman's helpers and the daemon's children enter a network namespace too. Only the container's own processes have
/// files such as `/etc/hostname` mounted from its bundle, `…/ID/userdata`.
pub(crate) fn processes_of(record: &Record, container: &str) -> impl Iterator<Item = Tid> + use<> {
    let bundle = format!("/{container}/userdata/");
    procfs::processes_in(record.netns_inode).filter(move |process| {
        let mounts = std::fs::read(format!("/proc/{}/mountinfo", process.0)).unwrap_or_default();
        let mounts = String::from_utf8_lossy(&mounts);
        mounts.lines().filter_map(|mount| mount.split(' ').nth(3)).any(|root| root.contains(&bundle))
    })
}

/// The owner's first process, with whose end the container ends, and that one's parent, which is conmon.
pub(crate) fn first_process(record: &Record) -> Option<[Tid; 2]> {
    let started = |process: &Tid| procfs::stat(&format!("/proc/{}", process.0), START_TIME)?.1.parse::<u64>().ok();
    let first =
        processes_of(record, &record.owner).min_by_key(|process| (started(process).unwrap_or(u64::MAX), process.0))?;
    Some([first, Tid(procfs::status(first, "PPid", 0).ok()? as i32)])
}

pub(crate) fn is_running(record: &Record, container: &str) -> bool {
    processes_of(record, container).next().is_some()
}

/// Whether the container has a process under a seccomp filter, which the runtime installs just before its `exec`.
pub(crate) fn is_filtered(record: &Record, container: &str) -> bool {
    processes_of(record, container)
        .any(|process| procfs::status(process, "Seccomp", 0).is_ok_and(|mode| mode == libc::SECCOMP_MODE_FILTER))
}

/// Whether Podman still has its file for the namespace, or a process is in it.
pub(crate) fn namespace_exists(record: &Record) -> bool {
    // The daemon's own children enter it for a moment, to make sockets there.
    let is_foreign = |process| procfs::status(process, "PPid", 0).is_ok_and(|parent| parent != std::process::id());
    record.netns_path.exists() || procfs::processes_in(record.netns_inode).any(is_foreign)
}
