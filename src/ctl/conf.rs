//! Podman's configuration files, kept apart so that a fault can be traced to the one that causes it.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use toml::{Table, Value};

use crate::state::settings::user_directory;

pub struct File {
    pub path: PathBuf,
    table: Table,
}

impl File {
    /// `name` is `SECTION.KEY`.
    pub fn get(&self, name: &str) -> Option<&Value> {
        name.split_once('.').and_then(|(section, key)| self.table.get(section)?.get(key))
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.as_str()
    }

    pub fn list(&self, name: &str) -> &[Value] {
        self.get(name).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }
}

pub fn user_drop_ins() -> Result<PathBuf> {
    Ok(user_directory("XDG_CONFIG_HOME", ".config").context("HOME is not set")?.join("containers/containers.conf.d"))
}

/// A file that Podman reads in place of all the usual ones.
pub fn sole_file() -> Option<PathBuf> {
    named_by("CONTAINERS_CONF")
}

/// A file that Podman reads after all others.
pub fn last_file() -> Option<PathBuf> {
    named_by("CONTAINERS_CONF_OVERRIDE")
}

fn named_by(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// A main file, and then its drop-ins.
fn family(drop_ins: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(drop_ins).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut paths: Vec<_> = entries.filter(|path| path.extension().is_some_and(|end| end == "conf")).collect();
    paths.sort();
    paths.insert(0, drop_ins.with_extension(""));
    paths
}

/// In the order in which Podman reads them. It reports those that do not parse itself.
pub fn files() -> Vec<File> {
    let mut paths = vec![PathBuf::from("/usr/share/containers/containers.conf")];
    paths.extend(family(Path::new("/etc/containers/containers.conf.d")));
    paths.extend(user_drop_ins().iter().flat_map(|directory| family(directory)));
    let read = |path: PathBuf| Some(File { table: fs::read_to_string(&path).ok()?.parse().ok()?, path });
    sole_file().map_or(paths, |only| vec![only]).into_iter().chain(last_file()).filter_map(read).collect()
}
