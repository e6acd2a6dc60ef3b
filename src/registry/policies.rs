//! The registry's methods for policies.

use std::io;
use std::path::PathBuf;

use bypassd_core::record::Network;
use bypassd_ipc::files::usual_network_directory;
use bypassd_sys::netns::NetNs;
use bypassd_sys::routes::Routes;
use tracing::warn;

use super::enforcer::Enforcer;
use super::policy_files::Loaded;
use super::settings::Settings;
use super::{Namespace, Registry};
use crate::supervisor::Order;

fn directories(settings: &Settings) -> impl Iterator<Item = PathBuf> {
    usual_network_directory().into_iter().chain(settings.values().network_directories.iter().cloned())
}

fn bridge_port(namespace: &Namespace, interface: &str) -> Option<u32> {
    let own = NetNs::new(namespace.netns_fds()?[0].try_clone().ok()?).ok()?;
    own.enter(Routes::open).ok()?.link_named(interface)?.peer
}

impl Registry {
    pub(super) fn enforcer(&mut self) -> &mut Enforcer {
        &mut self.enforcer
    }

    /// A network's policy, with what keeps it from being applied.
    pub(crate) fn policy(&self, network: &Network) -> Loaded {
        let mut loaded = self.policy_files.get(network, directories(&self.settings));
        loaded.problem = loaded.problem.or_else(|| self.enforcer.problem(&network.id).cloned());
        loaded
    }

    pub(super) fn publish_policies(&mut self) {
        let policy_of = |network: &Network| self.policy_files.get(network, directories(&self.settings)).policy;
        self.enforcer.publish(&self.namespaces, policy_of);
    }

    /// Notes in the records what the next daemon must not have to ask a container, or a file that may be gone.
    fn complete_records(&mut self) -> bool {
        let (enforcement, mut changed) = (self.supervisors.enforcement().current(), false);
        for (owner, namespace) in &mut self.namespaces {
            let mut attachments = namespace.record().attachments.clone();
            for attachment in &mut attachments {
                let subject =
                    enforcement.of(owner).find(|found| found.member.attachment.network.id == attachment.network.id);
                attachment.network.has_policy = subject.is_some_and(|found| !found.network.policy.is_empty());
                if subject.is_some() && attachment.bridge_port.is_none() {
                    attachment.bridge_port = bridge_port(namespace, &attachment.interface);
                }
            }
            if attachments != namespace.record().attachments {
                namespace.state_mut().set_attachments(attachments);
                let saved = bypassd_ipc::records::save(&self.paths, namespace.record());
                namespace.state_mut().set_unsaved(saved.is_err());
                changed = true;
            }
        }
        changed
    }

    /// Applies the policies to the namespaces as they are now. An error is that of one of this owner's networks.
    pub(super) fn enforce(&mut self, owner: Option<&str>) -> io::Result<()> {
        let had_policies = self.supervisors.enforcement().current().networks().next().is_some();
        self.publish_policies();
        let enforcement = self.supervisors.enforcement().current();
        if (had_policies || enforcement.networks().next().is_some()) && self.complete_records() {
            self.publish_policies();
        }
        for changed in self.enforcer.apply(&self.namespaces) {
            if let Err(error) = self.enforcer.save_client_rules(&changed) {
                warn!("the port helper of container {changed:.12} goes by old rules: {error}");
            }
            self.get(&changed).map(|namespace| namespace.order(Order::PolicyChanged, &[]));
        }
        let Some(owner) = owner else { return Ok(()) };
        self.enforcer.save_client_rules(owner)?;
        let problem = enforcement.of(owner).find_map(|found| self.policy(&found.member.attachment.network).problem);
        problem.map_or(Ok(()), |problem| Err(io::Error::other(problem)))
    }

    /// Applies the networks' files, which may have changed.
    pub(crate) fn reload_policies(&mut self) {
        let _ = self.enforce(None);
        self.changed.send_replace(());
    }

    /// All namespaces of an earlier daemon are there again.
    pub(super) fn end_recovery(&mut self) {
        self.reload_policies();
        self.enforcer.drop_stored();
    }
}
