//! Handing a container over to Podman's own `rootlessport`.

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

/// Where every install of ours has it.
const OURS: &str = "bypassd/helpers/rootlessport";

/// The copies of this program that have already passed the job on, so that two in odd places cannot loop.
const PASSED: &str = "BYPASSD_PORT_HELPERS_PASSED";

/// Becomes the stock helper, with `input` on its stdin. It returns only to say why it could not.
pub fn exec(input: &[u8]) -> Result<()> {
    let mut stdin = File::from(memfd_create(NAME, MFdFlags::MFD_CLOEXEC)?);
    stdin.write_all(input)?;
    stdin.rewind()?;
    let mut passed: Vec<PathBuf> = env::var_os(PASSED).iter().flat_map(env::split_paths).collect();
    passed.extend(env::current_exe());
    let directories = podman::conf::Conf::load().helper_binaries_dirs(podman::process::executable().as_deref());
    let mut failure = String::new();
    for path in directories.iter().flat_map(|directory| fs::canonicalize(directory.join(NAME))) {
        if !path.ends_with(OURS) && !passed.contains(&path) {
            let mut command = Command::new(&path);
            command.arg0(NAME).args(env::args_os().skip(1)).env(PASSED, env::join_paths(&passed)?);
            failure = format!(" ({}: {})", path.display(), command.stdin(stdin.try_clone()?).exec());
        }
    }
    bail!(
        "bypassd cannot run Podman's own {NAME} from any of {directories:?}{failure}; reinstall Podman, or add its \
         directory to helper_binaries_dir in containers.conf"
    )
}
