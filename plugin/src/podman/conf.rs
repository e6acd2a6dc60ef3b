//! The few settings of `containers.conf` that we need.

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use bypassd_ipc::containers_conf::{Files, Search};
use ipnet::Ipv4Net;
use serde::Deserialize;

use super::{process, version};

const HELPER_DIRS: [&str; 4] =
    ["/usr/local/libexec/podman", "/usr/local/lib/podman", "/usr/libexec/podman", "/usr/lib/podman"];
const DEFAULT_SUBNET: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 88, 0, 0), 16);
const POOLS: [&str; 5] = ["10.89.0.0/16", "10.90.0.0/15", "10.92.0.0/14", "10.96.0.0/11", "10.128.0.0/9"];

/// A range that is handed out in subnets of `size` bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct Pool {
    pub(crate) base: Ipv4Net,
    pub(crate) size: u8,
}

/// The merged settings. The default value is that of a Podman with no configuration files.
#[derive(Clone, Debug, Default)]
pub struct Conf(Files);

impl Conf {
    pub fn new(files: Files) -> Self {
        Self(files)
    }

    /// The configuration of the Podman that runs us. It has accepted the same files, so errors are passed over.
    pub(crate) fn load() -> Self {
        let search = Search::new(super::host_uid(), process::variable);
        Self(Files::read(&search.paths(&process::option("--module"), version::get)))
    }

    /// The subnet of the default network `podman`, which has no file to read it from.
    pub fn default_subnet(&self) -> Ipv4Net {
        self.0.text("network.default_subnet").and_then(|(text, _)| text.parse().ok()).unwrap_or(DEFAULT_SUBNET)
    }

    pub fn default_subnet_pools(&self) -> Vec<Pool> {
        let given = self.0.get("network.default_subnet_pools").and_then(|(pools, _)| pools.clone().try_into().ok());
        given.unwrap_or_else(|| POOLS.into_iter().flat_map(str::parse).map(|base| Pool { base, size: 24 }).collect())
    }

    pub fn network_config_dir(&self) -> Option<PathBuf> {
        self.path("network.network_config_dir")
    }

    /// Where the database is, if not under the storage root.
    pub(crate) fn static_dir(&self) -> Option<PathBuf> {
        self.path("engine.static_dir")
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        self.0.text(name).filter(|(path, _)| !path.is_empty()).map(|(path, _)| path.into())
    }

    pub fn dns_servers(&self) -> Vec<IpAddr> {
        self.0.list("containers.dns_servers").items.iter().flat_map(|(server, _)| server.parse()).collect()
    }

    /// Whether Podman gives published ports to `rootlessport`. If not, no client can be handed over.
    pub(crate) fn runs_port_helper(&self) -> bool {
        self.0.pasta_forwarder(version::get).is_none()
    }

    /// Where Podman, whose executable is `podman`, looks for its helpers after `CONTAINERS_HELPER_BINARY_DIR`.
    pub(crate) fn helper_binaries_dirs(&self, podman: Option<&Path>) -> Vec<PathBuf> {
        let (list, bindir) = (self.0.list("engine.helper_binaries_dir"), podman.and_then(Path::parent));
        let mut dirs = if list.replaced_by.is_none() { built_in_helper_dirs(bindir) } else { Vec::new() };
        dirs.extend(list.items.iter().filter_map(|(dir, _)| match Path::new(dir).strip_prefix("$BINDIR") {
            Ok(rest) => Some(bindir?.join(rest)),
            Err(_) => Some(dir.into()),
        }));
        dirs
    }
}

/// A Podman that was built for another prefix looks there first. No file says where, so we try the two usual places.
fn built_in_helper_dirs(bindir: Option<&Path>) -> Vec<PathBuf> {
    let (prefix, usual) = (bindir.and_then(Path::parent), HELPER_DIRS.map(PathBuf::from));
    let own = ["libexec/podman", "lib/podman"].into_iter().filter_map(|below| Some(prefix?.join(below)));
    own.filter(|dir| !usual.contains(dir)).chain(usual.clone()).collect()
}

#[cfg(test)]
mod tests {
    use bypassd_ipc::containers_conf::File;

    use super::*;

    fn conf(texts: &[&str]) -> Conf {
        Conf(Files(texts.iter().flat_map(|text| File::parse("", text)).collect()))
    }

    #[test]
    fn helper_directories_start_from_podmans_own_prefix_and_expand_bindir() {
        let dirs = |text, podman| conf(&[text]).helper_binaries_dirs(Some(Path::new(podman)));
        assert_eq!(dirs("", "/usr/bin/podman"), HELPER_DIRS.map(PathBuf::from));
        let expected = [&["/opt/libexec/podman", "/opt/lib/podman"][..], &HELPER_DIRS, &["/opt/bin/x"]].concat();
        let appended = dirs("engine.helper_binaries_dir = ['$BINDIR/x', {append = true}]", "/opt/bin/podman");
        assert_eq!(appended, Vec::from_iter(expected.into_iter().map(Path::new)));
        assert_eq!(dirs("engine.helper_binaries_dir = ['/x']", "/opt/bin/podman"), [Path::new("/x")]);
    }

    #[test]
    fn network_settings_outlive_a_file_that_lacks_them() {
        let conf = conf(&[
            "[Network]\ndefault_subnet = '10.1.0.0/16'\nnetwork_config_dir = '/n'\n\
             Default_Subnet_Pools = [{Base = '172.20.0.0/16', SIZE = 26}]",
            "[network]\nnetwork_backend = 'netavark'",
            "not TOML",
        ]);
        assert_eq!(conf.default_subnet().to_string(), "10.1.0.0/16");
        assert_eq!(conf.default_subnet_pools(), [Pool { base: "172.20.0.0/16".parse().unwrap(), size: 26 }]);
        assert_eq!(conf.network_config_dir(), Some("/n".into()));
    }
}
