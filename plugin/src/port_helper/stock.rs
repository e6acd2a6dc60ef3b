//! Executes Podman's own `rootlessport`, for a container whose ports bypassd does not serve.

use std::env;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, bail};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::podman;

const NAME: &str = "rootlessport";

/// How this program's path ends in every installation of bypassd.
const INSTALLED_PATH: &str = "bypassd/helpers/rootlessport";

/// Lists the copies of this program that have already run, so that two in unusual places cannot exec each other.
const VISITED_VARIABLE: &str = "BYPASSD_PORT_HELPERS_PASSED";

/// Becomes the stock helper, with `input` on its stdin. It returns only to say why it could not.
pub(crate) fn exec(input: &[u8]) -> Result<()> {
    let mut stdin = File::from(memfd_create(NAME, MFdFlags::MFD_CLOEXEC)?);
    stdin.write_all(input)?;
    stdin.rewind()?;
    let mut visited: Vec<PathBuf> = env::var_os(VISITED_VARIABLE).iter().flat_map(env::split_paths).collect();
    visited.extend(env::current_exe());
    let directories = podman::conf::Conf::load().helper_binaries_dirs(podman::process::executable().as_deref());
    let mut failure = String::new();
    for path in directories.iter().flat_map(|directory| fs::canonicalize(directory.join(NAME))) {
        if !path.ends_with(INSTALLED_PATH) && !visited.contains(&path) {
            let mut command = Command::new(&path);
            command.arg0(NAME).args(env::args_os().skip(1)).env(VISITED_VARIABLE, env::join_paths(&visited)?);
            failure = format!(" ({}: {})", path.display(), command.stdin(stdin.try_clone()?).exec());
        }
    }
    bail!(
        "bypassd cannot run Podman's own {NAME} from any of {directories:?}{failure}; reinstall Podman, or add its \
         directory to helper_binaries_dir in containers.conf"
    )
}
