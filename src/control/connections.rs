//! The switched connections that are open now.

use std::{fs, io};

use bypassd_dbus::{Connection, Connections, Container, Error};
use bypassd_sys::process::Tid;
use bypassd_sys::tcp;

use super::model::Model;
use crate::net::switched::{Labels, PathKind, SwitchedSocket, scan_sockets};
use crate::shared::peers::ticket;

/// By the kernel's numbers, from 1.
const STATES: [&str; 11] = [
    "established",
    "syn-sent",
    "syn-recv",
    "fin-wait-1",
    "fin-wait-2",
    "time-wait",
    "close",
    "close-wait",
    "last-ack",
    "listen",
    "closing",
];

/// One network namespace, with all that a blocking task needs to look into it.
pub struct Group {
    pub netns_inode: u64,
    pub labels: Labels,
    pub interfaces: Vec<String>,
    pub containers: Vec<Container>,
}

impl Group {
    pub fn connections(&self) -> io::Result<Vec<Connection>> {
        let (mut found, mut last) = (Vec::new(), None);
        if self.containers.iter().any(|container| container.supervised) {
            let is_paired = |socket: &_| self.labels.read(socket).is_some_and(|label| label.way.is_pair());
            scan_sockets(self.netns_inode, &self.labels, is_paired, |held| {
                let known = last.filter(|(process, _)| *process == held.process);
                let (_, container) = *last.insert(known.unwrap_or_else(|| (held.process, self.home_of(held.process))));
                found.extend(container.and_then(|container| describe(&held, &self.labels, container)));
            })?;
        }
        Ok(found)
    }

    /// The members of a pod differ in their cgroups, or without those in the source of `/run/.containerenv`.
    fn home_of(&self, process: Tid) -> Option<&Container> {
        let by = |file: &str, suffix: &str| {
            let text = fs::read(format!("/proc/{}/{file}", process.0)).ok().filter(|_| self.containers.len() > 1)?;
            let text = String::from_utf8_lossy(&text);
            self.containers.iter().find(|container| text.contains(&format!("{}{suffix}", container.id)))
        };
        let owner = || self.containers.iter().min_by_key(|container| container.id != container.owner);
        by("cgroup", "").or_else(|| by("mountinfo", "/userdata/.containerenv")).or_else(owner)
    }
}

fn describe(held: &SwitchedSocket, labels: &Labels, container: &Container) -> Option<Connection> {
    let label = labels.read(&held.socket).or_else(|| labels.infer(&held.socket, held.paired, |_| None));
    let (found, info) = (held.connection(label)?, tcp::Info::of(&held.socket).ok()?);
    let state = STATES.get(usize::from(info.state).wrapping_sub(1)).copied().unwrap_or("unknown");
    // The kernel counts our SYN, and either side's FIN, as a byte.
    let marks_sent = u64::from(!found.inbound) + u64::from(state == "fin-wait-2");
    let marks_received = u64::from(matches!(state, "close-wait" | "last-ack" | "closing"));
    let ticket = if matches!(found.way, PathKind::Remote(_)) { ticket::LENGTH as u64 } else { 0 };
    let (ticket_sent, ticket_received) = if found.inbound { (0, ticket) } else { (ticket, 0) };
    Some(Connection {
        id: tcp::cookie(&held.socket).ok()?,
        container_id: container.id.clone(),
        container_name: container.name.clone(),
        direction: if found.inbound { "in" } else { "out" }.into(),
        local: found.local.to_string(),
        peer: found.peer.to_string(),
        state: state.into(),
        bytes_sent: info.bytes_acked.saturating_sub(marks_sent + ticket_sent),
        bytes_received: info.bytes_received.saturating_sub(marks_received + ticket_received),
        rtt_usec: info.round_trip_micros,
        pid: held.process.0 as u32,
        way: found.way.name().into(),
    })
}

/// Runs work that reads `/proc` or netlink, off the main thread. `what` names the work for an error.
pub async fn aside<T: Send + 'static>(
    what: &str,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    let done = tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(error.into()));
    done.map_err(|error| Error::Failed(format!("cannot {what}: {error}")))
}

impl Model {
    pub(super) fn groups(&self) -> Vec<Group> {
        let containers = self.status().containers;
        let registry = self.registry.lock();
        let groups = registry.namespaces.values().map(|namespace| &namespace.record).map(|record| Group {
            netns_inode: record.netns_inode,
            labels: Labels::of(record),
            interfaces: record.attachments.iter().map(|attachment| attachment.interface.clone()).collect(),
            containers: containers.iter().filter(|container| container.owner == record.owner).cloned().collect(),
        });
        groups.collect()
    }

    pub async fn connections(&self, container: Option<&str>) -> Result<Connections, Error> {
        let only = container.map(|name| self.container(name)).transpose()?.map(|container| container.id);
        let is_wanted = |id: &String| only.as_ref().is_none_or(|only| only == id);
        let mut groups = self.groups();
        groups.retain(|group| group.containers.iter().any(|container| is_wanted(&container.id)));
        let list = move || groups.iter().map(Group::connections).collect::<io::Result<Vec<_>>>();
        let found = aside("list connections", list).await?.into_iter().flatten();
        let mut connections: Vec<_> = found.filter(|connection| is_wanted(&connection.container_id)).collect();
        connections.sort_by(|one, other| (&one.container_name, one.id).cmp(&(&other.container_name, other.id)));
        Ok(Connections { connections })
    }
}
