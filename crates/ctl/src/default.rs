//! `bypassctl default`, which sets the network of a plain `podman run` through a drop-in for `containers.conf`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use bypassd_ipc::containers_conf::Files;
use bypassd_ipc::files::replace_file;
use serde::Serialize;

use crate::text::sanitize;
use crate::{Output, conf, ensure_rootless, programs};

const FILE: &str = "90-bypass-default.conf";
const NETNS: &str = "containers.netns";
const NETWORK: &str = "network.default_network";

/// The start of the ID of the network that Podman makes up for its default.
const BUILT_IN: &str = "2f259bab93aa";

// A file is ours only while it is exactly what some release wrote, so these words must stay as they are.
const HEADING: &str = "# Written by `bypassctl default`, and removed by `bypassctl default --undo`.\n";
/// Version 0.1.0 wrote the file without this line.
const NOTE: &str = "# If bypassd has been uninstalled, delete this file: until then a plain `podman run` fails.\n";

fn contents(note: &str, network: &str) -> String {
    format!("{HEADING}{note}\n[containers]\nnetns = \"bridge\"\n\n[network]\ndefault_network = \"{network}\"\n")
}

#[derive(Serialize)]
pub(crate) struct Setting {
    /// `None` while a plain `podman run` joins no named network.
    pub(crate) network: Option<String>,
    pub(crate) file: Option<PathBuf>,
}

pub(crate) fn current() -> Setting {
    let files = conf::files();
    let applies = files.text(NETNS).is_some_and(|(mode, _)| mode == "bridge");
    let found = files.text(NETWORK).filter(|_| applies);
    let (network, file) = found.map(|(network, file)| (network.to_owned(), file.path.clone())).unzip();
    Setting { network, file }
}

pub(crate) fn run(output: Output, network: Option<&str>, undo: bool) -> Result<()> {
    let path = conf::search().user_drop_ins().context("HOME is not set")?.join(FILE);
    match network {
        Some(network) => set(&path, network)?,
        None if undo && exists_unmodified(&path)? => {
            fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        None => {}
    }
    output.print(&current(), |setting| match setting.network.as_ref().zip(setting.file.as_ref()) {
        Some((network, file)) => {
            sanitize(&format!("A plain `podman run` joins network {network}, by {}.", file.display()))
        }
        None => "A plain `podman run` uses Podman's own default.".into(),
    })
}

/// Whether the file exists. Fails if it holds anything that we did not write.
fn exists_unmodified(path: &Path) -> Result<bool> {
    if fs::symlink_metadata(path).is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
        return Ok(false);
    }
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let is_written_for = |network| [NOTE, ""].iter().any(|note| text == contents(note, network));
    let is_ours = !path.is_symlink() && text.rsplit('"').nth(1).is_some_and(is_written_for);
    ensure!(is_ours, "{} is not as bypassctl wrote it, and is left alone; edit or remove it yourself", path.display());
    Ok(true)
}

fn set(path: &Path, network: &str) -> Result<()> {
    ensure_rootless()?;
    if let Some(only) = conf::search().only_file() {
        bail!("CONTAINERS_CONF is set, so Podman reads only {}; unset it first", only.display());
    }
    exists_unmodified(path)?;
    // The network must exist, or Podman would silently make a stock bridge of that name.
    let found = programs::inspect_network(network, "{{.Driver}} {{.Name}}")
        .map_err(|error| anyhow::anyhow!("{error}; `podman network create -d bypass NAME` makes a bypass network"))?;
    let (driver, name) = found.split_once(' ').context("podman did not name the network's driver")?;
    ensure!(
        driver == "bypass",
        "network {name} has the driver {driver}; make one with `podman network create -d bypass NAME`"
    );
    let later = Files::read(&conf::search().paths_after(FILE, conf::version()));
    for (setting, wanted) in [(NETNS, "bridge"), (NETWORK, name)] {
        if let Some((value, file)) = later.text(setting).filter(|(value, _)| *value != wanted) {
            let file = file.path.display();
            bail!("{file} sets {setting} to {value:?}, and Podman reads it last; remove that line first");
        }
    }
    check_built_in_network_is_unused(name)?;
    replace_file(path, contents(NOTE, name).as_bytes()).with_context(|| format!("cannot write {}", path.display()))
}

/// Podman's built-in network exists only while it is the default, and its containers could not start without it.
fn check_built_in_network_is_unused(successor: &str) -> Result<()> {
    let files = conf::files();
    let old = files.text(NETWORK).map_or("podman", |(name, _)| name);
    if programs::inspect_network(old, "{{.ID}}").is_ok_and(|id| id.starts_with(BUILT_IN)) {
        let users = programs::podman(&["ps", "--all", "--format={{.Names}}", &format!("--filter=network={old}")])?;
        ensure!(
            users.is_empty(),
            "the network {old} would vanish, and these containers use it: {}; remove each, or move it with \
             `podman network connect {successor} NAME` and `podman network disconnect {old} NAME`",
            users.replace('\n', ", ")
        );
    }
    Ok(())
}
