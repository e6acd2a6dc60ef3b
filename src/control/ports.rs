//! The calls that publish and unpublish ports of a running container. Its port helper makes the change.

use std::collections::HashSet;
use std::time::Duration;

use bypassd_core::ports::{PublishedPort, parse_mappings, parse_selectors};
use bypassd_dbus::{Container, Error, Port, Ports};
use bypassd_ipc::protocol::{HelperAnswer, HelperRequest};
use tracing::info;

use super::model::Model;

/// How long the answer waits for the supervisor to hear of the change, so that the status shows it by then.
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) fn describe(PublishedPort { transport, mapping }: PublishedPort) -> Port {
    let (host_address, host_port) = (mapping.host.ip().to_string(), mapping.host.port());
    Port { protocol: transport.name().into(), host_address, host_port, container_port: mapping.container_port }
}

pub(crate) async fn publish(model: &Model, name: &str, mappings: Vec<String>) -> Result<Ports, Error> {
    let (asked, container) = (parse_mappings(&mappings).map_err(Error::InvalidArgument)?, model.container(name)?);
    let opened = change(model, &container, HelperRequest::Publish(mappings), true).await?;
    // A mapping that was there already counts as published too.
    let mut seen = HashSet::new();
    let all = asked.into_iter().filter(|port| port.mapping.host.port() != 0).chain(opened);
    Ok(Ports { ports: all.filter(|port| seen.insert(*port)).map(describe).collect() })
}

pub(crate) async fn unpublish(model: &Model, name: &str, ports: Vec<String>) -> Result<Ports, Error> {
    parse_selectors(&ports).map_err(Error::InvalidArgument)?;
    let closed = change(model, &model.container(name)?, HelperRequest::Unpublish(ports), false).await?;
    Ok(Ports { ports: closed.into_iter().map(describe).collect() })
}

/// Gives the ports that the helper has opened, or else closed.
async fn change(
    model: &Model,
    container: &Container,
    request: HelperRequest,
    opens: bool,
) -> Result<Vec<PublishedPort>, Error> {
    let (owner, mut changes) = (&container.owner, model.registry().subscribe());
    let failed = |why: String| Error::Failed(format!("the ports of {} stay as they are: {why}", container.name));
    let answer = async { model.helpers().ensure(owner).await.map(|()| model.helpers().ask(owner, request))?.await };
    let ports = match answer.await.map_err(|error| failed(error.to_string()))? {
        Some(HelperAnswer::Ports(ports)) => ports,
        Some(HelperAnswer::Error(why)) => return Err(failed(why)),
        _ => {
            return Err(Error::Failed(
                "the port helper has ended; `bypassctl status` shows which ports are open".into(),
            ));
        }
    };
    let is_shown = || {
        let shown: HashSet<_> = model.registry().get(owner).iter().flat_map(|found| found.ports()).collect();
        ports.iter().all(|port| shown.contains(port) == opens)
    };
    let _ =
        tokio::time::timeout(STATUS_TIMEOUT, async { while !is_shown() && changes.changed().await.is_ok() {} }).await;
    model.publish();
    if let Some(first) = ports.first() {
        let more = if ports.len() > 1 { format!(" and {} more", ports.len() - 1) } else { String::new() };
        info!("{} has {} {first}{more}", container.name, if opens { "published" } else { "unpublished" });
    }
    Ok(ports)
}
