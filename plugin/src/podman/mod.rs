//! Finds out about the Podman that runs us. We cannot call its engine, since it holds its locks while it waits for us.

pub mod conf;
pub mod database;
pub(crate) mod networks;
pub(crate) mod process;
pub(crate) mod version;

use std::fs;
use std::path::{Path, PathBuf};

use bypassd_ipc::Paths;

/// The paths of the user's daemon. `None` under rootful Podman, which has no daemon.
pub(crate) fn runtime_paths() -> Option<Paths> {
    let uid = host_uid()?;
    let runtime = process::variable("XDG_RUNTIME_DIR").map(PathBuf::from).filter(|dir| dir.is_absolute());
    Some(Paths::new(runtime.unwrap_or_else(|| format!("/run/user/{uid}").into())))
}

/// The host's user who runs rootless Podman, or `None` if Podman is rootful.
fn host_uid() -> Option<u32> {
    match nix::unistd::geteuid().as_raw() {
        0 => rootless_uid(&fs::read_to_string("/proc/self/uid_map").ok()?),
        uid => Some(uid),
    }
}

/// Rootless Podman maps root to its user alone. A system container maps root as the start of a whole range.
fn rootless_uid(uid_map: &str) -> Option<u32> {
    uid_map.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["0", outside, "1"] => outside.parse().ok().filter(|&uid| uid != 0),
        _ => None,
    })
}

/// Guesses Podman's storage root, for when its open files do not tell.
fn storage_root() -> Option<PathBuf> {
    let under_home = || Some(Path::new(&process::variable("HOME")?).join(".local/share"));
    let data_home = || process::variable("XDG_DATA_HOME").map(PathBuf::from).or_else(under_home);
    let default = || match host_uid() {
        Some(_) => Some(data_home()?.join("containers/storage")),
        None => Some("/var/lib/containers/storage".into()),
    };
    process::option("--root").pop().map(PathBuf::from).or_else(default)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_podmans_own_user_namespace_counts_as_rootless() {
        assert_eq!(rootless_uid("         0       1000          1\n         1     100000      65536\n"), Some(1000));
        assert_eq!(rootless_uid("         0          0 4294967295\n"), None);
        assert_eq!(rootless_uid("         0     100000      65536\n"), None);
        assert_eq!(rootless_uid("         0          0          1\n"), None);
    }
}
