//! The `doctor` checks of the kernel, Podman, the daemon, the session bus and the default network.

use std::time::Duration;

use bypassd_core::policy::Unsupervised;
use bypassd_dbus::proxies::ManagerProxy;
use bypassd_dbus::{BUS_NAME, Container};
use serde_json::Value;

use super::{Checked, READ_LOG, REINSTALL, fault, warning};
use crate::{client, default, programs};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const RESTART: &str = "run `systemctl --user restart bypassd`; containers keep running";

pub(crate) fn kernel() -> Checked {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    match bypassd_sys::features::missing_feature() {
        None => Ok(format!("Linux {} has every feature needed", release.trim())),
        Some(feature) if feature.contains("ptrace_scope") => Err(fault(
            format!("this host denies {feature}"),
            "set kernel.yama.ptrace_scope to 2 or less in /etc/sysctl.d, and reboot: a running kernel keeps 3",
        )),
        Some(feature) => Err(fault(
            format!("Linux {} lacks {feature}", release.trim()),
            "boot Linux 5.15 or later, with the option or the setting named",
        )),
    }
}

pub(crate) fn podman() -> Checked {
    let info = programs::podman(&["info", "--format=json"])
        .map_err(|error| fault(error, "install Podman 5, and see that `podman info` works for this user"))?;
    let info: Value = serde_json::from_str(&info).unwrap_or_default();
    let text = |pointer| info.pointer(pointer).and_then(Value::as_str).unwrap_or("unknown");
    let (version, backend) = (text("/version/Version"), text("/host/networkBackend"));
    if version.split('.').next().and_then(|major| major.parse::<u32>().ok()).is_none_or(|major| major < 5) {
        return Err(fault(format!("Podman is version {version}"), "install Podman 5 or later"));
    }
    if backend != "netavark" {
        let hint = "install netavark, and set network_backend = \"netavark\" in containers.conf";
        return Err(fault(format!("Podman's network backend is {backend}"), hint));
    }
    Ok(format!("Podman {version}, with netavark and {}", text("/host/ociRuntime/name")))
}

pub(crate) fn daemon() -> Checked {
    let status = client::status_within(TIMEOUT).map_err(|error| fault(error, restart_hint()))?;
    let ours = env!("CARGO_PKG_VERSION");
    let is_lost = |container: &&Container| container.reason.as_deref() == Some(Unsupervised::LostListener.name());
    let lost: Vec<_> = status.containers.iter().filter(is_lost).map(|container| container.name.as_str()).collect();
    if !lost.is_empty() {
        return Err(fault(
            format!("socket calls fail with ENOSYS in {}: the seccomp listener was closed", lost.join(", ")),
            format!("run `podman restart {}`; for a member of a pod, restart the pod", lost.join(" ")),
        ));
    }
    match status.kernel_lack {
        Some(feature) => Err(fault(
            format!("the daemon found that the kernel lacks {feature}"),
            format!("cure that, then {RESTART}"),
        )),
        None if status.version != ours => {
            Err(warning(format!("version {} is running, and {ours} is installed", status.version), RESTART))
        }
        None if programs::systemctl(&["is-active", "--quiet", "bypassd-keeper.service"]).is_err() => Err(warning(
            "bypassd-keeper.service is not running, so masking the daemon would cost containers their network",
            format!("unmask it if it is masked, and {RESTART}"),
        )),
        None => Ok(format!("version {ours} answers on {}", client::paths().varlink_socket().display())),
    }
}

/// What to do about a daemon that does not answer, judged by the state of its systemd units.
fn restart_hint() -> String {
    let show = ["show", "--property=LoadState", "--value", "bypassd.socket", "bypassd.service"];
    match programs::systemctl(&show) {
        Err(_) => {
            "this user's systemd does not answer; log in afresh (not by su), or run `loginctl enable-linger`".into()
        }
        Ok(states) if states.contains("masked") => {
            "run `systemctl --user unmask bypassd.socket bypassd.service`".into()
        }
        Ok(states) if states.contains("not-found") => format!("run `systemctl --user daemon-reload`, or {REINSTALL}"),
        Ok(_) => format!("{READ_LOG}, then run `systemctl --user restart bypassd.socket bypassd.service`"),
    }
}

/// Checks the session bus. It gives only warnings, since only D-Bus clients, such as the Cockpit panel, need it.
pub(crate) fn bus() -> Checked {
    let ask = async {
        let bus = zbus::Connection::session().await.map_err(|error| {
            let hint = "for D-Bus clients and Cockpit, install dbus-user-session and log in again";
            warning(format!("there is no session bus: {error}"), hint)
        })?;
        let absent = |error: zbus::Error| warning(format!("{BUS_NAME} does not answer: {error}"), restart_hint());
        ManagerProxy::new(&bus).await.map_err(absent)?.version().await.map_err(absent)?;
        let activatable = async { zbus::fdo::DBusProxy::new(&bus).await?.list_activatable_names().await };
        match activatable.await.is_ok_and(|names| names.iter().any(|name| name.as_str() == BUS_NAME)) {
            true => Ok(format!("{BUS_NAME} answers on the session bus")),
            false => Err(warning(
                format!("{BUS_NAME} answers, but the bus could not start it"),
                format!("run `systemctl --user reload dbus`, or {REINSTALL}"),
            )),
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let answer =
        runtime.ok().and_then(|runtime| runtime.block_on(async { tokio::time::timeout(TIMEOUT, ask).await.ok() }));
    answer.unwrap_or_else(|| Err(warning(format!("{BUS_NAME} gave no answer in time"), restart_hint())))
}

pub(crate) fn default_network() -> Checked {
    let setting = default::current();
    let Some((name, file)) = setting.network.zip(setting.file) else {
        return Ok("a plain `podman run` uses Podman's own default".into());
    };
    match programs::inspect_network(&name, "{{.Driver}}") {
        Ok(driver) if driver == "bypass" => Ok(format!("a plain `podman run` joins the bypass network {name}")),
        _ => Err(warning(
            format!("{} makes {name} the default, which is not a bypass network", file.display()),
            "if it should be one, run `bypassctl default --undo`, create it, and run `bypassctl default NAME`",
        )),
    }
}
