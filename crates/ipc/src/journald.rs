//! The connection log in systemd's journal. Each field of a record is a journal field, such as `BYPASSD_PEER`.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};

use bypassd_core::log::{Event, LogRecord};
use bypassd_core::policy::bare;
use bypassd_core::text::sanitize;
use serde_json::{Map, Value, json};

pub const SOCKET: &str = "/run/systemd/journal/socket";
/// Tells a record from the daemon's other messages.
const MESSAGE_ID: &str = "MESSAGE_ID=6b0f4c1d9a3e4f57b2c8d1e07a954c36";
/// journald itself adds this field, so no other program's entry has it.
const UNIT: &str = "_SYSTEMD_USER_UNIT=bypassd.service";
const PREFIX: &str = "BYPASSD_";
const NO_ACCESS: &str = "if the journal is not kept on disk, have root make /var/log/journal and run \
                         `journalctl --flush`, or add you to the group systemd-journal";

/// The fields that a record has, as text.
pub fn fields(record: &LogRecord) -> BTreeMap<String, String> {
    let Value::Object(all) = json!(record) else { return BTreeMap::new() };
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), sanitize);
    all.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| (name, text(value))).collect()
}

/// A datagram of journald's native protocol. No value has a line feed, so none needs the binary form.
pub fn encode(record: &LogRecord) -> String {
    let priority = if matches!(record.event, Event::Refused | Event::Audit | Event::LeftOut) {
        libc::LOG_NOTICE
    } else {
        libc::LOG_INFO
    };
    let message = sanitize(&record.summary());
    let head = format!("{MESSAGE_ID}\nSYSLOG_IDENTIFIER=bypassd\nPRIORITY={priority}\nMESSAGE={message}\n");
    fields(record).iter().fold(head, |all, (name, value)| format!("{all}{PREFIX}{}={value}\n", name.to_uppercase()))
}

/// Reads a line of `journalctl --output=json`.
fn decode(line: &str) -> Option<LogRecord> {
    let field = |(name, value): (String, Value)| {
        let (name, text) = (name.strip_prefix(PREFIX)?.to_lowercase(), value.as_str()?);
        let is_number = LogRecord::NUMBERS.contains(&&*name);
        Some((name, if is_number { json!(text.parse::<u64>().ok()?) } else { json!(sanitize(text)) }))
    };
    let entry: Map<_, _> = serde_json::from_str(line).ok()?;
    serde_json::from_value(Value::Object(entry.into_iter().filter_map(field).collect())).ok()
}

#[derive(Default)]
pub struct Query<'a> {
    /// A container's name, or its ID of 12 or 64 digits.
    pub container: Option<&'a str>,
    /// Only the records of this network's policy.
    pub network: Option<&'a str>,
    /// A time as journalctl takes it, or a span such as `1h`.
    pub since: Option<&'a str>,
    /// Only this many of the newest.
    pub limit: Option<u32>,
    pub follow: bool,
}

impl Query<'_> {
    fn arguments(&self) -> Vec<String> {
        let is_span = |text: &str| {
            let mut parts = text.split(|c: char| c.is_ascii_digit() || c == '.');
            parts.next() == Some("")
                && text.ends_with(char::is_alphabetic)
                && !text.contains(['-', ':'])
                && !text.ends_with("ago")
        };
        let since = self.since.map(bare).map(|time| format!("--since={}{time}", if is_span(time) { "-" } else { "" }));
        let lines = format!("--lines={}", self.limit.map_or("all".into(), |limit| limit.to_string()));
        let network = self.network.map(|name| format!("{PREFIX}NETWORK={name}"));
        let ours = || [MESSAGE_ID, UNIT].map(String::from).into_iter().chain(network.clone());
        let matches: Vec<_> = match self.container {
            None => ours().collect(),
            Some(name) => {
                let id = name.get(..12).filter(|_| name.len() == 64).unwrap_or(name);
                let by_name = ours().chain([format!("{PREFIX}CONTAINER={name}"), "+".into()]);
                by_name.chain(ours()).chain([format!("{PREFIX}CONTAINER_ID={id}")]).collect()
            }
        };
        let options = ["--user", "--output=json", "--no-pager", &lines].map(String::from).into_iter();
        options.chain(since).chain(self.follow.then(|| "--follow".into())).chain(matches).collect()
    }

    /// The records, oldest first.
    pub fn run(&self) -> io::Result<Records> {
        let mut command = Command::new("journalctl");
        command.args(self.arguments()).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child =
            command.spawn().map_err(|error| io::Error::new(error.kind(), format!("cannot run journalctl: {error}")))?;
        let lines = BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?).lines();
        Ok(Records { child, lines })
    }
}

pub struct Records {
    child: Child,
    lines: io::Lines<BufReader<ChildStdout>>,
}

impl Records {
    /// Why journalctl has ended, unless it has simply given all.
    fn failure(&mut self) -> Option<io::Error> {
        let mut text = String::new();
        self.child.stderr.take()?.read_to_string(&mut text).ok()?;
        let last = text.lines().next_back().unwrap_or("it has failed").trim_end_matches('.');
        if last.starts_with("No journal files") {
            return Some(io::Error::other(format!("journalctl: {last}; {NO_ACCESS}")));
        }
        let failed = !self.child.wait().is_ok_and(|status| status.success());
        let cure = if last.contains("timestamp") { "; write 1h, 30min, yesterday or 2026-01-31 18:00" } else { "" };
        failed.then(|| io::Error::other(format!("journalctl: {last}{cure}")))
    }
}

impl Iterator for Records {
    type Item = io::Result<LogRecord>;

    fn next(&mut self) -> Option<Self::Item> {
        let record = self.lines.find_map(|line| line.map(|line| decode(&line)).transpose());
        record.or_else(|| self.failure().map(Err))
    }
}

impl Drop for Records {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_name_adds_no_field_and_comes_back_as_text() {
        let record = LogRecord { program: Some("a\nPRIORITY=0\x1b".into()), pid: Some(7), ..LogRecord::default() };
        let datagram = encode(&record);
        let entry: Vec<_> = datagram.lines().map(|line| line.split_once('=').unwrap()).collect();
        assert_eq!(entry.iter().filter(|(name, _)| *name == "PRIORITY").count(), 1);
        let read = decode(&json!(BTreeMap::from_iter(entry)).to_string()).unwrap();
        assert_eq!(read, LogRecord { program: Some(r"a\nPRIORITY=0\u{1b}".into()), ..record });
    }

    #[test]
    fn a_bare_span_counts_back_from_now() {
        let typed = ["1h", "1.5 hours", "1 hour ago", "-5m", "yesterday", "18:00", "2026-01-31 18:00 UTC"];
        let given = ["-1h", "-1.5 hours", "1 hour ago", "-5m", "yesterday", "18:00", "2026-01-31 18:00 UTC"];
        for (typed, given) in typed.into_iter().zip(given) {
            assert!(Query { since: Some(typed), ..Query::default() }.arguments().contains(&format!("--since={given}")));
        }
    }
}
