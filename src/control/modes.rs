//! Setting the mode of a network or a container while it runs.

use std::io;

use bypassd_core::policy::Mode;
use bypassd_dbus::{Container, Error, Network, Notices};
use tracing::{info, warn};

use super::model::{Model, no_such_container};
use crate::registry::settings::SetMode;
use crate::registry::{Namespace, Registry};

fn parse(mode: &str) -> Result<Mode, Error> {
    mode.parse::<Mode>().map_err(|error| Error::InvalidArgument(error.0))
}

fn failed(error: io::Error) -> Error {
    Error::Failed(error.to_string())
}

/// Gives the mode to every running container on the network, even if one of them fails. A second try saves what
/// the first could not.
fn spread(registry: &mut Registry, network_id: &str, mode: Mode) -> io::Result<()> {
    let mut owners = Vec::new();
    for Namespace { record, unsaved, .. } in registry.namespaces.values_mut() {
        let networks = record.attachments.iter_mut().map(|attachment| &mut attachment.network);
        for network in networks.filter(|network| network.id == network_id && (network.options.mode != mode || *unsaved))
        {
            network.options.mode = mode;
            owners.push(record.owner.clone());
        }
    }
    owners.iter().map(|owner| registry.commit(owner)).fold(Ok(()), Result::and)
}

impl Model {
    pub fn set_network_mode(&self, name: &str, mode: &str) -> Result<Notices, Error> {
        let (mode, network) = (parse(mode)?, self.network(name)?);
        let set = SetMode { mode, configured: parse(&network.configured_mode)? };
        if mode == Mode::Multinode && set.configured != mode {
            return Err(Error::InvalidArgument(format!(
                "{} was not created with mode=multinode, so its subnet is not a lease from a cluster; create a \
                 network with -o mode=multinode -o consul=URL -o cluster_subnet=CIDR",
                network.name
            )));
        }
        let mut registry = self.registry.lock();
        let saved = registry.settings.change(|values| {
            values.modes.remove(&network.id);
            values.modes.extend((mode != set.configured).then(|| (network.id.clone(), set)));
        });
        saved.and_then(|()| spread(&mut registry, &network.id, mode)).map_err(failed)?;
        drop(registry);
        info!("network {} has mode {}", network.name, mode.name());
        Ok(self.notices(|container| container.notice.clone().filter(|_| network.containers.contains(&container.id))))
    }

    pub fn set_container_mode(&self, name: &str, mode: &str) -> Result<Notices, Error> {
        let (mode, found) = (parse(mode)?, self.container(name)?);
        // Above all, it would not hold: the restart that brings the traps also ends the limit.
        if let Some(why) = found.reason_text {
            return Err(Error::Failed(format!("{} is not supervised, so its mode stays off: {why}", found.name)));
        }
        // Where `full` is the most that its networks allow, it lifts the limit.
        let spans_hosts = |network: &Network| network.cluster.is_some() && network.containers.contains(&found.id);
        let is_lifted = mode == Mode::Full && !self.status().networks.iter().any(spans_hosts);
        let limit = if is_lifted { Mode::HIGHEST } else { mode };
        let mut registry = self.registry.lock();
        let entries = registry.namespaces.get_mut(&found.owner).map(|namespace| &mut namespace.record.containers);
        let entry = entries.into_iter().flatten().find(|entry| entry.id == found.id);
        entry.ok_or_else(|| no_such_container(name))?.mode = Some(limit);
        registry.commit(&found.owner).map_err(failed)?;
        drop(registry);
        info!("{} is limited to mode {}", found.name, mode.name());
        Ok(self.notices(|container| {
            let held_back = || {
                let lower = parse(&container.mode).is_ok_and(|effective| effective < mode);
                lower.then(|| format!("its networks allow no more than mode {}", container.mode))
            };
            container.notice.clone().or_else(held_back).filter(|_| container.id == found.id)
        }))
    }

    fn notices(&self, notice: impl Fn(&Container) -> Option<String>) -> Notices {
        self.publish();
        let named = |container: &Container| Some(format!("{}: {}", container.name, notice(container)?));
        Notices { notices: self.status().containers.iter().filter_map(named).collect() }
    }

    /// An earlier daemon may have died between saving a mode and giving it to every container.
    pub(super) fn restore_modes(&self) {
        let mut registry = self.registry.lock();
        for mut network in self.known().definitions.networks.iter().map(|found| found.network.clone()) {
            registry.settings.apply(&mut network);
            if let Err(error) = spread(&mut registry, &network.id, network.options.mode) {
                warn!("a container on network {} may keep its old mode: {error}", network.name);
            }
        }
    }

    pub(super) fn forget_removed_networks(&self) {
        let registry = &mut *self.registry.lock();
        let definitions = &self.known().definitions;
        let attached = registry.namespaces.values().flat_map(|namespace| &namespace.record.attachments);
        let networks = definitions.networks.iter().map(|found| &found.network).chain(attached.map(|to| &to.network));
        let ids: Vec<_> = networks.map(|network| &network.id).collect();
        let forgotten = registry.settings.change(|values| {
            values.modes.retain(|id, _| !definitions.complete || ids.contains(&id));
            values.network_directories.retain(|directory| !matches!(directory.try_exists(), Ok(false)));
        });
        if let Err(error) = forgotten {
            warn!("the settings of a removed network stay: {error}");
        }
    }
}
