//! `bypassctl status CONTAINER`.

use anyhow::{Result, bail};
use bypassd_dbus::Status;

use crate::text::sanitize;
use crate::{Output, client, show, trouble};

/// Leaves only the container and its networks. A name goes before the start of an ID, as in the daemon.
pub(crate) fn narrow(status: &mut Status, name: &str) -> Result<()> {
    let is_name = status.containers.iter().any(|found| found.name == name);
    status.containers.retain(|found| if is_name { found.name == name } else { found.id.starts_with(name) });
    let id = match &status.containers[..] {
        [one] if !name.is_empty() => &one.id,
        [] | [_] => bail!("no running container on a bypass network is called {name:?}; `bypassctl status` lists them"),
        _ => bail!("{name:?} fits several containers; give more of the ID"),
    };
    status.networks.retain(|network| network.containers.contains(id));
    status.nodes.retain(|node| status.networks.iter().any(|network| network.id == node.network_id));
    Ok(())
}

pub(crate) fn of_container(output: Output, name: &str) -> Result<()> {
    let mut status = client::status()?;
    narrow(&mut status, name)?;
    output.print(&status, |status| {
        let advice = status.containers.iter().filter_map(trouble::of);
        let advice = advice.map(|found| format!("\nNot switched: {}\nCure: {}", sanitize(&found.cause), found.cure));
        format!("{}\n{}", show::status(status).trim_end(), advice.collect::<String>())
    })
}
