//! A network's authority and its proxy's credentials, in a file that only the user can read.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bypassd_core::proxy::Credentials;
use bypassd_core::record::is_id;
use bypassd_ipc::files::{json_files, replace_file, user_directory};
use serde::{Deserialize, Serialize};

use crate::authority;

const VERSION: u32 = 1;
/// Podman stores a new network within this time after we have stored its secrets.
const CREATION: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub struct Secrets {
    version: u32,
    /// The authority's, as PEM.
    pub certificate: String,
    pub(crate) key: String,
    pub credentials: Option<Credentials>,
}

fn directory() -> Option<PathBuf> {
    Some(user_directory("XDG_STATE_HOME", ".local/state")?.join("bypassd/secrets"))
}

pub(crate) fn path(network_id: &str) -> io::Result<PathBuf> {
    let directory = directory().filter(|_| is_id(network_id)).ok_or(io::ErrorKind::InvalidInput)?;
    Ok(directory.join(format!("{network_id}.json")))
}

impl Secrets {
    /// Makes a new authority, and saves it with the credentials.
    pub fn create(network_id: &str, credentials: Option<Credentials>) -> io::Result<Self> {
        let (path, (certificate, key)) = (path(network_id)?, authority::generate(network_id)?);
        let new = Self { version: VERSION, certificate, key, credentials };
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&path))?;
        replace_file(&path, &serde_json::to_vec(&new)?)?;
        fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| new)
    }

    pub fn read(path: &Path) -> io::Result<Self> {
        let found = serde_json::from_slice(&fs::read(path)?).ok().filter(|found: &Self| found.version == VERSION);
        let cure = "upgrade bypassd, or create the network again";
        found.ok_or_else(|| io::Error::other(format!("{} is damaged, or of a newer bypassd; {cure}", path.display())))
    }

    /// A network whose file has gone, as after a copy to another host, gets a new authority.
    pub fn load(network_id: &str) -> io::Result<Self> {
        match Self::read(&path(network_id)?) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::create(network_id, None),
            found => found,
        }
    }
}

/// Removes the secrets of networks that have been removed.
#[derive(Default)]
pub struct Sweeper {
    seen: HashSet<String>,
}

impl Sweeper {
    /// `networks` are the IDs of all that exist.
    pub fn sweep(&mut self, networks: HashSet<String>) {
        for path in directory().into_iter().flat_map(json_files) {
            let id = path.file_stem().unwrap_or_default().to_string_lossy();
            let age = fs::metadata(&path).and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
            if !networks.contains(&*id) && (self.seen.contains(&*id) || age > Some(CREATION)) {
                let _ = fs::remove_file(&path);
            }
        }
        self.seen = networks;
    }
}
