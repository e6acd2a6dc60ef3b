//! The calls that set the mode of a network or of a running container. They check the request, have the registry
//! make the change, and tell the user of each container that cannot follow it.

use std::io;

use bypassd_core::policy::Mode;
use bypassd_dbus::{Container, Error, Network, Notices};
use tracing::info;

use super::model::{Model, no_such_container};
use crate::registry::settings::SetMode;

fn parse(mode: &str) -> Result<Mode, Error> {
    mode.parse::<Mode>().map_err(|error| Error::InvalidArgument(error.0))
}

fn failed(error: io::Error) -> Error {
    Error::Failed(error.to_string())
}

pub(crate) fn set_network_mode(model: &Model, name: &str, mode: &str) -> Result<Notices, Error> {
    let (mode, network) = (parse(mode)?, model.network(name)?);
    let set = SetMode { mode, configured: parse(&network.configured_mode)? };
    if mode == Mode::Multinode && set.configured != mode {
        return Err(Error::InvalidArgument(format!(
            "{} was not created with mode=multinode, so its subnet is not a lease from a cluster; create a \
             network with -o mode=multinode -o consul=URL -o cluster_subnet=CIDR",
            network.name
        )));
    }
    model.registry().set_network_mode(&network.id, set).map_err(failed)?;
    info!("network {} has mode {}", network.name, mode.name());
    Ok(notices(model, |container| container.notice.clone().filter(|_| network.containers.contains(&container.id))))
}

pub(crate) fn set_container_mode(model: &Model, name: &str, mode: &str) -> Result<Notices, Error> {
    let (mode, found) = (parse(mode)?, model.container(name)?);
    // Such a container needs a restart to get its traps, and the restart would drop the mode that is set here.
    if let Some(why) = found.reason_text {
        return Err(Error::Failed(format!("{} is not supervised, so its mode stays off: {why}", found.name)));
    }
    // If none of the container's networks is multinode, `full` means no limit at all.
    let spans_hosts = |network: &Network| network.cluster.is_some() && network.containers.contains(&found.id);
    let is_lifted = mode == Mode::Full && !model.status().networks.iter().any(spans_hosts);
    let limit = if is_lifted { Mode::HIGHEST } else { mode };
    if !model.registry().set_container_mode(&found.owner, &found.id, limit).map_err(failed)? {
        return Err(no_such_container(name));
    }
    info!("{} is limited to mode {}", found.name, mode.name());
    Ok(notices(model, |container| {
        let limited = || {
            let lower = parse(&container.mode).is_ok_and(|effective| effective < mode);
            lower.then(|| format!("its networks allow no more than mode {}", container.mode))
        };
        container.notice.clone().or_else(limited).filter(|_| container.id == found.id)
    }))
}

/// Publishes the change, and gives each container's `notice` with its name.
fn notices(model: &Model, notice: impl Fn(&Container) -> Option<String>) -> Notices {
    model.publish();
    let named = |container: &Container| Some(format!("{}: {}", container.name, notice(container)?));
    Notices { notices: model.status().containers.iter().filter_map(named).collect() }
}
