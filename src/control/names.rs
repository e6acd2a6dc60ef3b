//! Reading containers' current names. `podman rename` runs no hook, but it rewrites a list in Podman's storage.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

/// The second lists the containers that are run with `--rm`.
const LISTS: [&str; 2] = ["containers.json", "volatile-containers.json"];

#[derive(Deserialize)]
struct Entry {
    id: String,
    #[serde(default)]
    names: Vec<String>,
}

/// Where the lists are, one for each storage driver, in the storage that has this directory of networks.
pub(crate) fn directories(networks: &Path) -> impl Iterator<Item = PathBuf> + Clone {
    ["overlay-containers", "vfs-containers", "btrfs-containers"].map(|name| networks.with_file_name(name)).into_iter()
}

/// The names by container ID. The format is private to Podman, so a list that cannot be parsed is skipped.
pub(crate) fn read(directories: impl Iterator<Item = PathBuf>) -> HashMap<String, String> {
    let files = directories.flat_map(|directory| LISTS.map(|list| directory.join(list))).flat_map(fs::read);
    let entries = files.flat_map(|json| serde_json::from_slice::<Vec<Entry>>(&json)).flatten();
    entries.filter_map(|Entry { id, names }| Some((id, names.into_iter().next()?))).collect()
}
