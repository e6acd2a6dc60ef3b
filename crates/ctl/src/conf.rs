//! The `containers.conf` of the Podman that this user would run.

use std::env;

use bypassd_ipc::containers_conf::{Files, Search, Version};

use crate::programs;

pub(crate) fn search() -> Search {
    let uid = nix::unistd::geteuid();
    Search::new((!uid.is_root()).then_some(uid.as_raw()), |name| env::var_os(name))
}

pub(crate) fn version() -> Version {
    programs::podman(&["--version"]).ok().and_then(|printed| Version::parse(&printed)).unwrap_or_default()
}

pub(crate) fn files() -> Files {
    Files::read(&search().paths(&[], version))
}
