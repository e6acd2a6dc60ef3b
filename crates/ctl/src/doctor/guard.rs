//! The check of what guards host sockets: the seal, or the weaker pin.

use bypassd_core::policy::Unsealed;
use bypassd_dbus::Status;

use super::{Checked, warning};
use crate::show;

fn cure(reason: Option<&str>) -> &'static str {
    match Unsealed::ALL.iter().find(|known| Some(known.name()) == reason) {
        Some(Unsealed::IoUring | Unsealed::Profile) => "run it with Podman's default seccomp profile",
        Some(Unsealed::Selinux) => {
            "as root, give the program libexec/bypassd/bypassd Podman's SELinux type, container_runtime_exec_t, with \
             `semanage fcontext` and `restorecon`; then run `systemctl --user restart bypassd`, and restart the container"
        }
        Some(Unsealed::Member) => "`bypassctl status` names the other container; cure that, and restart the pod",
        _ => "restart the container",
    }
}

pub(crate) fn checks(status: &Status) -> Vec<(&'static str, Checked)> {
    if let Some(problem) = &status.seal_lack {
        let cure =
            "with Linux 6.3 or later and no VRF, run `systemctl --user restart bypassd`, then restart containers";
        return vec![("guard", Err(warning(format!("host sockets are pinned, not sealed: {problem}"), cure)))];
    }
    let pinned = status.containers.iter().filter_map(|container| {
        let detail = format!("{} is {}", container.name, show::pinned(container)?);
        Some(Err(warning(detail, cure(container.guard_reason.as_deref()))))
    });
    let checks = [Ok("the seal held in the daemon's trial".to_owned())].into_iter().chain(pinned);
    checks.map(|checked| ("guard", checked)).collect()
}
