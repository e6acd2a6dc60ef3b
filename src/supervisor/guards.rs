//! Keeping a container's host sockets guarded: the calls that could undo a seal, the seal's port, and SELinux labels.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use socket2::Socket;

use super::call::{Call, Reply, errno};
use super::delegated::Delegated;
use super::landlock::Domains;
use super::tasks::Task;
use super::{Origin, Report, Site};
use crate::policy::Reason;
use crate::switched::{Seal, seal};
use crate::sys::{landlock, selinux};

pub struct Guards {
    seal: Arc<Seal>,
    /// The port that this namespace's sealed sockets have.
    port: u16,
    domains: Domains,
    /// The container's `ip_unprivileged_port_start`.
    unprivileged_ports: Option<File>,
    /// The SELinux label that this thread gives to new sockets.
    socket_label: Option<String>,
}

impl Guards {
    pub fn new(seal: Arc<Seal>) -> Self {
        Self {
            port: seal.first_port(),
            seal,
            domains: Domains::default(),
            unprivileged_ports: None,
            socket_label: None,
        }
    }

    pub fn host_seals(&self) -> bool {
        self.seal.lack().is_none()
    }
}

/// The answer to `seccomp` with a request for a listener. It is the kernel's own for as long as our listener is open,
/// and once that has closed the call fails with `ENOSYS`.
pub fn refuse_listener(call: &Call) -> Reply {
    match (call.args[0] as u32, call.args[2]) {
        (libc::SECCOMP_SET_MODE_FILTER, 1..) => Reply::Fail(libc::EBUSY),
        // With no filter to load, it only asks whether the kernel knows the flags.
        _ => Reply::Continue,
    }
}

impl Site {
    /// The port to seal with, if the seal holds in this namespace.
    pub(super) fn seal_port(&self) -> Option<u16> {
        self.view.is_sealed().then_some(self.guards.port)
    }

    /// Seals the container's sockets anew if the held port has moved. This comes before any call that could give
    /// one of them a port.
    pub(super) fn follow_seal(&mut self) -> io::Result<()> {
        if !self.guards.host_seals() {
            return Ok(());
        }
        let keep = |port, holder: Socket| self.tally.send(&Report::Held { port }, holder.as_fd());
        let port = self.guards.seal.port(keep).map_err(|_| errno(libc::ENOBUFS))?;
        if port != self.guards.port {
            let renewed = self.census(|held| {
                if !held.paired && seal::is_sealed(&held.socket) {
                    let _ = seal::seal(&held.socket, port);
                }
            });
            renewed.map_err(|_| errno(libc::ENOBUFS))?;
            self.guards.port = port;
        }
        Ok(())
    }

    /// Gives the sockets that this thread makes from now on the SELinux label of the caller's container.
    pub(super) fn label_sockets_for(&mut self, call: &Call) -> Result<(), Reason> {
        let wanted = call.source.selinux_label.borrow();
        if *wanted != self.guards.socket_label && selinux::is_enabled() {
            selinux::make_sockets_as(wanted.as_deref()).map_err(|_| Reason::Selinux)?;
            self.guards.socket_label.clone_from(&wanted);
            self.outbound.pairs.forget_sockets();
        }
        Ok(())
    }

    fn first_unprivileged_port(&mut self) -> Option<u16> {
        if self.guards.unprivileged_ports.is_none() {
            let open = || File::open("/proc/sys/net/ipv4/ip_unprivileged_port_start");
            self.guards.unprivileged_ports = self.view.namespace().enter(open).ok();
        }
        let mut text = [0; 8];
        let size = self.guards.unprivileged_ports.as_ref()?.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..size]).ok()?.trim().parse().ok()
    }

    /// Makes a `bind` or a `setsockopt` for the caller. `socket` is our copy of its descriptor.
    pub(super) fn delegate(&mut self, call: &Call, task: &Task, socket: &Socket) -> io::Result<Reply> {
        let origin = self.origin(socket);
        let first_unprivileged_port =
            (origin == Origin::Own).then(|| self.first_unprivileged_port().unwrap_or(u16::MAX));
        let rule_sets = match self.journal.has_seen_landlock() {
            true => self.guards.domains.rule_sets(call.tid),
            false => Some(Vec::new()),
        };
        Delegated { call, task, socket, switched: origin == Origin::Switched, first_unprivileged_port, rule_sets }
            .make()
    }

    pub(super) fn set_option(&mut self, call: &Call) -> io::Result<Reply> {
        if !call.is_delegated() {
            return Ok(Reply::Continue);
        }
        let (task, socket) = self.tasks.socket(call, &self.events)?;
        self.delegate(call, &task, &socket)
    }

    /// `landlock_restrict_self`. Whatever is wrong with its arguments is the kernel's to report.
    pub(super) fn enter_landlock(&mut self, call: &Call) -> Reply {
        let rule_set = match self.tasks.socket(call, &self.events) {
            Ok((_, file)) if landlock::is_rule_set(file.as_fd()) => file,
            Err(error) if error.raw_os_error() != Some(libc::EBADF) => return Reply::Fail(libc::ENOMEM),
            _ => return Reply::Continue,
        };
        self.journal.note_landlock();
        // If the mark cannot be set, the process has a lower one already, which stands for unknown rules.
        let _ = self.guards.domains.enter(call.tid, rule_set.into(), call.args[1], self.netns_inode);
        Reply::Continue
    }

    pub(super) fn landlock_allows_connect(&self, call: &Call, port: u16) -> bool {
        !self.journal.has_seen_landlock() || self.guards.domains.allow_connect(call.tid, port)
    }
}
