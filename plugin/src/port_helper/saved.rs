//! What a port helper leaves in a file, for the one that has to take its place if it is killed.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use bypassd_core::ports::PublishedPort;
use bypassd_ipc::files::replace_file;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Saved {
    version: u32,
    /// The directory of the socket on which Podman announces a new address, if it will.
    pub(crate) reload_dir: Option<PathBuf>,
    /// The container's address that Podman has last announced.
    pub(crate) target: Option<IpAddr>,
    pub(crate) ports: Vec<PublishedPort>,
}

impl Saved {
    pub(crate) fn new(reload_dir: Option<PathBuf>, target: Option<IpAddr>) -> Self {
        Self { version: VERSION, reload_dir, target, ports: Vec::new() }
    }

    pub(crate) fn load(path: &Path) -> Option<Self> {
        serde_json::from_slice::<Self>(&fs::read(path).ok()?).ok().filter(|saved| saved.version == VERSION)
    }

    pub(crate) fn save(&self, path: &Path) -> io::Result<()> {
        replace_file(path, &serde_json::to_vec(self)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_and_another_does_not() {
        let (directory, sample) =
            (tempfile::tempdir().unwrap(), include_str!("../../../tests/samples/helper-ports-1.json"));
        let load = |text: &str| {
            fs::write(directory.path().join("ports"), text).unwrap();
            Saved::load(&directory.path().join("ports"))
        };
        let ports: Vec<_> = load(sample).unwrap().ports.iter().map(ToString::to_string).collect();
        assert_eq!(ports, ["8080:80", "127.0.0.1:5353:53/udp"]);
        assert_eq!(load(&sample.replace(r#""version":1"#, r#""version":2"#)), None);
    }
}
