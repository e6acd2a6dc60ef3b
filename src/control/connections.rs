//! Listing containers' open connections: the switched ones, by a scan of their processes, and the relayed ones, which
//! their port helpers and interceptors know.

use std::collections::HashMap;
use std::sync::Arc;
use std::{fs, io};

use bypassd_core::ports::Transport;
use bypassd_dbus::{Connection, Container, Error, ListedConnection, ListedConnections};
use bypassd_ipc::protocol::intercept::Carried;
use bypassd_ipc::protocol::{Flow, HelperAnswer, HelperRequest};
use bypassd_sys::process::Tid;
use bypassd_sys::tcp;
use ipnet::IpNet;

use super::model::Model;
use super::run_blocking;
use crate::net::switched::{Label, Labels, PathKind, SwitchedSocket, scan_sockets};
use crate::shared::interceptor;
use crate::shared::journal::Outcome;
use crate::shared::meter::{self, Account, Meter, without_ticket};

/// The names of TCP's states, by the kernel's numbers, from 1.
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
pub(crate) struct Snapshot {
    pub(crate) netns_inode: u64,
    labels: Labels,
    /// The subnets of its clusters with `encrypt=on`.
    encrypted: Vec<IpNet>,
    pub(crate) interfaces: Vec<String>,
    pub(crate) containers: Vec<Container>,
    pub(crate) account: Arc<Account>,
    /// Each container's row in the journal, by its ID.
    rows: HashMap<String, usize>,
}

impl Snapshot {
    pub(crate) fn row(&self, container: &Container) -> usize {
        self.rows.get(&container.id).copied().unwrap_or_default()
    }

    /// The `meter` is shown each socket while the search holds it open.
    pub(crate) fn connections(&self, meter: Option<&Meter>) -> io::Result<Vec<Connection>> {
        let (mut found, mut last) = (Vec::new(), None);
        if self.containers.iter().any(|container| container.supervised) {
            let is_paired = |socket: &_| self.labels.read(socket).is_some_and(|label| label.path.is_pair());
            scan_sockets(self.netns_inode, &self.labels, is_paired, |switched| {
                let known = last.filter(|(process, _)| *process == switched.process);
                let (_, container) =
                    *last.insert(known.unwrap_or_else(|| (switched.process, self.container_of(switched.process))));
                found.extend(container.and_then(|container| self.describe(&switched, container, meter)));
            })?;
        }
        Ok(found)
    }

    /// The members of a pod differ in their cgroups or, if they have none, in the source of `/run/.containerenv`.
    fn container_of(&self, process: Tid) -> Option<&Container> {
        let by = |file: &str, suffix: &str| {
            let text = fs::read(format!("/proc/{}/{file}", process.0)).ok().filter(|_| self.containers.len() > 1)?;
            let text = String::from_utf8_lossy(&text);
            self.containers.iter().find(|container| text.contains(&format!("{}{suffix}", container.id)))
        };
        let owner = || self.containers.iter().min_by_key(|container| container.id != container.owner);
        by("cgroup", "").or_else(|| by("mountinfo", "/userdata/.containerenv")).or_else(owner)
    }

    fn describe(&self, switched: &SwitchedSocket, container: &Container, meter: Option<&Meter>) -> Option<Connection> {
        let (labels, socket) = (&self.labels, &switched.socket);
        let label = labels.read(socket).or_else(|| labels.infer(socket, switched.paired, |_| None));
        let (info, cookie) = (tcp::Info::of(socket).ok()?, tcp::cookie(socket).ok()?);
        let (outcome, payload) = (outcome(label?), info.payload().unwrap_or_default());
        // One that was reset but is still held has its announcement to come, too.
        if let Some(meter) = meter.filter(|_| info.state != tcp::LISTEN && !info.is_unconnected()) {
            let (row, counted, details) = (self.row(container), [0; 2], None);
            meter.observe(&self.account, meter::Connection { cookie, row, outcome, counted, details }, payload);
        }
        let (found, [bytes_sent, bytes_received]) = (switched.connection(label)?, without_ticket(payload, outcome));
        Some(Connection {
            id: cookie,
            container_id: container.id.clone(),
            container_name: container.name.clone(),
            direction: if found.inbound { "in" } else { "out" }.into(),
            local: found.local.to_string(),
            peer: found.peer.to_string(),
            state: STATES.get(usize::from(info.state).wrapping_sub(1)).copied().unwrap_or("unknown").into(),
            bytes_sent,
            bytes_received,
            rtt_usec: info.round_trip_micros,
            pid: switched.process.0 as u32,
            way: match found.path {
                PathKind::Remote(peer) if self.encrypted.iter().any(|range| range.contains(&peer.ip())) => {
                    if tcp::has_kernel_tls(socket) {
                        "kernel-tls"
                    } else {
                        "tls-relay"
                    }
                }
                path => path.name(),
            }
            .into(),
        })
    }
}

fn outcome(label: Label) -> Outcome {
    let both = match label.path {
        PathKind::Host | PathKind::HostPort(_) => [Outcome::SwitchedOut, Outcome::SwitchedIn],
        PathKind::Proxy(_) => [Outcome::Proxied; 2],
        PathKind::Remote(_) => [Outcome::RemoteOut, Outcome::RemoteIn],
        PathKind::Pair => [Outcome::Paired, Outcome::PairedIn],
        PathKind::Sockmap => [Outcome::Joined, Outcome::JoinedIn],
    };
    both[usize::from(label.inbound)]
}

pub(crate) fn snapshots(model: &Model) -> Vec<Snapshot> {
    let containers = model.status().containers;
    let registry = model.registry();
    let snapshots =
        registry.namespaces().map(|found| (found.record(), found.account())).map(|(record, account)| Snapshot {
            account: Arc::clone(account),
            rows: record.containers.iter().map(|container| (container.id.clone(), container.row)).collect(),
            netns_inode: record.netns_inode,
            labels: Labels::of(record),
            encrypted: (record.attachments.iter().map(|attachment| &attachment.network.options))
                .filter(|options| options.encrypt)
                .flat_map(|options| options.cluster_subnet.clone())
                .collect(),
            interfaces: record.attachments.iter().map(|attachment| attachment.interface.clone()).collect(),
            containers: containers.iter().filter(|container| container.owner == record.owner).cloned().collect(),
        });
    snapshots.collect()
}

fn relayed(flow: Flow, container: &Container) -> ListedConnection {
    let connection = Connection {
        id: flow.id,
        container_id: container.id.clone(),
        container_name: container.name.clone(),
        direction: "in".into(),
        local: flow.server.to_string(),
        peer: flow.peer.to_string(),
        state: STATES[0].into(),
        bytes_sent: flow.bytes[0],
        bytes_received: flow.bytes[1],
        way: if flow.transport == Transport::Udp { "udp" } else { "relay" }.into(),
        ..Connection::default()
    };
    ListedConnection { connection, shown_as: (flow.shown.ip() != flow.peer.ip()).then(|| flow.shown.to_string()) }
}

fn diverted(Carried { job, bytes }: Carried, container: &Container) -> ListedConnection {
    let connection = Connection {
        id: job.id,
        container_id: container.id.clone(),
        container_name: container.name.clone(),
        direction: "out".into(),
        local: job.ends[0].to_string(),
        peer: job.ends[1].to_string(),
        state: STATES[0].into(),
        bytes_sent: bytes[0],
        bytes_received: bytes[1],
        pid: job.program.map_or(0, |(pid, _)| pid),
        way: job.way.name().into(),
        ..Connection::default()
    };
    ListedConnection { connection, shown_as: None }
}

/// The connections that interceptors carry. They count as the owner's too.
async fn list_diverted(model: &Model, owner: Option<&str>) -> Vec<ListedConnection> {
    let (status, paths, mut all) = (model.status(), model.registry().paths().clone(), Vec::new());
    let container =
        |id: &str| status.containers.iter().find(|found| found.id == id && owner.is_none_or(|owner| owner == id));
    for network in &status.networks {
        for carried in interceptor::list(&paths, &network.id).await.into_iter().flatten() {
            all.extend(container(&carried.job.owner).map(|container| diverted(carried, container)));
        }
    }
    all
}

/// The clients that port helpers relay. In a pod they count as the owner's, and are listed for each member.
pub(crate) async fn list_relayed(model: &Model, owner: Option<&str>) -> Vec<ListedConnection> {
    let is_wanted = |found: &&Container| found.id == found.owner && owner.is_none_or(|owner| owner == found.id);
    let mut all = Vec::new();
    for container in model.status().containers.iter().filter(is_wanted) {
        if let Ok(Some(HelperAnswer::Flows(flows))) = model.helpers().ask(&container.id, HelperRequest::Flows).await {
            all.extend(flows.into_iter().map(|flow| relayed(flow, container)));
        }
    }
    all
}

pub(crate) async fn list(model: &Model, container: Option<&str>) -> Result<ListedConnections, Error> {
    let only = container.map(|name| model.container(name)).transpose()?;
    let is_wanted = |id: &String| only.as_ref().is_none_or(|only| only.id == *id);
    let mut snapshots = snapshots(model);
    snapshots.retain(|snapshot| snapshot.containers.iter().any(|container| is_wanted(&container.id)));
    let list = move || snapshots.iter().map(|snapshot| snapshot.connections(None)).collect::<io::Result<Vec<_>>>();
    let found = run_blocking("list connections", list).await?.into_iter().flatten();
    let switched = found.filter(|connection| is_wanted(&connection.container_id));
    let mut connections: Vec<_> = switched.map(|connection| ListedConnection { connection, shown_as: None }).collect();
    let owner = only.as_ref().map(|only| only.owner.as_str());
    connections.extend(list_relayed(model, owner).await.into_iter().chain(list_diverted(model, owner).await));
    connections.sort_by_cached_key(|listed| (listed.connection.container_name.clone(), listed.connection.id));
    Ok(ListedConnections { connections })
}

/// The same for D-Bus, whose structure cannot gain a field.
pub(crate) async fn list_plain(model: &Model, container: Option<&str>) -> Result<Vec<Connection>, Error> {
    Ok(list(model, container).await?.connections.into_iter().map(|listed| listed.connection).collect())
}
