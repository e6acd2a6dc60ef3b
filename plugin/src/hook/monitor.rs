//! Gives a container that a network names in `inspect_through` its two interfaces, before its program starts. The
//! container may have no network namespace yet, so the runtime runs us again once it has.

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::{Result, bail};
use bypassd_ipc::Paths;
use bypassd_ipc::protocol::{self, Answer, Request};
use serde_json::{Value, json};

use super::Spec;
use crate::driver;
use crate::podman::database::Database;

pub const ARGUMENT: &str = "monitor";

/// `None` for a container that is no monitor.
pub(super) fn add_hook(spec: &mut Spec, paths: &Paths, id: &str) -> Option<()> {
    spec.network_namespace()?;
    let networks = Some(driver::monitored_networks()).filter(|networks| !networks.is_empty())?;
    let name = Database::find()?.container(id)?.name;
    let network = networks.into_iter().find(|network| network.options.inspect_through.as_ref() == Some(&name))?;
    let arguments = json!(["bypass-hook", ARGUMENT, paths.runtime(), json!(network).to_string()]);
    spec.add_hook(json!({"path": std::env::current_exe().ok()?, "args": arguments}));
    Some(())
}

/// `state` is the container's, from the runtime.
pub fn attach(runtime_directory: &str, network: &str, state: &[u8]) -> Result<()> {
    let namespace = File::open(format!("/proc/{}/ns/net", serde_json::from_slice::<Value>(state)?["pid"]))?;
    let request = Request::Monitor(serde_json::from_str(network)?);
    match protocol::ask(&Paths::new(runtime_directory), &request, &[namespace.as_fd()])? {
        Answer::Error(why) => bail!(why),
        _ => Ok(()),
    }
}
