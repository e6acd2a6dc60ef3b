//! Making a system call with the rights of another thread: its user namespace, IDs, capabilities, root, working
//! directory, umask, SELinux label and Landlock rules.
//!
//! The daemon owns the containers' user namespace, so it has every capability there. A call that it made as itself
//! would hand those to the container.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{BorrowedFd, OwnedFd};

use nix::fcntl::{OFlag, open, openat};
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::sys::stat::{Mode, fstat, umask};
use nix::unistd::{Gid, Uid, chroot, fchdir, setfsgid, setfsuid, setgroups, setresgid, setresuid};

use crate::process::Tid;
use crate::{check, fork, landlock, netns, procfs, selinux};

/// Makes `effective` this thread's effective and permitted capabilities.
fn set_capabilities(effective: u64) -> io::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    let (header, [low, high]) = ([VERSION_3, 0], [effective as u32, (effective >> 32) as u32]);
    let sets = [[low, low, 0], [high, high, 0]];
    // SAFETY: the kernel reads one header, and two sets of three words each.
    check(unsafe { libc::syscall(libc::SYS_capset, header.as_ptr(), sets.as_ptr()) }).map(drop)
}

/// The text of a thread's `status`, with IDs as the reader's user namespace has them.
struct Status(Vec<u8>);

impl Status {
    fn numbers(&self, name: &str) -> Vec<u32> {
        procfs::words(&self.0, name).flat_map(str::parse).collect()
    }

    /// The real, effective, saved and file system ID.
    fn ids(&self, name: &str) -> io::Result<[u32; 4]> {
        self.numbers(name).try_into().map_err(|_| io::ErrorKind::InvalidData.into())
    }

    fn in_radix(&self, name: &str, radix: u32) -> io::Result<u64> {
        let word = procfs::words(&self.0, name).next().and_then(|word| u64::from_str_radix(word, radix).ok());
        word.ok_or_else(|| io::ErrorKind::InvalidData.into())
    }
}

/// A thread that waits in a system call, and so cannot change its own rights.
pub struct Caller {
    directory: OwnedFd,
    label: Option<String>,
}

impl Caller {
    /// See afterwards that the call still waits: until then, `tid` may be another thread's.
    pub fn open(tid: Tid) -> io::Result<Self> {
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        Ok(Self {
            directory: open(&*format!("/proc/{}", tid.0), flags, Mode::empty())?,
            label: selinux::label_of(tid)?,
        })
    }

    fn entry(&self, name: &str, flags: OFlag) -> io::Result<OwnedFd> {
        Ok(openat(&self.directory, name, flags | OFlag::O_CLOEXEC, Mode::empty())?)
    }

    fn status(&self) -> io::Result<Status> {
        let mut text = Vec::new();
        File::from(self.entry("status", OFlag::O_RDONLY)?).read_to_end(&mut text)?;
        Ok(Status(text))
    }

    /// The numbers of its process and of itself, in its own PID namespace.
    pub fn own_numbers(&self) -> io::Result<[u32; 2]> {
        let status = self.status()?;
        let innermost = |name| status.numbers(name).pop().ok_or(io::ErrorKind::InvalidData);
        Ok([innermost("NStgid")?, innermost("NSpid")?])
    }

    /// Runs `work` in a child that has the caller's rights and no others. The child enters the caller's working
    /// directory only if asked to, since the caller may lack the right to search it.
    pub fn run(
        &self,
        relative: bool,
        rule_sets: &[BorrowedFd<'_>],
        work: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        fork::run_in_child(|| self.become_it(relative, rule_sets).and_then(|()| work()))
    }

    fn become_it(&self, relative: bool, rule_sets: &[BorrowedFd<'_>]) -> io::Result<()> {
        let (root, directory) = (self.entry("root", OFlag::O_PATH)?, self.entry("cwd", OFlag::O_PATH)?);
        let own = || Ok::<_, io::Error>(Status(fs::read("/proc/thread-self/status")?));
        // With `--group-add=keep-groups` the caller has the user's groups, which no namespace could set again.
        let same_groups = own()?.numbers("Groups") == self.status()?.numbers("Groups");
        let relabel = self.label.as_ref().map(|_| File::options().write(true).open(selinux::OWN_LABEL)).transpose()?;

        // A nested user namespace may lack the caller's IDs, or forbid `setgroups`. Podman's has them all.
        let namespace = self.entry("ns/user", OFlag::O_RDONLY)?;
        let outermost = netns::outermost_user(namespace.try_clone()?)?;
        setns(&outermost, CloneFlags::CLONE_NEWUSER)?;
        let (status, all) = (self.status()?, own()?.in_radix("CapPrm", 16)?);
        fchdir(root).and_then(|()| chroot("."))?;
        if relative {
            fchdir(directory)?;
        }
        umask(Mode::from_bits_truncate(status.in_radix("Umask", 8)? as _));
        if !same_groups {
            setgroups(&status.numbers("Groups").into_iter().map(Gid::from_raw).collect::<Vec<_>>())?;
        }
        let (groups, users) = (status.ids("Gid")?.map(Gid::from_raw), status.ids("Uid")?.map(Uid::from_raw));
        prctl::set_keepcaps(true)?;
        setresgid(groups[0], groups[1], groups[2])?;
        setresuid(users[0], users[1], users[2])?;
        set_capabilities(all)?;
        setfsgid(groups[3]);
        setfsuid(users[3]);
        if fstat(&namespace)?.st_ino != fstat(&outermost)?.st_ino {
            setns(&namespace, CloneFlags::CLONE_NEWUSER)?;
        }
        // A change of IDs sets this to `fs.suid_dumpable`.
        prctl::set_dumpable(false)?;
        set_capabilities(status.in_radix("CapEff", 16)?)?;
        if let Some((mut file, label)) = relabel.zip(self.label.as_ref()) {
            file.write_all(label.as_bytes())?;
        }
        landlock::restrict(rule_sets)
    }
}
