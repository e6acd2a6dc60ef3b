//! The registry's bookkeeping for one network namespace: its record, its seccomp listeners, and whether it is still
//! needed. No I/O: the time is an argument.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bypassd_core::policy::{Mode, Unsupervised};
use bypassd_core::record::{Attachment, Container, Record, Traps};
use bypassd_ipc::protocol::{Announce, Attach};
use ipnet::IpNet;

use super::admission::{self, Host};
use crate::shared::journal::ROWS;
use crate::shared::store::short;

/// How long Podman may take from one step of a container's start to the next.
pub(crate) const GRACE: Duration = Duration::from_secs(30);
pub(crate) const MAX_ADDRESSES: usize = 1024;
pub(crate) const MAX_CONTAINERS: usize = 256;

/// What a sweep does with a namespace.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Sweep {
    Keep,
    /// It is unused, but its container may still be starting.
    TooEarly,
    Remove,
}

pub(crate) struct State {
    record: Record,
    listeners: BTreeMap<u64, String>,
    unsaved: bool,
    /// When the plugin, the hook or a runtime last asked for the namespace.
    touched: Instant,
}

impl State {
    pub(crate) fn new(record: Record, now: Instant) -> Self {
        Self { record, listeners: BTreeMap::new(), unsaved: false, touched: now }
    }

    pub(crate) fn record(&self) -> &Record {
        &self.record
    }

    pub(crate) fn restore(&mut self, record: &Record) {
        self.record.clone_from(record);
    }

    /// The container of each seccomp listener, by the listener's serial number.
    pub(crate) fn listeners(&self) -> &BTreeMap<u64, String> {
        &self.listeners
    }

    pub(crate) fn is_supervising(&self, container: &str) -> bool {
        self.listeners.values().any(|id| id == container)
    }

    /// Whether the record's file is out of date, because it could not be written.
    pub(crate) fn is_unsaved(&self) -> bool {
        self.unsaved
    }

    pub(crate) fn set_unsaved(&mut self, unsaved: bool) {
        self.unsaved = unsaved;
    }

    pub(crate) fn touch(&mut self, now: Instant) {
        self.touched = now;
    }

    /// For the log: the name of the container that has this row of counters, or the start of its ID.
    pub(crate) fn name(&self, row: usize) -> &str {
        let container = self.record.containers.iter().find(|container| container.row == row);
        let (name, id) = container.map_or((&self.record.name, &self.record.owner), |found| (&found.name, &found.id));
        if name.is_empty() { short(id) } else { name }
    }

    /// Whether `request` is for a new namespace, because the container has been started again. An inode number
    /// tells only while the daemon `holds_netns` open, since otherwise the kernel may reuse it.
    pub(crate) fn is_earlier_run(&self, request: &Attach, inode: u64, holds_netns: bool) -> bool {
        match holds_netns {
            true => self.record.netns_inode != inode,
            false => self.record.netns_inode != 0 && self.record.netns_path != request.netns_path,
        }
    }

    pub(crate) fn attach(&mut self, request: Attach, inode: u64) {
        self.detach(&request.attachment.network.id);
        let record = &mut self.record;
        (record.name, record.netns_path, record.netns_inode) = (request.name, request.netns_path, inode);
        record.publishes_tcp |= request.publishes_tcp;
        record.rules = request.rules;
        for address in request.attachment.addresses.iter().map(IpNet::addr) {
            if !record.addresses.contains(&address) && record.addresses.len() < MAX_ADDRESSES {
                record.addresses.push(address);
            }
        }
        record.attachments.push(request.attachment);
        if let Some(owner) = record.containers.iter_mut().find(|container| container.id == record.owner) {
            owner.name.clone_from(&record.name);
        }
    }

    pub(crate) fn set_attachments(&mut self, attachments: Vec<Attachment>) {
        self.record.attachments = attachments;
    }

    pub(crate) fn detach(&mut self, network_id: &str) {
        self.record.attachments.retain(|attachment| attachment.network.id != network_id);
    }

    /// Adds a container, in place of an earlier run's entry. Gives its entry, and whether its row of counters was
    /// free and so must be cleared. `None` if the namespace is full.
    pub(crate) fn admit(&mut self, request: Announce, host: &Host) -> Option<(Container, bool)> {
        self.record.containers.retain(|container| container.id != request.id);
        if self.record.containers.len() >= MAX_CONTAINERS {
            let ended = self.record.containers.iter().position(|old| old.row != 0 && !self.is_supervising(&old.id))?;
            self.record.containers.remove(ended);
        }
        let (record, is_owner) = (&mut self.record, request.id == request.owner);
        let free = (1..ROWS).find(|&row| !is_owner && record.containers.iter().all(|other| other.row != row));
        record.publishes_tcp |= request.expected.as_ref().is_some_and(|expected| expected.publishes_tcp);
        let container = admission::decide(request, record, host, if is_owner { 0 } else { free.unwrap_or(ROWS - 1) });
        record.containers.push(container.clone());
        Some((container, free.is_some()))
    }

    /// Adds an entry for an owner that the hook has not announced.
    pub(crate) fn add_unsupervised_owner(&mut self, why: Unsupervised) {
        self.record.containers.push(Container {
            id: self.record.owner.clone(),
            name: self.record.name.clone(),
            unsupervised: Some(why),
            traps: Traps::default(),
            unsealed: None,
            selinux_label: None,
            net_admin: false,
            mode: None,
            mistyped: None,
            rules: Default::default(),
            row: 0,
        });
    }

    /// Takes back a supervised container's traps, of which the hook has not heard. Gives the container's row.
    pub(crate) fn mark_unanswered(&mut self, id: &str) -> Option<usize> {
        let entry = self.record.containers.iter_mut().find(|entry| entry.id == id && entry.unsupervised.is_none())?;
        (entry.unsupervised, entry.traps) = (Some(Unsupervised::NoAnswer), Traps::default());
        Some(entry.row)
    }

    pub(crate) fn add_listener(&mut self, serial: u64, container: String) {
        self.listeners.insert(serial, container);
    }

    /// Gives the listener's container, and whether that has ended. If so its entry goes, unless it is the owner's.
    pub(crate) fn remove_listener(&mut self, serial: u64) -> Option<(String, bool)> {
        let id = self.listeners.remove(&serial)?;
        // If the container has lost its own listener, this one was only a `podman exec`'s.
        let ended = !self.is_supervising(&id) && !self.record.container(&id).is_some_and(Container::has_lost_listener);
        if ended && id != self.record.owner {
            self.record.containers.retain(|container| container.id != id);
        }
        Some((id, ended))
    }

    /// Gives whether the record needs a commit. An unsaved one does, so that a second try can save it.
    pub(crate) fn set_network_mode(&mut self, network_id: &str, mode: Mode) -> bool {
        let attachment = self.record.attachments.iter_mut().find(|found| found.network.id == network_id);
        attachment.is_some_and(|found| std::mem::replace(&mut found.network.options.mode, mode) != mode || self.unsaved)
    }

    /// Gives whether there is such a container.
    pub(crate) fn set_container_mode(&mut self, id: &str, max_mode: Mode) -> bool {
        let entry = self.record.containers.iter_mut().find(|entry| entry.id == id);
        entry.map(|entry| entry.mode = Some(max_mode)).is_some()
    }

    /// Whether its supervisor has nothing to serve. `has_ports` is whether it holds published ports.
    pub(crate) fn is_unused(&self, has_ports: bool) -> bool {
        self.listeners.is_empty() && !has_ports
    }

    pub(crate) fn is_torn_down(&self, has_ports: bool) -> bool {
        self.record.attachments.is_empty() && self.is_unused(has_ports)
    }

    /// `exists` tells whether the kernel still has the namespace. It reads `/proc`, so it is asked last.
    pub(crate) fn sweep(&self, has_ports: bool, now: Instant, exists: impl FnOnce(&Record) -> bool) -> Sweep {
        match self.is_unused(has_ports) {
            true if now < self.touched + GRACE => Sweep::TooEarly,
            true if self.record.attachments.is_empty() || !exists(&self.record) => Sweep::Remove,
            _ => Sweep::Keep,
        }
    }
}
