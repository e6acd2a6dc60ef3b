//! The checks of the drop-in, and of the three programs that it has Podman run.

use std::fs;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use toml::Value;

use super::{Checked, Finding, REINSTALL, fault};
use crate::ctl::conf::{self, File};

const DROP_IN: &str = "50-bypass.conf";
const HELPERS: &str = "CONTAINERS_HELPER_BINARY_DIR=";

/// The drop-in, and the files that Podman reads after it. Empty if there is none.
pub struct Wiring(Vec<File>);

impl Wiring {
    pub fn read() -> Self {
        let mut files = conf::files();
        let start = files.iter().rposition(|file| file.path.ends_with(DROP_IN)).unwrap_or(files.len());
        Self(files.split_off(start))
    }

    pub fn drop_in(&self) -> Checked {
        match (self.0.first(), conf::sole_file()) {
            (Some(file), _) => Ok(file.path.display().to_string()),
            (None, Some(only)) => Err(fault(
                format!("CONTAINERS_CONF is set, so Podman reads only {}", only.display()),
                "unset it, or use CONTAINERS_CONF_OVERRIDE in its place",
            )),
            (None, None) => Err(fault(
                format!("no valid {DROP_IN} is in containers.conf.d, under /etc/containers or ~/.config/containers"),
                REINSTALL,
            )),
        }
    }

    /// The directory that the drop-in adds to a list, unless a later file takes it out again.
    fn directory(&self, list: &str, prefix: &str) -> Result<PathBuf, Finding> {
        let entry = |file: &File| {
            file.list(list).iter().find_map(|item| item.as_str()?.strip_prefix(prefix)).map(PathBuf::from)
        };
        let (ours, later) =
            self.0.split_first().ok_or_else(|| fault("without the drop-in, Podman does not run it", "see above"))?;
        let directory = entry(ours).ok_or_else(|| fault(format!("{} lacks {list}", ours.path.display()), REINSTALL))?;
        let replaces = |item: &Value| item.get("append").and_then(Value::as_bool) == Some(false);
        for file in later.iter().filter(|file| entry(file).as_ref() != Some(&directory)) {
            let path = file.path.display();
            if file.list(list).iter().any(replaces) {
                return Err(fault(format!("{path} replaces {list}"), "write {append = true} in that list"));
            }
            if !prefix.is_empty() && entry(file).is_some() {
                return Err(fault(
                    format!("{path} sets {prefix} too"),
                    "remove that, and use helper_binaries_dir there",
                ));
            }
        }
        Ok(directory)
    }

    pub fn plugin(&self) -> Checked {
        program(&self.directory("network.netavark_plugin_dirs", "")?.join("bypass"))
    }

    pub fn hook(&self) -> Checked {
        let file = self.directory("engine.hooks_dir", "")?.join("bypassd.json");
        let unreadable = |why: String| fault(format!("cannot read {}: {why}", file.display()), REINSTALL);
        let json = fs::read(&file).map_err(|error| unreadable(error.to_string()))?;
        let hook: serde_json::Value = serde_json::from_slice(&json).map_err(|error| unreadable(error.to_string()))?;
        program(Path::new(hook["hook"]["path"].as_str().ok_or_else(|| unreadable("it names no program".into()))?))
    }

    pub fn helper(&self) -> Checked {
        let directory = self.directory("engine.env", HELPERS)?;
        // Podman leaves a variable alone that it finds in its own environment.
        let variable = HELPERS.trim_end_matches('=');
        if std::env::var_os(variable).is_some_and(|value| value != directory.as_os_str()) {
            return Err(fault(
                format!("{variable} is set in the environment"),
                "unset it, and use helper_binaries_dir",
            ));
        }
        program(&directory.join("rootlessport"))
    }
}

fn program(path: &Path) -> Checked {
    access(path, AccessFlags::X_OK)
        .map(|()| path.display().to_string())
        .map_err(|error| fault(format!("cannot run {}: {}", path.display(), error.desc()), REINSTALL))
}
