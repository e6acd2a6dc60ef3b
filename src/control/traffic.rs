//! Each container's bytes. Those over switched sockets come from the meter, once it has been shown the open ones. The
//! others come from the container's interfaces and from its port helper.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use bypassd_dbus::{Error, Totals, Traffic};
use bypassd_ipc::protocol::{HelperAnswer, HelperRequest};
use bypassd_sys::process::Tid;
use bypassd_sys::procfs;
use nix::time::{ClockId, clock_gettime};

use super::connections::{Snapshot, snapshots};
use super::model::Model;
use super::run_blocking;
use crate::shared::meter::Meter;

/// Bytes sent, and received.
type Bytes = [u64; 2];

/// Sums the lines of these interfaces in `/proc/PID/net/dev`.
fn interface_bytes(table: &str, interfaces: &[String]) -> Bytes {
    let rows = table.lines().filter_map(|line| line.trim_start().split_once(':'));
    let rows = rows.filter(|(name, _)| interfaces.iter().any(|wanted| wanted == name));
    let cell = |row: &str, column| row.split_whitespace().nth(column)?.parse::<u64>().ok();
    [8, 0].map(|column| rows.clone().filter_map(|(_, row)| cell(row, column)).sum())
}

fn scan(snapshots: &[Snapshot], meter: &Meter) -> io::Result<Traffic> {
    meter.watch();
    let open = snapshots.iter().map(|snapshot| snapshot.connections(Some(meter))).collect::<io::Result<Vec<_>>>()?;
    let (mut first_process, mut traffic, totals) = (HashMap::new(), Traffic::default(), meter.totals());
    for process in procfs::processes() {
        first_process.entry(procfs::network_of(process)).or_insert(process);
    }
    for (snapshot, open) in snapshots.iter().zip(open) {
        let read = |process: &Tid| fs::read_to_string(format!("/proc/{}/net/dev", process.0)).ok();
        let table = first_process.get(&Some(snapshot.netns_inode)).and_then(read).unwrap_or_default();
        for container in &snapshot.containers {
            // In a pod, the bytes of all interfaces count as the owner's.
            let interfaces = if container.id == container.owner { &snapshot.interfaces[..] } else { &[] };
            let [bridge_sent, bridge_received] = interface_bytes(&table, interfaces);
            let [switched_sent, switched_received, uncounted] = totals(&snapshot.account, snapshot.row(container));
            traffic.uncounted.extend((uncounted > 0).then(|| (container.id.clone(), uncounted)));
            traffic.containers.push(Totals {
                id: container.id.clone(),
                name: container.name.clone(),
                open_connections: open.iter().filter(|found| found.container_id == container.id).count() as u32,
                switched_sent,
                switched_received,
                bridge_sent,
                bridge_received,
            });
        }
    }
    traffic.containers.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(traffic)
}

pub(crate) async fn measure(model: &Model) -> Result<Traffic, Error> {
    model.note_activity();
    let (snapshots, meter) = (snapshots(model), Arc::clone(model.registry().supervisors().meter()));
    let mut traffic = run_blocking("measure traffic", move || scan(&snapshots, &meter)).await?;
    for totals in &mut traffic.containers {
        if let Ok(Some(HelperAnswer::Bytes([sent, received]))) =
            model.helpers().ask(&totals.id, HelperRequest::Bytes).await
        {
            (totals.bridge_sent, totals.bridge_received) =
                (totals.bridge_sent + sent, totals.bridge_received + received);
        }
    }
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default();
    Ok(Traffic { monotonic_usec: now.as_micros() as u64, ..traffic })
}
