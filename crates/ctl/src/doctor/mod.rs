//! `bypassctl doctor`, which checks the installation. No check depends on another, so each works whatever is broken.

mod containers;
mod guard;
mod install;
mod interception;
mod networks;
mod services;
mod trial;

use std::fmt::Display;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use crate::text::sanitize;
use crate::{Output, client, ensure_rootless};

pub(crate) use trial::{probe_client, probe_server};

const REINSTALL: &str = "install bypassd again, from its package or with `make install`";
const READ_LOG: &str = "read `journalctl --user -u bypassd`";

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    Ok,
    /// Something is wrong, but switching still works.
    Warning,
    Fault,
}

#[derive(Serialize)]
struct Finding {
    result: Severity,
    detail: String,
    #[serde(rename = "cure")]
    hint: Option<String>,
}

/// The result of a check: a description of what works, or a warning or fault.
type Checked = Result<String, Finding>;

fn fault(detail: impl Display, hint: impl Display) -> Finding {
    Finding { result: Severity::Fault, detail: format!("{detail:#}"), hint: Some(hint.to_string()) }
}

fn warning(detail: impl Display, hint: impl Display) -> Finding {
    Finding { result: Severity::Warning, ..fault(detail, hint) }
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
struct Report {
    healthy: bool,
    checks: Vec<Check>,
}

impl Report {
    fn add(&mut self, name: &'static str, checked: Checked) {
        let finding = checked.map_or_else(|found| found, |detail| Finding { result: Severity::Ok, detail, hint: None });
        self.healthy &= finding.result != Severity::Fault;
        self.checks.push(Check { name, finding });
    }

    fn render(&self) -> String {
        let mut lines = Vec::new();
        for Check { name, finding } in &self.checks {
            let severity = match finding.result {
                Severity::Ok => "ok",
                Severity::Warning => "warning",
                Severity::Fault => "FAULT",
            };
            lines.push(format!("{severity:<8} {name:<8} {}", sanitize(&finding.detail)));
            lines.extend(finding.hint.iter().map(|hint| format!("{:18}cure: {}", "", sanitize(hint))));
        }
        lines.join("\n")
    }
}

pub(crate) fn run(output: Output) -> Result<ExitCode> {
    ensure_rootless()?;
    let mut report = Report { healthy: true, checks: Vec::new() };
    report.add("kernel", services::kernel());
    report.add("podman", services::podman());
    let installation = install::Installation::read();
    report.add("drop-in", installation.drop_in());
    report.add("plugin", installation.plugin());
    report.add("hook", installation.hook());
    report.add("helper", installation.helper());
    report.add("daemon", services::daemon());
    report.add("bus", services::bus());
    report.add("default", services::default_network());
    let untried = || Err(warning("not tried", "cure the faults above, and run `bypassctl doctor` again"));
    let trials = if report.healthy { trial::run() } else { vec![("switch", untried())] };
    // If the daemon does not answer, the check `daemon` has reported that.
    let status = client::status_within(services::TIMEOUT);
    let parts = [guard::checks, containers::checks, networks::checks];
    let of_status = status.iter().flat_map(|status| parts.into_iter().flat_map(|checks| checks(status)));
    for (name, checked) in trials.into_iter().chain(of_status) {
        report.add(name, checked);
    }
    output.print(&report, Report::render)?;
    Ok(if report.healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
