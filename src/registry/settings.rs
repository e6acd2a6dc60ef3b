//! `settings.json`, which outlives a reboot: the network modes that the user has set, and where Podman stores networks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::{fs, io};

use bypassd_core::policy::Mode;
use bypassd_core::record::Network;
use bypassd_ipc::files::{replace_file, user_directory};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

/// A mode that the user has set, with the one that the network was created with.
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

impl Values {
    /// A network that is back at its configured mode needs no entry.
    pub(crate) fn set_mode(&mut self, network_id: &str, set: SetMode) {
        self.modes.remove(network_id);
        self.modes.extend((set.mode != set.configured).then(|| (network_id.to_owned(), set)));
    }
}

#[derive(Debug)]
pub(crate) struct Settings {
    /// The path, or why there is none to write to. A file that cannot be read is never overwritten.
    file: Result<PathBuf, String>,
    values: Values,
}

impl Settings {
    pub(crate) fn load() -> Self {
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

    /// Why the file is not in use.
    pub(crate) fn problem(&self) -> Option<&str> {
        self.file.as_ref().err().map(String::as_str)
    }

    pub(crate) fn values(&self) -> &Values {
        &self.values
    }

    /// A change that cannot be saved is not made.
    pub(crate) fn change(&mut self, edit: impl FnOnce(&mut Values)) -> io::Result<()> {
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
    pub(crate) fn apply(&self, network: &mut Network) {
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
    fn the_configured_mode_leaves_no_entry() {
        let mut values = Values::default();
        values.set_mode("n1", SetMode { mode: Mode::Off, configured: Mode::Full });
        assert_eq!(values.modes["n1"].mode, Mode::Off);
        values.set_mode("n1", SetMode { mode: Mode::Full, configured: Mode::Full });
        assert_eq!(values, Values::default());
    }

    #[test]
    fn a_damaged_or_newer_file_is_named_with_a_hint() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (text, fault) in [("{", "EOF"), (r#"{"version": 2}"#, "format 2")] {
            fs::write(&file, text).unwrap();
            let why = Settings::read(file.path().into()).unwrap_err();
            assert!(why.contains(fault) && why.contains("remove it"), "{why}");
        }
    }
}
