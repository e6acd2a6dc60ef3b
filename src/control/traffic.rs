//! Each container's bytes, over switched sockets and over the bridge. The daemon sees neither the data nor a `close`,
//! so it samples the open connections at each call, and sums the differences.

use std::collections::HashMap;
use std::time::Duration;
use std::{fs, io};

use bypassd_dbus::{Connection, Error, Totals, Traffic};
use bypassd_sys::process::Tid;
use bypassd_sys::procfs;
use nix::time::{ClockId, clock_gettime};

use super::connections::{Snapshot, snapshots};
use super::model::Model;
use super::run_blocking;

/// Bytes sent, and received.
type Bytes = [u64; 2];

#[derive(Default)]
pub(crate) struct Meter {
    /// By connection, at the last sample.
    seen: HashMap<u64, Bytes>,
    /// By container.
    totals: HashMap<String, Bytes>,
}

impl Meter {
    /// Fills in the switched side of `containers`, and forgets all others.
    fn sample(&mut self, connections: &[Connection], containers: &mut [Totals]) {
        let Self { seen, totals } = std::mem::take(self);
        for container in containers {
            let mut total = totals.get(&container.id).copied().unwrap_or_default();
            for connection in connections.iter().filter(|connection| connection.container_id == container.id) {
                let now = [connection.bytes_sent, connection.bytes_received];
                let before = seen.get(&connection.id).copied().unwrap_or_default();
                total = [0, 1].map(|index| total[index] + now[index].saturating_sub(before[index]));
                self.seen.insert(connection.id, now);
                container.open_connections += 1;
            }
            [container.switched_sent, container.switched_received] = total;
            self.totals.insert(container.id.clone(), total);
        }
    }
}

/// Sums the lines of these interfaces in `/proc/PID/net/dev`.
fn interface_bytes(table: &str, interfaces: &[String]) -> Bytes {
    let rows = table.lines().filter_map(|line| line.trim_start().split_once(':'));
    let rows = rows.filter(|(name, _)| interfaces.iter().any(|wanted| wanted == name));
    let cell = |row: &str, column| row.split_whitespace().nth(column)?.parse::<u64>().ok();
    [8, 0].map(|column| rows.clone().filter_map(|(_, row)| cell(row, column)).sum())
}

/// Gives all open switched connections, and each container's totals with only the bridge's side filled in.
fn scan(snapshots: &[Snapshot]) -> io::Result<(Vec<Connection>, Vec<Totals>)> {
    let mut first_process = HashMap::new();
    for process in procfs::processes() {
        first_process.entry(procfs::network_of(process)).or_insert(process);
    }
    let (mut connections, mut containers) = (Vec::new(), Vec::new());
    for snapshot in snapshots {
        connections.extend(snapshot.connections()?);
        let read = |process: &Tid| fs::read_to_string(format!("/proc/{}/net/dev", process.0)).ok();
        let table = first_process.get(&Some(snapshot.netns_inode)).and_then(read).unwrap_or_default();
        containers.extend(snapshot.containers.iter().map(|container| {
            // In a pod, the bytes of all interfaces count as the owner's.
            let interfaces = if container.id == container.owner { &snapshot.interfaces[..] } else { &[] };
            let [bridge_sent, bridge_received] = interface_bytes(&table, interfaces);
            let (id, name) = (container.id.clone(), container.name.clone());
            Totals { id, name, bridge_sent, bridge_received, ..Totals::default() }
        }));
    }
    containers.sort_by(|one, other| one.name.cmp(&other.name));
    Ok((connections, containers))
}

pub(crate) async fn measure(model: &Model) -> Result<Traffic, Error> {
    model.note_activity();
    // The lock is held throughout, so that samples reach the meter in order.
    let mut meter = model.meter().lock().await;
    let snapshots = snapshots(model);
    let (connections, mut containers) = run_blocking("measure traffic", move || scan(&snapshots)).await?;
    meter.sample(&connections, &mut containers);
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default();
    Ok(Traffic { monotonic_usec: now.as_micros() as u64, containers })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn totals_keep_the_bytes_of_closed_connections() {
        let mut meter = Meter::default();
        let mut sample = |open: &[(u64, u64)]| {
            let connection = |&(id, bytes_sent): &(u64, u64)| Connection { id, bytes_sent, ..Connection::default() };
            let mut containers = [Totals::default()];
            meter.sample(&open.iter().map(connection).collect::<Vec<_>>(), &mut containers);
            (containers[0].open_connections, containers[0].switched_sent)
        };
        assert_eq!([sample(&[(1, 10)]), sample(&[(1, 15), (2, 7)]), sample(&[(2, 8)])], [(1, 10), (2, 22), (1, 23)]);
    }
}
