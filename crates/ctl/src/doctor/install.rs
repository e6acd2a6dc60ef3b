//! The `doctor` checks of bypassd's drop-in for `containers.conf`, and of the three programs that it has Podman run.

use std::fs;
use std::path::Path;

use bypassd_ipc::containers_conf::{File, Files, Version};
use nix::unistd::{AccessFlags, access};

use super::{Checked, Finding, REINSTALL, fault};
use crate::conf;

const DROP_IN: &str = "50-bypass.conf";
const HELPERS: &str = "CONTAINERS_HELPER_BINARY_DIR";

pub(crate) struct Installation {
    files: Files,
    podman: Version,
}

impl Installation {
    pub(crate) fn read() -> Self {
        let podman = conf::version();
        Self { files: Files::read(&conf::search().paths(&[], || podman)), podman }
    }

    /// bypassd's drop-ins. There are two if it is installed both for all users and for this one.
    fn drop_ins(&self) -> impl Iterator<Item = &File> {
        self.files.0.iter().filter(|file| file.path.ends_with(DROP_IN))
    }

    pub(crate) fn drop_in(&self) -> Checked {
        match (self.drop_ins().last(), conf::search().only_file()) {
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

    /// The drop-ins' entries that are still in a list after all files, in its order. There is at least one.
    fn entries(&self, name: &str) -> Result<Vec<&str>, Finding> {
        let absent = || fault("without the drop-in, Podman does not run it", "see above");
        let drop_in = self.drop_ins().last().ok_or_else(absent)?;
        let ours: Vec<_> = self.drop_ins().flat_map(|file| file.strings(name)).collect();
        let list = self.files.list(name);
        let kept: Vec<_> = list.items.iter().map(|(item, _)| *item).filter(|item| ours.contains(item)).collect();
        match list.replaced_by {
            _ if !kept.is_empty() => Ok(kept),
            Some(file) if !ours.is_empty() => {
                Err(fault(format!("{} replaces {name}", file.path.display()), "write {append = true} in that list"))
            }
            _ => Err(fault(format!("{} lacks {name}", drop_in.path.display()), REINSTALL)),
        }
    }

    /// Podman takes the first plugin of a name.
    pub(crate) fn plugin(&self) -> Checked {
        program(&Path::new(self.entries("network.netavark_plugin_dirs")?[0]).join("bypass"))
    }

    /// Podman takes the last hook of a name.
    pub(crate) fn hook(&self) -> Checked {
        let directories = self.entries("engine.hooks_dir")?;
        let file = Path::new(directories[directories.len() - 1]).join("bypassd.json");
        let unreadable = |why: String| fault(format!("cannot read {}: {why}", file.display()), REINSTALL);
        let json = fs::read(&file).map_err(|error| unreadable(error.to_string()))?;
        let hook: serde_json::Value = serde_json::from_slice(&json).map_err(|error| unreadable(error.to_string()))?;
        program(Path::new(hook["hook"]["path"].as_str().ok_or_else(|| unreadable("it names no program".into()))?))
    }

    pub(crate) fn helper(&self) -> Checked {
        let directory = self.helper_directory()?;
        // Podman leaves a variable alone that it finds in its own environment.
        if std::env::var_os(HELPERS).is_some_and(|value| value != directory) {
            return Err(fault(format!("{HELPERS} is set in the environment"), "unset it, and use helper_binaries_dir"));
        }
        program(&Path::new(directory).join("rootlessport"))
    }

    fn helper_directory(&self) -> Result<&str, Finding> {
        if let Some(file) = self.files.pasta_forwarder(|| self.podman) {
            return Err(fault(
                format!("{} has pasta forward published ports, so their clients are not switched", file.path.display()),
                "stop all containers, then set rootless_port_forwarder = \"rootlessport\" there",
            ));
        }
        let (ours, env) = (self.entries("engine.env")?, self.files.list("engine.env").items);
        // Of several values for one variable, Podman takes the first.
        let first = env.into_iter().find_map(|(entry, file)| {
            let directory = entry.strip_prefix(HELPERS)?.strip_prefix('=')?;
            Some((ours.contains(&entry), directory, file))
        });
        match first {
            Some((true, directory, _)) => Ok(directory),
            Some((false, _, file)) => Err(fault(
                format!("{} sets {HELPERS} first", file.path.display()),
                "remove that, and use helper_binaries_dir there",
            )),
            None => Err(fault(format!("{DROP_IN} does not set {HELPERS}"), REINSTALL)),
        }
    }
}

fn program(path: &Path) -> Checked {
    access(path, AccessFlags::X_OK)
        .map(|()| path.display().to_string())
        .map_err(|error| fault(format!("cannot run {}: {}", path.display(), error.desc()), REINSTALL))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The helper's directory or its fault, with one file before the drop-in and one after it.
    fn helper(before: &str, after: &str, podman: Version) -> String {
        let drop_in = include_str!("../../../../containers.conf.d/50-bypass.conf.in");
        let texts = [("before", before), (DROP_IN, drop_in), ("after", after)];
        let installation =
            Installation { files: Files(texts.map(|(path, text)| File::parse(path, text).unwrap()).into()), podman };
        installation
            .helper_directory()
            .map_or_else(|found| format!("{}; {}", found.detail, found.hint.unwrap()), String::from)
    }

    const OURS: &str = "@LIBEXECDIR@/bypassd/helpers";

    #[test]
    fn the_first_value_of_the_variable_wins() {
        let other = "engine.env = ['CONTAINERS_HELPER_BINARY_DIR=/other']";
        assert_eq!(helper("", other, Version::V5), OURS);
        assert!(helper(other, "", Version::V5).starts_with("before sets CONTAINERS_HELPER_BINARY_DIR first"));
        assert!(helper("", "engine.env = [{append = false}]", Version::V5).starts_with("after replaces engine.env"));
    }

    #[test]
    fn the_pasta_forwarder_is_named_with_a_hint() {
        let pasta = "network.rootless_port_forwarder = 'pasta'";
        let found = helper("", pasta, Version::V6);
        assert!(found.starts_with("after has pasta forward") && found.contains("= \"rootlessport\""), "{found}");
        assert_eq!(helper("", pasta, Version::V5_7), OURS);
    }
}
