//! `bypassctl publish` and `bypassctl unpublish`.

use anyhow::Result;
use bypassd_dbus::{Port, Ports};
use serde_json::json;

use crate::{Output, client, programs, show};

/// The daemon knows only containers. A pod's ports are those of its infra container.
fn container_of(name: &str) -> Result<String> {
    let is_container =
        client::status()?.containers.iter().any(|found| found.name == name || found.id.starts_with(name));
    let infra = || programs::podman(&["pod", "inspect", "--format={{.InfraContainerID}}", "--", name]).ok();
    Ok((!is_container).then(infra).flatten().filter(|id| !id.is_empty()).unwrap_or_else(|| name.to_owned()))
}

/// One line for each port, as `podman port` prints it.
fn lines(ports: &Ports, arrow: &str) -> String {
    let line = |port: &Port| format!("{}/{} {arrow} {}", port.container_port, port.protocol, show::host_side(port));
    ports.ports.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub(crate) fn publish(output: Output, name: &str, mappings: &[String]) -> Result<()> {
    let opened = client::call("Publish", json!({"container": container_of(name)?, "mappings": mappings}))?;
    output.print(&opened, |ports| lines(ports, "->"))
}

pub(crate) fn unpublish(output: Output, name: &str, host_ports: &[String]) -> Result<()> {
    let closed = client::call("Unpublish", json!({"container": container_of(name)?, "host_ports": host_ports}))?;
    output.print(&closed, |ports| lines(ports, "is no longer at"))
}
