//! Whether a new container is supervised, and its entry in the record.

use std::io;

use bypassd_core::policy::{self, Local, Mode, Unsealed, Unsupervised};
use bypassd_core::record::{Container, Network, Record, Traps, is_id};
use bypassd_ipc::protocol::{Announce, Answer};
use bypassd_sys::selinux;
use tracing::{info, warn};

use super::{Namespace, Registry};
use crate::shared::journal::ROWS;
use crate::shared::store::MAX_LISTENERS;

/// Listeners that are kept free for `podman exec`, which cannot run unswitched.
const RESERVE: usize = 256;
/// In one namespace.
const MAX_CONTAINERS: usize = 256;

/// The most that the container can have switched. `hindrance` is the daemon's own.
fn decide(request: &Announce, record: &Record, hindrance: Option<Unsupervised>) -> Result<Mode, Unsupervised> {
    let opted_out = (request.mode == Some(Mode::Off)).then_some(Unsupervised::OptedOut);
    opted_out.or(request.obstacle).or(hindrance).map_or(Ok(()), Err)?;
    let modes = networks(request, record).into_iter().map(|network| (network.options.mode, network.is_closed()));
    policy::supervision(modes, request.mode)
}

fn networks<'a>(request: &'a Announce, record: &'a Record) -> Vec<&'a Network> {
    match &request.expected {
        Some(expected) => expected.networks.iter().collect(),
        None => record.attachments.iter().map(|attachment| &attachment.network).collect(),
    }
}

/// Makes room for a container in the record, and gives its row of counters.
fn make_room(namespace: &mut Namespace, id: &str) -> Option<usize> {
    namespace.record.containers.retain(|container| container.id != id);
    if namespace.record.containers.len() >= MAX_CONTAINERS {
        let has_ended = |old: &Container| old.row != 0 && !namespace.is_supervising(&old.id);
        let ended = namespace.record.containers.iter().position(has_ended)?;
        namespace.record.containers.remove(ended);
    }
    if id == namespace.record.owner {
        return Some(0);
    }
    let free = (1..ROWS).find(|&row| namespace.record.containers.iter().all(|container| container.row != row));
    Some(free.inspect(|&row| namespace.journal.clear_row(row)).unwrap_or(ROWS - 1))
}

impl Registry {
    pub fn announce(&mut self, mut request: Announce) -> io::Result<Answer> {
        if !is_id(&request.id) {
            return Err(io::Error::other(format!("{:?} is not a container ID", request.id)));
        }
        if let Some(expected) = &mut request.expected {
            expected.networks.iter_mut().for_each(|network| self.settings.apply(network));
            // The plugin is yet to run, so whatever we hold under this ID is left from an earlier run.
            if self.namespaces.get(&request.owner).is_some_and(|old| old.record.netns_inode != 0) {
                self.remove(&request.owner);
            }
        }
        let (lack, crowded) = (self.lack.clone(), self.listeners() + RESERVE >= MAX_LISTENERS);
        let hindrance = lack.as_ref().map(|_| Unsupervised::Kernel).or(crowded.then_some(Unsupervised::Limit));
        let rights = request.selinux_label.as_deref().map_or(selinux::Rights::ALL, selinux::rights_to);
        let hindrance = hindrance.or((!rights.label_sockets).then_some(Unsupervised::Selinux));
        let unsealed = self.supervisors.seal().lack().map(|_| Unsealed::Host).or(request.unsealed);
        let unsealed = unsealed.or((!rights.act_as).then_some(Unsealed::Selinux));
        let namespace = self.namespace(&request.owner)?;
        let Some(row) = make_room(namespace, &request.id) else { return Ok(Answer::Leave(Unsupervised::Limit)) };

        let record = &mut namespace.record;
        record.publishes_tcp |= request.expected.as_ref().is_some_and(|expected| expected.publishes_tcp);
        let decided = decide(&request, record, hindrance);
        let guests = networks(&request, record).iter().any(|network| network.options.has_unpublished_clients());
        let accept = decided.is_ok_and(|mode| guests || (mode >= Mode::Full && record.publishes_tcp));
        let joins = networks(&request, record).iter().any(|network| network.options.local == Local::Sockmap);
        let stream = accept && joins && request.stream;
        let (killable, seal) = (decided.is_ok() && request.killable && !accept, decided.is_ok() && unsealed.is_none());
        let (unsupervised, traps) = (decided.err(), Traps { accept, stream, killable, seal });
        let Announce { owner, id, name, mode, net_admin, selinux_label, .. } = request;
        let name = if name.is_empty() && row == 0 { record.name.clone() } else { name };
        record.containers.push(Container {
            id,
            name,
            unsupervised,
            traps,
            unsealed,
            selinux_label,
            net_admin,
            mode,
            row,
        });
        let name = namespace.label(row);
        match (unsupervised, lack) {
            (Some(Unsupervised::Kernel), Some(lack)) => warn!("{name} runs unswitched: the kernel lacks {lack}"),
            (Some(why), _) => info!("{name} runs unswitched: {}", why.text()),
            (None, _) => {}
        }
        self.commit(&owner)?;
        Ok(unsupervised.map_or(Answer::Supervise(traps), Answer::Leave))
    }

    /// A container that already runs when its first bypass network comes has no filter, and cannot be given one.
    pub fn note_latecomer(&mut self, owner: &str) {
        let late = |found: &&Namespace| found.record.containers.is_empty() && found.runs(owner);
        if let Some(namespace) = self.namespaces.get(owner).filter(late) {
            info!("{} runs unswitched: {}", namespace.label(0), Unsupervised::NoHook.text());
            self.note_owner(owner, Unsupervised::NoHook);
        }
    }

    /// The plugin has not heard that all is well. The hook then finds no record, unless one appears just in time; so
    /// nothing is logged, and the hook's word replaces this.
    pub fn note_unanswered_plugin(&mut self, owner: &str) {
        self.note_owner(owner, Unsupervised::NoAnswer);
    }

    /// The hook has not heard that it is to add the traps.
    pub fn note_unanswered_hook(&mut self, owner: &str, id: &str) {
        let Some(namespace) = self.namespaces.get_mut(owner) else { return };
        let mut entries = namespace.record.containers.iter_mut();
        let Some(entry) = entries.find(|entry| entry.id == id && entry.unsupervised.is_none()) else { return };
        (entry.unsupervised, entry.traps) = (Some(Unsupervised::NoAnswer), Traps::default());
        let row = entry.row;
        info!("{} runs unswitched: {}", namespace.label(row), Unsupervised::NoAnswer.text());
        self.commit_or_warn(owner);
    }

    /// Gives a namespace of which the hook has said nothing an entry for its owner.
    fn note_owner(&mut self, owner: &str, why: Unsupervised) {
        let records = self.namespaces.get_mut(owner).map(|namespace| &mut namespace.record);
        let Some(record) = records.filter(|record| record.containers.is_empty()) else { return };
        let (id, name, unsupervised) = (owner.to_owned(), record.name.clone(), Some(why));
        let (traps, unsealed, selinux_label, net_admin, mode, row) = Default::default();
        record.containers.push(Container {
            id,
            name,
            unsupervised,
            traps,
            unsealed,
            selinux_label,
            net_admin,
            mode,
            row,
        });
        self.commit_or_warn(owner);
    }
}
