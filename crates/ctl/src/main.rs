//! `bypassctl`, the command line of bypassd. It calls the daemon over varlink, so it needs no session bus.

mod capture;
mod cli;
mod client;
mod cluster;
mod conf;
mod default;
mod doctor;
mod exporter;
mod log;
mod metrics;
mod monitor;
mod policy;
mod ports;
mod programs;
mod show;
mod status;
mod text;
mod top;
mod trouble;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use bypassd_dbus::Authority;
use clap::Parser;
use serde::Serialize;
use serde_json::json;

use cli::{Cli, Command, NodeAction};

/// Prints results as text or as JSON.
#[derive(Clone, Copy)]
struct Output {
    json: bool,
}

impl Output {
    /// JSON takes one line, so that a stream of results is JSON Lines.
    fn print<T: Serialize>(self, value: &T, render: impl FnOnce(&T) -> String) -> Result<()> {
        let text = if self.json { serde_json::to_string(value)? } else { render(value) };
        Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
    }
}

fn ensure_rootless() -> Result<()> {
    ensure!(!nix::unistd::geteuid().is_root(), "bypassd serves rootless Podman; run this as the containers' user");
    Ok(())
}

fn main() -> ExitCode {
    match run() {
        Ok(code) => code,
        // The reader, such as `head`, has closed the pipe.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|io| io.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let _ = writeln!(io::stderr(), "Error: {}", text::sanitize(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

/// Internal commands bypass clap, whose completions would list even hidden ones.
fn run() -> Result<ExitCode> {
    match &std::env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [verb] if verb == "internal-probe" => doctor::probe_server()?,
        [verb, server] if verb == "internal-dial" => doctor::probe_client(&server.to_string_lossy())?,
        [verb, directory] if verb == "internal-generate" => cli::generate(directory.as_ref())?,
        [verb] if verb == "internal-exporter" => exporter::serve()?,
        _ => return run_command(Cli::parse()),
    }
    Ok(ExitCode::SUCCESS)
}

fn run_command(Cli { json, command }: Cli) -> Result<ExitCode> {
    let output = Output { json };
    match command.unwrap_or(Command::Status { container: None }) {
        Command::Status { container: None } => output.print(&client::status()?, show::status)?,
        Command::Status { container: Some(name) } => status::of_container(output, &name)?,
        Command::Connections { container } => {
            output.print(&client::call("ListConnections", json!({"container": container}))?, show::connections)?;
        }
        Command::Publish { container, mappings } => ports::publish(output, &container, &mappings)?,
        Command::Unpublish { container, ports } => ports::unpublish(output, &container, &ports)?,
        Command::Log { container, follow, since } => log::run(output, container.as_deref(), since.as_deref(), follow)?,
        Command::Nodes { action: Some(NodeAction::Remove { network, node }), .. } => {
            cluster::remove_node(output, network.as_deref(), &node)?;
        }
        Command::Nodes { action: Some(NodeAction::Rekey { network }), .. } => {
            let done: serde_json::Value = client::call("ReplaceKey", json!({"network": network}))?;
            output.print(&done, |_| format!("This host has new keys in {network}."))?;
        }
        Command::Nodes { network, action: None } => cluster::list_nodes(output, network.as_deref())?,
        Command::Endpoints { network, filter } => {
            let parameters = json!({"network": network, "filter": filter});
            output.print(&client::call("ListEndpoints", parameters)?, cluster::endpoints)?;
        }
        Command::Explain { container, destination, from: Some(client) } => {
            let parameters = json!({"container": container, "client": client, "port": destination});
            output.print(&client::call("ExplainClient", parameters)?, show::explanation)?;
        }
        Command::Explain { container, destination, from: None } => {
            let parameters = json!({"container": container, "destination": destination});
            output.print(&client::call("Explain", parameters)?, show::explanation)?;
        }
        Command::SetMode { container, name, mode } => {
            let (method, kind) =
                if container { ("SetContainerMode", "container") } else { ("SetNetworkMode", "network") };
            let notices = client::call(method, json!({kind: name, "mode": mode.name()}))?;
            let done = format!("The mode of {kind} {name} is set to {}.", mode.name());
            output.print(&notices, |notices| show::notices(&done, notices))?;
        }
        Command::Policy(arguments) => policy::run(output, arguments)?,
        Command::Capture { container, write } => capture::run(&container, &write)?,
        Command::Ca { network } => {
            let authority: Authority = client::call("GetAuthority", json!({"network": network}))?;
            output.print(&authority, |authority| authority.certificate.clone())?;
        }
        Command::Monitor => monitor::run(output)?,
        Command::Top { interval, count } => top::run(output, interval, count)?,
        Command::Metrics => {
            ensure!(!output.json, "metrics are in Prometheus's format; for JSON, run `bypassctl status --json`");
            write!(io::stdout(), "{}", metrics::collect()?)?;
        }
        Command::Doctor => return doctor::run(output),
        Command::Default { network, undo } => default::run(output, network.as_deref(), undo)?,
    }
    Ok(ExitCode::SUCCESS)
}
