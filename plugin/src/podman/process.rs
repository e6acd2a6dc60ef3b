//! Reads the arguments, environment and open files of the Podman process that runs us, from `/proc`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

/// The `/proc` directory of whatever started us.
pub(crate) fn parent() -> PathBuf {
    format!("/proc/{}", parent_id()).into()
}

/// The `/proc` directory of Podman, which is our parent or netavark's.
fn podman() -> &'static Path {
    static PODMAN: OnceLock<PathBuf> = OnceLock::new();
    PODMAN.get_or_init(|| {
        let status = fs::read_to_string(parent().join("status")).unwrap_or_default();
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        match (field("Name:"), field("PPid:")) {
            (Some(name), Some(above)) if name.contains("netavark") => Path::new("/proc").join(above),
            _ => parent(),
        }
    })
}

/// The zero-terminated strings of a file such as `cmdline` or `environ`.
pub(crate) fn read_strings(file: &Path) -> Vec<OsString> {
    let bytes = fs::read(file).unwrap_or_default();
    let strings = bytes.split_inclusive(|&byte| byte == 0);
    strings.map(|string| OsStr::from_bytes(string.strip_suffix(b"\0").unwrap_or(string)).to_owned()).collect()
}

/// A variable of our environment, or else of Podman's: a hook's own is empty. An empty value counts as none.
pub(crate) fn variable(name: &str) -> Option<OsString> {
    let podmans = || {
        read_strings(&podman().join("environ")).iter().find_map(|entry| {
            let value = entry.as_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"=")?;
            Some(OsStr::from_bytes(value).to_owned())
        })
    };
    env::var_os(name).or_else(podmans).filter(|value| !value.is_empty())
}

/// Every value that Podman's command line gives to an option such as `--root`.
pub(crate) fn option(name: &str) -> Vec<String> {
    values(&read_strings(&podman().join("cmdline")), name)
}

fn values(arguments: &[OsString], name: &str) -> Vec<String> {
    let mut arguments = arguments.iter().map(|argument| argument.to_string_lossy());
    let mut values = Vec::new();
    while let Some(argument) = arguments.next() {
        match argument.strip_prefix(name) {
            Some("") => values.extend(arguments.next().map(String::from)),
            Some(rest) => values.extend(rest.strip_prefix('=').map(String::from)),
            None => {}
        }
    }
    // The clean-up command that conmon runs, and that restarts a container, passes what is not set as "".
    values.retain(|value| !value.is_empty());
    values
}

/// A link to Podman's running executable, which works even after an upgrade has replaced the file.
pub(crate) fn executable_link() -> PathBuf {
    podman().join("exe")
}

pub(crate) fn executable() -> Option<PathBuf> {
    fs::read_link(executable_link()).ok()
}

/// Runs the same Podman again. Without these variables, it would look into root's home and fail.
pub(crate) fn command() -> Command {
    let mut command = Command::new(executable_link());
    let variables = ["HOME", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"].map(|name| Some((name, variable(name)?)));
    command.arg0("podman").envs(variables.into_iter().flatten());
    command
}

/// The path of a file of this name that Podman holds open, which is right under any `--root` or configuration.
pub(crate) fn open_file(name: &str) -> Option<PathBuf> {
    let descriptors = fs::read_dir(podman().join("fd")).ok()?.flatten();
    descriptors.flat_map(|entry| fs::read_link(entry.path())).find(|path| path.ends_with(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_is_found_in_both_spellings() {
        let arguments = ["podman", "--module", "a", "--module=b", "--modules=c", "run", "--module"].map(OsString::from);
        assert_eq!(values(&arguments, "--module"), ["a", "b"]);
    }

    #[test]
    fn an_empty_value_counts_as_none() {
        assert!(values(&["podman", "--root", "", "--root="].map(OsString::from), "--root").is_empty());
    }
}
