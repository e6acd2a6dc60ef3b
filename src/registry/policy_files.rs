//! Each network's policy, which is among the options in Podman's own file for that network.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bypassd_core::access::{self, Policy, Stored};
use bypassd_core::record::Network;
use bypassd_ipc::files::replace_file;
use bypassd_sys::heap;
use nix::fcntl::{FcntlArg, fcntl};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

/// The inode, the size and the time of a file.
type Stamp = (u64, u64, i64, i64);

#[derive(Clone)]
pub(crate) struct Loaded {
    pub(crate) policy: Arc<Policy>,
    /// Why it is closed in place of the network's own.
    pub(crate) problem: Option<String>,
    file: Option<(PathBuf, Stamp)>,
}

impl Loaded {
    pub(crate) fn path(&self) -> Option<&Path> {
        self.file.as_ref().map(|(path, _)| &**path)
    }

    fn closed(problem: String, file: Option<(PathBuf, Stamp)>) -> Self {
        Self { policy: Arc::new(Policy::closed()), problem: Some(format!("nothing is allowed, since {problem}")), file }
    }
}

#[derive(Deserialize)]
struct NetworkFile {
    id: String,
    #[serde(default)]
    options: Stored,
}

fn stamp(path: &Path) -> Option<Stamp> {
    fs::metadata(path).ok().map(|found| (found.ino(), found.size(), found.mtime(), found.mtime_nsec()))
}

/// `None` unless the file is this network's, and whole.
fn read(path: PathBuf, network_id: &str) -> Option<Loaded> {
    let (stamp, NetworkFile { id, options }) = (stamp(&path)?, serde_json::from_slice(&fs::read(&path).ok()?).ok()?);
    let parsed = (id == network_id).then(|| Policy::parse(&options))?;
    let wrong = |why| format!("{} has a wrong policy ({why}); correct it, or create the network again", path.display());
    Some(match parsed.map_err(wrong) {
        Ok(policy) => Loaded { policy: Arc::new(policy), problem: None, file: Some((path, stamp)) },
        Err(problem) => Loaded::closed(problem, Some((path, stamp))),
    })
}

/// What was last read, by network ID.
#[derive(Default)]
pub(crate) struct PolicyFiles(Mutex<HashMap<String, Loaded>>);

impl PolicyFiles {
    /// Reads the network's file in one of these directories, if it has changed. Podman rewrites a file in place, so
    /// the last policy stays while there is no whole one.
    pub(crate) fn get(&self, network: &Network, directories: impl Iterator<Item = PathBuf>) -> Loaded {
        let mut known = self.0.lock();
        let is_current = |found: &&Loaded| found.file.as_ref().is_some_and(|(path, old)| stamp(path) == Some(*old));
        if let Some(current) = known.get(&network.id).filter(is_current) {
            return current.clone();
        }
        let found = directories
            .map(|directory| directory.join(format!("{}.json", network.name)))
            .find_map(|path| read(path, &network.id));
        if found.as_ref().is_some_and(|found| !found.policy.is_empty()) {
            heap::trim();
        }
        let last = known.remove(&network.id).filter(|last| last.file.is_some() && !last.policy.is_empty());
        let missing = || match network.has_policy {
            true => Loaded::closed("the daemon cannot read the network's file; create the network again".into(), None),
            false => Loaded { policy: Arc::default(), problem: None, file: None },
        };
        let loaded = found.or(last).unwrap_or_else(missing);
        known.insert(network.id.clone(), loaded.clone());
        loaded
    }

    pub(crate) fn retain(&self, exists: impl Fn(&String) -> bool) {
        self.0.lock().retain(|id, _| exists(id));
    }
}

/// Changes the policy in a network's file, under Podman's lock. This blocks. The inner error is the change's.
pub(crate) fn edit<T>(
    path: &Path,
    id: &str,
    change: impl FnOnce(&mut Policy) -> Result<T, String>,
) -> io::Result<Result<T, String>> {
    let lock = File::options().append(true).create(true).open(path.with_file_name("netavark.lock"))?;
    let whole = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    // Unlike a process's lock, this kind also keeps the daemon's own threads apart.
    fcntl(&lock, FcntlArg::F_OFD_SETLKW(&whole))?;
    let mut definition: Value = serde_json::from_slice(&fs::read(path)?)?;
    if definition["id"] != id {
        return Err(io::ErrorKind::NotFound.into());
    }
    let mut options = serde_json::from_value::<Option<Stored>>(definition["options"].take())?.unwrap_or_default();
    let changed = Policy::parse(&options).and_then(|mut policy| {
        let result = change(&mut policy)?;
        access::store(&policy, &mut options).map(|()| result)
    });
    if changed.is_ok() {
        definition["options"] = json!(options);
        replace_file(path, &serde_json::to_vec_pretty(&definition)?)?;
    }
    Ok(changed)
}
