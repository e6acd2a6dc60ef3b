//! The rules for a container's clients, in the runtime directory. Its port helper goes by them when it takes a client
//! without the daemon. A container's file names its networks, each of which has a file of its own.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io};

use bypassd_core::access::{Policy, Stored};
use serde::{Deserialize, Serialize};

use crate::Paths;
use crate::files::replace_file;

const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientRules {
    pub networks: BTreeSet<String>,
    pub policies: Vec<Stored>,
}

#[derive(Serialize, Deserialize)]
struct File {
    version: u32,
    #[serde(flatten)]
    rules: ClientRules,
}

impl ClientRules {
    /// `None` if there is no such file.
    pub fn read(path: &Path) -> io::Result<Option<Self>> {
        match fs::read(path).and_then(|json| Ok(serde_json::from_slice(&json)?)) {
            Ok(File { version: VERSION, rules }) => Ok(Some(rules)),
            Ok(_) => Err(io::ErrorKind::InvalidData.into()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn load(paths: &Paths, id: &str) -> io::Result<Option<Self>> {
        Self::read(&paths.policy_file(id, "json"))
    }

    /// With no rules, the file goes. Gives whether anything has changed.
    pub fn save(self, paths: &Paths, id: &str) -> io::Result<bool> {
        let (path, wanted) = (paths.policy_file(id, "json"), Some(self).filter(|rules| *rules != Self::default()));
        match wanted {
            _ if Self::read(&path).is_ok_and(|found| found == wanted) => return Ok(false),
            Some(rules) => replace_file(&path, &serde_json::to_vec(&File { version: VERSION, rules })?)?,
            None => fs::remove_file(path)?,
        }
        Ok(true)
    }

    /// Every policy that the container's clients have to pass. One that cannot be read allows nothing.
    pub fn policies(paths: &Paths, owner: &str) -> Vec<Policy> {
        let read = || {
            let Self { networks, mut policies } = Self::load(paths, owner).ok()?.unwrap_or_default();
            for network in networks {
                policies.extend(Self::load(paths, &network).ok()??.policies);
            }
            policies.iter().map(|stored| Policy::parse(stored).ok()).collect::<Option<_>>()
        };
        read().unwrap_or_else(|| vec![Policy::closed()])
    }
}
