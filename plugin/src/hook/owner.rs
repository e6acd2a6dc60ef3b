//! Finds out whether a container is on a bypass network. Its OCI spec does not say: that names a namespace at most.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bypassd_core::record::Record;
use bypassd_ipc::protocol::Expected;
use bypassd_ipc::{Paths, records};

use crate::driver;
use crate::podman::conf::Conf;
use crate::podman::database::{Container, PortMapping};

/// The container for which the plugin set this namespace up: `id` itself, its pod's infra, or one that it joins.
pub(crate) fn of_namespace(paths: &Paths, id: &str, namespace: &Path) -> Option<String> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let wanted = identity(namespace)?;
    // Inode numbers are reused, so a record counts only while its own path still leads to that namespace.
    let matches = |record: &Record| record.netns_inode == wanted.1 && identity(&record.netns_path) == Some(wanted);
    let own = records::load(paths, id).ok().filter(matches);
    own.or_else(|| records::all(paths).find(matches)).map(|record| record.owner)
}

/// What the plugin is going to report of a container whose namespace the runtime has yet to make.
pub(crate) fn expected(container: &Container) -> Option<Expected> {
    container.networks().first()?;
    let conf = Conf::load();
    let networks = driver::networks_of(container, &conf);
    let publishes_tcp = container.new_port_mappings.iter().any(PortMapping::is_tcp) && conf.runs_port_helper();
    (!networks.is_empty()).then_some(Expected { networks, publishes_tcp })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_is_found_by_any_path_but_not_by_a_stale_record() {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::new(dir.path());
        let [first, second] = ["first", "second"].map(|name| dir.path().join(name));
        fs::write(&first, "").unwrap();
        fs::hard_link(&first, &second).unwrap();
        let netns_inode = fs::metadata(&first).unwrap().ino();
        records::save(&paths, &Record { netns_path: first.clone(), netns_inode, ..Record::new("infra", [0; 2]) })
            .unwrap();

        assert_eq!(of_namespace(&paths, "infra", &first).unwrap(), "infra");
        assert_eq!(of_namespace(&paths, "member", &second).unwrap(), "infra");
        assert_eq!(of_namespace(&paths, "infra", dir.path()), None);
        fs::remove_file(&first).unwrap();
        assert_eq!(of_namespace(&paths, "member", &second), None);
    }
}
