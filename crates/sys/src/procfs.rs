//! What `/proc` tells about other processes.
//!
//! `/proc/PID/fd` is closed to us for processes of other container users. `/proc/PID/fdinfo` is not.

use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use crate::process::{TargetFd, Tid};

fn numbered(directory: String) -> io::Result<impl Iterator<Item = i32>> {
    Ok(fs::read_dir(directory)?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
}

pub fn descriptors(tid: Tid) -> io::Result<impl Iterator<Item = TargetFd>> {
    Ok(numbered(format!("/proc/{}/fdinfo", tid.0))?.map(TargetFd))
}

pub fn fdinfo_path(tid: Tid, fd: TargetFd) -> String {
    format!("/proc/{}/fdinfo/{}", tid.0, fd.0)
}

/// The inode of a process's network namespace, if we may know it.
pub fn network_of(process: Tid) -> Option<u64> {
    fs::metadata(format!("/proc/{}/ns/net", process.0)).ok().map(|namespace| namespace.ino())
}

pub fn processes() -> impl Iterator<Item = Tid> {
    numbered("/proc".into()).into_iter().flatten().map(Tid)
}

/// The processes in the network namespace with this inode.
pub fn processes_in(netns_inode: u64) -> impl Iterator<Item = Tid> {
    processes().filter(move |&process| network_of(process) == Some(netns_inode))
}

/// The words after `name:` in a file such as `status` or `fdinfo`.
pub fn words<'a>(text: &'a [u8], name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let rest =
        text.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b":"));
    rest.and_then(|rest| std::str::from_utf8(rest).ok()).unwrap_or_default().split_ascii_whitespace()
}

/// The `nth` number of a line of a thread's `status`.
pub fn status(tid: Tid, name: &str, nth: usize) -> io::Result<u32> {
    let text = fs::read(format!("/proc/{}/status", tid.0))?;
    words(&text, name).nth(nth).and_then(|word| word.parse().ok()).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

fn signal_masks<const N: usize>(tid: Tid, names: [&str; N]) -> io::Result<[u128; N]> {
    let text = fs::read(format!("/proc/{}/status", tid.0))?;
    Ok(names.map(|name| words(&text, name).next().and_then(|word| u128::from_str_radix(word, 16).ok()).unwrap_or(0)))
}

/// Whether a signal waits that the thread does not block.
pub fn is_signalled(tid: Tid) -> io::Result<bool> {
    signal_masks(tid, ["SigPnd", "ShdPnd", "SigBlk"]).map(|[own, shared, blocked]| (own | shared) & !blocked != 0)
}

/// The signals that would run a handler in this thread. The lowest bit is signal 1.
pub fn handled_signals(tid: Tid) -> io::Result<u128> {
    signal_masks(tid, ["SigCgt", "SigBlk"]).map(|[caught, blocked]| caught & !blocked)
}

/// The `flags` of an `fdinfo` file, which hold `O_CLOEXEC` as well as the file's own.
pub fn open_flags(fdinfo: &[u8]) -> Option<i32> {
    i32::from_str_radix(words(fdinfo, "flags").next()?, 8).ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EpollEntry {
    pub fd: TargetFd,
    pub events: u32,
    pub data: u64,
    pub inode: u64,
}

/// The entries in the `fdinfo` of an epoll instance.
pub fn epoll_entries(fdinfo: &[u8]) -> impl Iterator<Item = EpollEntry> {
    fdinfo.split(|&byte| byte == b'\n').filter_map(|line| {
        let line = std::str::from_utf8(line.strip_prefix(b"tfd:")?).ok()?;
        let mut words = line.split([' ', ':', '\t']).filter(|word| !word.is_empty());
        let fd = TargetFd(words.next()?.parse().ok()?);
        let mut hex = |name| u64::from_str_radix(words.by_ref().skip_while(|&word| word != name).nth(1)?, 16).ok();
        Some(EpollEntry { fd, events: hex("events")?.try_into().ok()?, data: hex("data")?, inode: hex("ino")? })
    })
}

/// All threads of the process that `tid` belongs to.
pub fn threads(tid: Tid) -> impl Iterator<Item = Tid> {
    numbered(format!("/proc/{}/task", tid.0)).into_iter().flatten().map(Tid)
}

pub fn children(process: Tid) -> impl Iterator<Item = Tid> {
    let lists = threads(process)
        .flat_map(move |thread| fs::read_to_string(format!("/proc/{}/task/{}/children", process.0, thread.0)));
    lists.flat_map(|list| list.split_ascii_whitespace().flat_map(str::parse).map(Tid).collect::<Vec<_>>())
}

/// The name of a process or thread, and one field of its `stat`, counted from the one after the name.
pub fn stat(directory: &str, field: usize) -> Option<(String, String)> {
    let text = fs::read_to_string(format!("{directory}/stat")).ok()?;
    let (name, fields) = text.split_once('(')?.1.rsplit_once(')')?;
    Some((name.into(), fields.split_ascii_whitespace().nth(field)?.into()))
}

/// The process that a thread belongs to, and its name, filled up with zeros.
pub fn program(thread: Tid) -> io::Result<(u32, [u8; 16])> {
    let process = status(thread, "Tgid", 0)?;
    let name = fs::read(format!("/proc/{process}/comm"))?;
    let name = name.strip_suffix(b"\n").unwrap_or(&name);
    Ok((process, std::array::from_fn(|index| name.get(index).copied().unwrap_or(0))))
}

/// A process of the network namespace that holds its socket with this local port. `tables` are such as `tcp`.
pub fn holder(netns_inode: u64, tables: [&str; 2], port: u16) -> Option<Tid> {
    let processes: Vec<_> = processes_in(netns_inode).collect();
    let read = |table| {
        processes.iter().find_map(|process| fs::read_to_string(format!("/proc/{}/net/{table}", process.0)).ok())
    };
    let (text, suffix) = (tables.into_iter().filter_map(read).collect::<String>(), format!(":{port:04X}"));
    let rows = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let inode =
        rows.filter(|row| row.len() > 9 && row[1].ends_with(&suffix)).map(|row| row[9]).find(|inode| *inode != "0")?;
    let holds =
        |process, fd| fs::read(fdinfo_path(process, fd)).is_ok_and(|info| words(&info, "ino").next() == Some(inode));
    processes
        .iter()
        .copied()
        .find(|&process| descriptors(process).is_ok_and(|mut all| all.any(|fd| holds(process, fd))))
}
