//! The version of the Podman that runs us. `podman --version` takes no lock, but 50 ms, so its output is cached.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::OnceLock;

use bypassd_ipc::containers_conf::Version;

use super::{process, runtime_paths};

pub(crate) fn get() -> Version {
    static VERSION: OnceLock<Version> = OnceLock::new();
    *VERSION.get_or_init(|| {
        let cache = runtime_paths().map(|paths| paths.root().join("podman-version"));
        cached(cache.as_deref(), &process::executable_link(), run_podman).unwrap_or_default()
    })
}

fn run_podman() -> Option<String> {
    // Other programs run netavark and its plugins too.
    process::executable()
        .filter(|path| path.file_name().is_some_and(|name| name.to_string_lossy().contains("podman")))?;
    let output = process::command().arg("--version").stdin(Stdio::null()).output().ok()?;
    String::from_utf8(output.stdout).ok()
}

/// The cache is valid only for the executable that it was written for, so an upgrade or a second Podman is run anew.
fn cached(cache: Option<&Path>, executable: &Path, run_podman: impl FnOnce() -> Option<String>) -> Option<Version> {
    let file = fs::metadata(executable).ok()?;
    let identity = format!("{} {} {} {}\n", file.dev(), file.ino(), file.size(), file.ctime());
    // Without its newline, the text is one that another container's start is still writing.
    let parse_cache = |text: String| Version::parse(text.strip_prefix(&identity)?.strip_suffix('\n')?);
    cache.and_then(|cache| parse_cache(fs::read_to_string(cache).ok()?)).or_else(|| {
        let printed = run_podman()?;
        let _ = cache.map(|cache| fs::write(cache, identity.clone() + &printed));
        Version::parse(&printed)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_executable_is_asked_once_and_again_when_it_is_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let [cache, podman] = ["cache", "podman"].map(|name| dir.path().join(name));
        let version = |answer| cached(Some(&cache), &podman, || Some(format!("podman version {answer}\n")));
        fs::write(&podman, "old").unwrap();
        assert_eq!(version("5.7.1"), Some(Version::V5_7));
        assert_eq!(version("6.0.0"), Some(Version::V5_7));
        fs::write(&podman, "newer").unwrap();
        assert_eq!(version("6.0.0"), Some(Version::V6));
    }
}
