//! `bypassctl doctor`. Each check stands alone, so that it works whatever else is broken.

mod guard;
mod networks;
mod services;
mod trial;
mod wiring;

use std::fmt::Display;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use crate::Output;
use crate::text::plain;

pub use trial::{dial, probe};

const REINSTALL: &str = "install bypassd again, from its package or with `make install`";
const READ_LOG: &str = "read `journalctl --user -u bypassd`";

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Grade {
    Ok,
    /// Switching works all the same.
    Warning,
    Fault,
}

#[derive(Serialize)]
struct Finding {
    result: Grade,
    detail: String,
    cure: Option<String>,
}

/// What is right, or what is wrong.
type Checked = Result<String, Finding>;

fn fault(detail: impl Display, cure: impl Display) -> Finding {
    Finding { result: Grade::Fault, detail: format!("{detail:#}"), cure: Some(cure.to_string()) }
}

fn warning(detail: impl Display, cure: impl Display) -> Finding {
    Finding { result: Grade::Warning, ..fault(detail, cure) }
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
        let finding = checked.map_or_else(|found| found, |detail| Finding { result: Grade::Ok, detail, cure: None });
        self.healthy &= finding.result != Grade::Fault;
        self.checks.push(Check { name, finding });
    }

    fn render(&self) -> String {
        let mut lines = Vec::new();
        for Check { name, finding } in &self.checks {
            let grade = match finding.result {
                Grade::Ok => "ok",
                Grade::Warning => "warning",
                Grade::Fault => "FAULT",
            };
            lines.push(format!("{grade:<8} {name:<8} {}", plain(&finding.detail)));
            lines.extend(finding.cure.iter().map(|cure| format!("{:18}cure: {}", "", plain(cure))));
        }
        lines.join("\n")
    }
}

pub fn run(output: Output) -> Result<ExitCode> {
    anyhow::ensure!(
        !nix::unistd::geteuid().is_root(),
        "bypassd serves rootless Podman; run this as the containers' user"
    );
    let mut report = Report { healthy: true, checks: Vec::new() };
    report.add("kernel", services::kernel());
    report.add("podman", services::podman());
    let wiring = wiring::Wiring::read();
    report.add("drop-in", wiring.drop_in());
    report.add("plugin", wiring.plugin());
    report.add("hook", wiring.hook());
    report.add("helper", wiring.helper());
    report.add("daemon", services::daemon());
    report.add("bus", services::bus());
    report.add("default", services::default_network());
    let untried = || Err(warning("not tried", "cure the faults above, and run `bypassctl doctor` again"));
    let trials = if report.healthy { trial::run() } else { vec![("switch", untried())] };
    trials
        .into_iter()
        .chain(guard::checks())
        .chain(networks::checks())
        .for_each(|(name, checked)| report.add(name, checked));
    output.print(&report, Report::render)?;
    Ok(if report.healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
