//! The precreate hook: adds the daemon's traps to the seccomp profile of a container on a bypass network.
//! For inspection it also adds the network's authority, and prepares a monitor.

mod keystore;
pub mod monitor;
mod owner;
mod profile;
mod rule;
mod setsockopt;
mod spec;
mod trust;

use std::env;
use std::path::Path;

use bypassd_core::policy::{Mode, Unsupervised};
use bypassd_core::record::{Network, is_id};
use bypassd_ipc::protocol::{self, Announce, Answer, Request};
use bypassd_ipc::{Paths, records};
use bypassd_sys::seccomp;

use crate::podman::database::Database;
use crate::podman::runtime_paths;

pub use spec::Spec;

/// Runtimes under which a program's calls never reach the host's kernel.
const OWN_KERNEL: [&str; 5] = ["krun", "kata", "runsc", "gvisor", "crun-vm"];

/// Gives the changed OCI spec, or `None` to leave it as it is.
pub fn run(input: &[u8]) -> Option<Vec<u8>> {
    let ((paths, mut spec), bundle) = (runtime_paths().zip(Spec::parse(input))?, env::current_dir().ok()?);
    let id = container_id(&bundle)?;
    let (is_monitor, announce) = (monitor::add_hook(&mut spec, &paths, &id).is_some(), describe(&paths, &spec, id));
    let authorities = announce.as_ref().map(|announce| authorities(&paths, announce)).unwrap_or_default();
    if !authorities.is_empty()
        && let Err(error) = trust::add(&mut spec, &authorities, &bundle.join("bypassd-trust"))
    {
        return spec.failing(&format!("the container cannot be given its network's authority: {error}"));
    }
    let prepared = (is_monitor || !authorities.is_empty()).then(|| spec.to_bytes()).flatten();
    announce.and_then(|announce| supervise(&paths, spec, announce)).or(prepared)
}

/// Those of the container's networks that inspect, as PEM.
fn authorities(paths: &Paths, Announce { owner, expected, .. }: &Announce) -> String {
    let attached =
        || records::load(paths, owner).into_iter().flat_map(|record| record.attachments).map(|to| to.network).collect();
    let networks: Vec<_> = expected.as_ref().map_or_else(attached, |expected| expected.networks.clone());
    let ask = |network: Network| match protocol::ask(paths, &Request::Authority { network_id: network.id }, &[]) {
        Ok(Answer::Certificate(certificate)) => Some(certificate),
        _ => None,
    };
    networks.into_iter().filter(|network| network.options.inspect.is_some()).filter_map(ask).collect()
}

fn supervise(paths: &Paths, spec: Spec, mut announce: Announce) -> Option<Vec<u8>> {
    let (owner, may_trap) = (announce.owner.clone(), announce.obstacle.is_none() && announce.mode != Some(Mode::Off));
    announce.rules = match spec.rules() {
        Ok(rules) => rules,
        Err(why) => return spec.failing(&why),
    };
    let has_rules = !announce.rules.is_empty();
    match protocol::ask(paths, &Request::Announce(announce), &[]) {
        Ok(Answer::Supervise(traps)) if may_trap => spec.supervised(traps, &paths.seccomp_socket(), &owner),
        Ok(Answer::Leave(Unsupervised::Limit) | Answer::Error(_)) | Err(_) if has_rules => {
            spec.failing("the daemon cannot apply the rules in the container's annotations; run `bypassctl doctor`")
        }
        _ => None,
    }
}

/// `None` for a container that is on no bypass network.
fn describe(paths: &Paths, spec: &Spec, id: String) -> Option<Announce> {
    let stored = || Database::find()?.container(&id);
    let (owner, expected, container) = match spec.network_namespace()? {
        Some(path) => (owner::of_namespace(paths, &id, path)?, None, stored().unwrap_or_default()),
        None => {
            let container = stored()?;
            (id.clone(), Some(owner::expected(&container)?), container)
        }
    };
    let foreign = has_own_kernel(&container.runtime) || spec.handler().is_some_and(has_own_kernel);
    let (mode, obstacle) = (spec.mode(), foreign.then_some(Unsupervised::Runtime).or_else(|| spec.obstacle()));
    // runc knows the flag only from 1.4 on, and would not start the container.
    let killable = file_name(&container.runtime) == "crun" && seccomp::can_wait_killably();
    Some(Announce {
        owner,
        rules: Default::default(),
        id,
        name: container.name,
        mode,
        mistyped: spec.mistyped_mode(),
        obstacle,
        net_admin: spec.net_admin(),
        killable,
        stream: spec.takes_stream_traps(),
        unsealed: spec.unsealed(),
        selinux_label: spec.selinux_label().map(String::from),
        expected,
    })
}

/// Podman runs the hook in the container's bundle, `…/ID/userdata`.
fn container_id(bundle: &Path) -> Option<String> {
    let id = bundle.parent()?.file_name()?.to_str()?;
    (bundle.ends_with("userdata") && is_id(id)).then(|| id.to_owned())
}

fn file_name(runtime: &str) -> &str {
    runtime.rsplit('/').next().unwrap_or(runtime)
}

fn has_own_kernel(runtime: &str) -> bool {
    OWN_KERNEL.iter().any(|known| file_name(runtime).contains(known))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_id_is_taken_from_a_bundle_and_from_nothing_else() {
        assert_eq!(container_id(Path::new("/s/overlay-containers/ab12/userdata")).unwrap(), "ab12");
        assert_eq!(container_id(Path::new("/home/user")), None);
    }

    #[test]
    fn a_runtime_is_known_by_its_file_name() {
        assert!(has_own_kernel("krun") && has_own_kernel("/opt/bin/kata-runtime"));
        assert!(!has_own_kernel("crun") && !has_own_kernel("/home/katarina/runc") && !has_own_kernel(""));
    }
}
