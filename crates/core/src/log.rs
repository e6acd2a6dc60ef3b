//! A record of the connection log.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// The connection has begun, and has not ended at once.
    #[default]
    Open,
    Close,
    Refused,
    /// A policy would have refused it, but only audits.
    Audit,
    /// It stands for the records that a flood has left out.
    LeftOut,
}

/// `io.bypassd.Bypass.varlink` describes each field. All text is safe to print.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LogRecord {
    pub time_usec: u64,
    pub event: Event,
    pub container: String,
    pub container_id: String,
    pub program: Option<String>,
    pub pid: Option<u32>,
    pub direction: Option<String>,
    pub protocol: Option<String>,
    pub local: Option<String>,
    pub peer: Option<String>,
    pub path: Option<String>,
    pub verdict: Option<String>,
    pub reason: Option<String>,
    pub network: Option<String>,
    pub name: Option<String>,
    pub rule: Option<String>,
    pub suggestion: Option<String>,
    pub bytes_sent: Option<u64>,
    pub bytes_received: Option<u64>,
    pub duration_usec: Option<u64>,
    pub left_out: Option<u64>,
}

impl LogRecord {
    /// The fields that are numbers.
    pub const NUMBERS: [&str; 6] = ["time_usec", "pid", "bytes_sent", "bytes_received", "duration_usec", "left_out"];

    /// One line for people, without the time.
    pub fn summary(&self) -> String {
        let word = |field: &Option<String>| field.clone().unwrap_or_else(|| "?".into());
        let around = |before, field: &Option<String>, after| {
            field.as_ref().map(|text| format!("{before}{text}{after}")).unwrap_or_default()
        };
        let who = format!("{}{}", self.container, around(" (", &self.program, ")"));
        let arrow = if self.direction.as_deref() == Some("in") { "<-" } else { "->" };
        let ends = match &self.peer {
            Some(peer) => format!(
                "{} {} {arrow} {peer}{}",
                word(&self.protocol),
                word(&self.local),
                around(" (", &self.name, ")")
            ),
            None => format!("lookup of {}", word(&self.name)),
        };
        let why = self.rule.as_ref().map(|rule| format!("{}: {rule}", word(&self.reason))).or(self.reason.clone());
        let (path, reason) = (word(&self.path), around(" (", &why, ")"));
        match self.event {
            Event::LeftOut => format!("{who}: {} records left out in a flood", self.left_out.unwrap_or_default()),
            Event::Refused => format!("{who}: {ends} refused{reason}"),
            Event::Audit => format!("{who}: {ends} would be refused{reason}"),
            Event::Open => format!("{who}: {ends} opened, path {path}{reason}"),
            Event::Close => {
                let seconds = self.duration_usec.map(|usec| format!("{:.3}", usec as f64 / 1e6));
                let bytes = self.bytes_sent.zip(self.bytes_received);
                let bytes = bytes.map(|(sent, received)| format!("{sent} B sent, {received} B received"));
                let (after, bytes) = (around(" after ", &seconds, " s"), around(", ", &bytes, ""));
                format!("{who}: {ends} closed{after}, path {path}{reason}{bytes}")
            }
        }
    }
}
