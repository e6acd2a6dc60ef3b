//! What outlives a reboot: the modes that the user has set, and where Podman keeps networks.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::{Deserialize, Serialize};

use super::Network;
use crate::policy::Mode;

const VERSION: u32 = 1;

/// The user's directory of an XDG kind, such as `XDG_STATE_HOME` with its default `.local/state`.
pub fn user_directory(variable: &str, under_home: &str) -> Option<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    absolute(variable).or_else(|| Some(absolute("HOME")?.join(under_home)))
}

/// Where Podman keeps networks unless it is told otherwise. The daemon is told of other places.
pub fn usual_network_directory() -> Option<PathBuf> {
    Some(Path::new(&env::var_os("HOME")?).join(".local/share/containers/storage/networks"))
}

/// Replaces a file in one step, so that neither a reader nor a power cut meets half of it.
pub fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let written = fs::File::create(&draft).and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()));
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| drop(fs::remove_file(&draft)))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetMode {
    pub mode: Mode,
    pub configured: Mode,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Values {
    version: u32,
    /// By network ID.
    #[serde(default)]
    pub modes: BTreeMap<String, SetMode>,
    #[serde(default)]
    pub network_directories: BTreeSet<PathBuf>,
}

#[derive(Debug)]
pub struct Settings {
    /// Or why there is no file to write. One that cannot be read is never overwritten.
    file: Result<PathBuf, String>,
    values: Values,
}

impl Settings {
    pub fn load() -> Self {
        let directory = user_directory("XDG_STATE_HOME", ".local/state").ok_or("HOME is not set".to_owned());
        let loaded = directory.and_then(|directory| Self::read(directory.join("bypassd/settings.json")));
        loaded.unwrap_or_else(|why| {
            tracing::warn!("networks have their configured modes, and no other can be set: {why}");
            Self { file: Err(why), values: Values::default() }
        })
    }

    fn read(path: PathBuf) -> Result<Self, String> {
        let values = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Ok(Values { version: VERSION, ..Values::default() })
            }
            read => read.and_then(|bytes| Ok(serde_json::from_slice::<Values>(&bytes)?)),
        };
        let fault = match values {
            Ok(values) if values.version == VERSION => return Ok(Self { file: Ok(path), values }),
            Ok(values) => format!("it has format {}, not {VERSION}", values.version),
            Err(error) => error.to_string(),
        };
        Err(format!("cannot read {} ({fault}); remove it, then run `systemctl --user restart bypassd`", path.display()))
    }

    pub fn values(&self) -> &Values {
        &self.values
    }

    /// A change that cannot be saved is not made.
    pub fn change(&mut self, edit: impl FnOnce(&mut Values)) -> io::Result<()> {
        let mut values = self.values.clone();
        edit(&mut values);
        if values != self.values {
            let path = self.file.as_ref().map_err(|why| io::Error::other(why.clone()))?;
            replace_file(path, &serde_json::to_vec_pretty(&values)?)
                .map_err(|error| io::Error::other(format!("cannot write {}: {error}", path.display())))?;
            self.values = values;
        }
        Ok(())
    }

    /// Gives a network, as Podman has it, the mode that is in effect.
    pub fn apply(&self, network: &mut Network) {
        if let Some(set) = self.values.modes.get(&network.id) {
            network.options.mode = set.mode;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mode_is_read_back_and_applied() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("bypassd/settings.json");
        let set = SetMode { mode: Mode::Off, configured: Mode::Full };
        Settings::read(path.clone()).unwrap().change(|values| values.modes.extend([("n1".into(), set)])).unwrap();
        let mut networks = ["n1", "n2"].map(|id| Network { id: id.into(), ..Network::default() });
        networks.iter_mut().for_each(|network| Settings::read(path.clone()).unwrap().apply(network));
        assert_eq!(networks.map(|network| network.options.mode), [Mode::Off, Mode::Full]);
    }

    #[test]
    fn a_damaged_or_newer_file_is_named_with_the_cure() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (text, fault) in [("{", "EOF"), (r#"{"version": 2}"#, "format 2")] {
            fs::write(&file, text).unwrap();
            let why = Settings::read(file.path().into()).unwrap_err();
            assert!(why.contains(fault) && why.contains("remove it"), "{why}");
        }
    }
}
