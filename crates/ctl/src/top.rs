//! `bypassctl top`, which shows each container's rates as the difference between two samples of its totals.

use std::cmp::Reverse;
use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use bypassd_dbus::{Status, Totals, Traffic};
use serde::Serialize;

use crate::text::{bytes, table};
use crate::{Output, client, show};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Serialize)]
struct Frame {
    interval_usec: u64,
    containers: Vec<Rates>,
}

#[derive(Serialize)]
struct Rates {
    id: String,
    name: String,
    open_connections: u32,
    per_second: PerSecond,
}

#[derive(Serialize)]
struct PerSecond {
    switched_connections: f64,
    other_connections: f64,
    switched_sent: f64,
    switched_received: f64,
    bridge_sent: f64,
    bridge_received: f64,
}

struct Sample(Status, Traffic);

impl Sample {
    fn take() -> Result<Self> {
        Ok(Self(client::status()?, client::traffic()?))
    }

    /// A container's totals, in the order of the fields of [`PerSecond`].
    fn totals(&self, id: &str) -> Option<[u64; 6]> {
        let counts = &self.0.containers.iter().find(|container| container.id == id)?.counts;
        let bytes = self.1.containers.iter().find(|container| container.id == id)?;
        let (switched, other) = (counts.switched_out + counts.switched_in, show::not_switched(counts));
        Some([switched, other, bytes.switched_sent, bytes.switched_received, bytes.bridge_sent, bytes.bridge_received])
    }

    fn since(&self, earlier: &Self) -> Frame {
        let interval_usec = self.1.monotonic_usec.saturating_sub(earlier.1.monotonic_usec).max(1);
        let rates = |Totals { id, name, open_connections, .. }: &Totals| {
            let (now, before) = self.totals(id).zip(earlier.totals(id)).unwrap_or_default();
            let rate = |index: usize| now[index].saturating_sub(before[index]) as f64 * 1e6 / interval_usec as f64;
            let per_second = PerSecond {
                switched_connections: rate(0),
                other_connections: rate(1),
                switched_sent: rate(2),
                switched_received: rate(3),
                bridge_sent: rate(4),
                bridge_received: rate(5),
            };
            Rates { id: id.clone(), name: name.clone(), open_connections: *open_connections, per_second }
        };
        let mut containers: Vec<_> = self.1.containers.iter().map(rates).collect();
        containers.sort_by_key(|Rates { per_second: rates, .. }| {
            Reverse((rates.bytes().iter().sum::<u64>(), rates.switched_connections as u64))
        });
        Frame { interval_usec, containers }
    }
}

impl PerSecond {
    fn bytes(&self) -> [u64; 4] {
        [self.switched_sent, self.switched_received, self.bridge_sent, self.bridge_received].map(|rate| rate as u64)
    }
}

fn render(frame: &Frame) -> String {
    let rows = frame.containers.iter().map(|Rates { name, open_connections, per_second: rates, .. }| {
        let [switched, other] = [rates.switched_connections, rates.other_connections].map(|rate| format!("{rate:.1}"));
        let [sent, received, bridge_sent, bridge_received] = rates.bytes().map(|rate| format!("{}/s", bytes(rate)));
        [name.clone(), open_connections.to_string(), switched, other, sent, received, bridge_sent, bridge_received]
    });
    let header = ["CONTAINER", "OPEN", "SWITCHED/S", "OTHER/S", "SENT", "RECEIVED", "BRIDGE SENT", "BRIDGE RECEIVED"];
    format!("{}{}", if io::stdout().is_terminal() { CLEAR_SCREEN } else { "" }, table(header, rows))
}

pub(crate) fn run(output: Output, interval: Duration, count: Option<u64>) -> Result<()> {
    let mut earlier = Sample::take()?;
    for _ in 0..count.unwrap_or(u64::MAX) {
        std::thread::sleep(interval);
        let now = Sample::take()?;
        output.print(&now.since(&earlier), render)?;
        earlier = now;
    }
    Ok(())
}
