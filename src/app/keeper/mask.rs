//! The keeper starts the daemon again once the user has unmasked its units. systemd would not, though containers'
//! trapped calls are waiting.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use bypassd_ipc::Paths;
use bypassd_ipc::files::user_directory;
use tracing::{info, warn};

const UNITS: [&str; 2] = ["bypassd.socket", "bypassd.service"];
/// Starting takes several tries, because systemd refuses the units until it has reloaded them.
const MAX_TRIES: u32 = 30;

pub(crate) struct Mask {
    /// Where `systemctl mask` may put its links, with and without `--runtime` and `--global`.
    links: Vec<PathBuf>,
    tries: u32,
}

impl Mask {
    /// `None` if neither unit is masked.
    pub(crate) fn find(paths: &Paths) -> Option<Self> {
        let roots = [paths.runtime().into(), "/etc".into(), "/run".into()];
        let roots = roots.into_iter().chain(user_directory("XDG_CONFIG_HOME", ".config"));
        let links = roots.flat_map(|root: PathBuf| UNITS.map(|unit| root.join("systemd/user").join(unit))).collect();
        Some(Self { links, tries: 0 }).filter(Self::is_masked)
    }

    fn is_masked(&self) -> bool {
        self.links.iter().any(|link| link.read_link().is_ok_and(|target| target == Path::new("/dev/null")))
    }

    /// Gives whether to stop trying.
    pub(crate) fn start_daemon_if_unmasked(&mut self) -> bool {
        if self.is_masked() {
            return false;
        }
        self.tries += 1;
        let mut start = Command::new("systemctl");
        start.args(["--user", "--no-block", "start"]).args(UNITS).env_remove("NOTIFY_SOCKET").stderr(Stdio::null());
        let started = start.status().is_ok_and(|status| status.success());
        if started {
            info!("bypassd is no longer masked, and starts for the containers that wait for it");
        } else if self.tries == MAX_TRIES {
            warn!("containers wait for bypassd, which does not start; run `systemctl --user start bypassd` to see why");
        }
        started || self.tries == MAX_TRIES
    }
}
