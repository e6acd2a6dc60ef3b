//! The file with the names of other hosts' containers that we add to the directory of aardvark-dns, Podman's resolver.

use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub const PID_FILE: &str = "aardvark.pid";

/// No network's name has a `%`, so this never collides with a file of netavark's.
fn names_file(directory: &Path, network: &str) -> PathBuf {
    directory.join(format!("{network}%remote"))
}

/// The aardvark-dns that serves this directory, if it runs.
pub fn process(directory: &Path) -> Option<Pid> {
    let pid = fs::read_to_string(directory.join(PID_FILE)).ok()?.trim().parse().ok()?;
    fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.contains("aardvark").then(|| Pid::from_raw(pid))
}

fn reload(directory: &Path) {
    if let Some(pid) = process(directory) {
        let _ = kill(pid, Signal::SIGHUP);
    }
}

/// Removes our file once netavark has removed the network's own: aardvark-dns must end with the last
/// container, or it would stay behind in a namespace that Podman replaces. Both the plugin and the daemon call it.
pub fn tidy(directory: &Path, network: &str) {
    if !directory.join(network).exists() && fs::remove_file(names_file(directory, network)).is_ok() {
        reload(directory);
    }
}

/// Gives the resolver these names of other hosts' containers, while the network has a container here.
pub fn write(directory: &Path, network: &str, text: &str) -> io::Result<()> {
    let path = names_file(directory, network);
    if directory.join(network).exists() && fs::read(&path).ok().is_none_or(|old| old != text.as_bytes()) {
        // A temporary file inside the directory would be read as one more network.
        let temporary = directory.with_file_name(format!("bypassd-{network}.new"));
        fs::write(&temporary, text).and_then(|()| fs::rename(temporary, path))?;
        reload(directory);
    }
    // The last container may have gone meanwhile.
    tidy(directory, network);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_never_outlast_the_networks_own_file() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("aardvark-dns");
        let count = || fs::read_dir(&directory).unwrap().count();
        fs::create_dir(&directory).unwrap();
        write(&directory, "mesh", "names").unwrap();
        assert_eq!(count(), 0);
        fs::write(directory.join("mesh"), "").unwrap();
        write(&directory, "mesh", "names").unwrap();
        assert_eq!(count(), 2);
        fs::remove_file(directory.join("mesh")).unwrap();
        tidy(&directory, "mesh");
        assert_eq!(count(), 0);
    }
}
