//! The names of other nodes' containers, served by Podman's own resolver.
//!
//! aardvark-dns takes each file in its directory for a network, and answers a container from every network that
//! lists its ID. So the names get a file of their own, which netavark never rewrites.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tracing::warn;

use super::Id;
use super::member::Member;
use super::node::Health;
use super::table::Peer;

pub const PID_FILE: &str = "aardvark.pid";

/// No network's name has a `%`.
fn file(directory: &Path, network: &str) -> PathBuf {
    directory.join(format!("{network}%remote"))
}

/// The aardvark-dns that serves this directory, if it runs.
pub fn resolver(directory: &Path) -> Option<Pid> {
    let pid = fs::read_to_string(directory.join(PID_FILE)).ok()?.trim().parse().ok()?;
    fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.contains("aardvark").then(|| Pid::from_raw(pid))
}

fn reload(directory: &Path) {
    if let Some(pid) = resolver(directory) {
        let _ = kill(pid, Signal::SIGHUP);
    }
}

/// Removes the names once netavark has removed the network's own file: aardvark-dns must end with the last
/// container, or it would stay behind in a namespace that Podman replaces. Both the plugin and the daemon call it.
pub fn tidy(directory: &Path, network: &str) {
    if !directory.join(network).exists() && fs::remove_file(file(directory, network)).is_ok() {
        reload(directory);
    }
}

/// `askers` are the IDs of this node's containers.
fn render<'a>(node: Id, askers: impl Iterator<Item = &'a str>, peers: impl Iterator<Item = &'a Peer>) -> String {
    // Each file must name an address to listen at. This one is in Podman's namespace, and nobody asks there.
    let mut text = format!("{}\n", Ipv4Addr::from_bits(0x7f40_0001 | (node.0 as u32 & 0x3f_fffc)));
    text.extend(askers.map(|id| format!("{id}   -\n")));
    for peer in peers.filter(|peer| peer.health != Health::Down) {
        for container in peer.node.containers.iter().filter(|container| !container.names.is_empty()) {
            let addresses = |v4| {
                let of_family = container.ports.keys().filter(|address| address.is_ipv4() == v4);
                of_family.map(IpAddr::to_string).collect::<Vec<_>>().join(",")
            };
            let (v4, v6, names) = (addresses(true), addresses(false), container.names.join(","));
            let _ = writeln!(text, "{}-{} {v4} {v6} {names}", peer.id, container.id);
        }
    }
    text
}

fn write(directory: &Path, network: &str, text: &str) -> io::Result<()> {
    let path = file(directory, network);
    if directory.join(network).exists() && fs::read(&path).ok().is_none_or(|old| old != text.as_bytes()) {
        // A draft inside the directory would be read as one more network.
        let draft = directory.with_file_name(format!("bypassd-{network}.new"));
        fs::write(&draft, text).and_then(|()| fs::rename(draft, path))?;
        reload(directory);
    }
    // The last container may have gone meanwhile.
    tidy(directory, network);
    Ok(())
}

pub fn refresh(member: &Member) {
    let state = member.state();
    let Some(directory) = state.tenancies.first().map(|first| &first.resolver) else { return };
    let askers = state.tenancies.iter().map(|tenancy| tenancy.owner.as_str());
    let peers = state.peers.values().map(|known| &*known.peer).filter(|_| !state.is_displaced());
    if let Err(error) = write(directory, &member.network, &render(member.id, askers, peers)) {
        warn!("network {}: cannot write other nodes' names to {}: {error}", member.network, directory.display());
    }
}

pub async fn follow(member: Arc<Member>) {
    loop {
        let started = Instant::now();
        refresh(&member);
        // aardvark-dns reads all its files anew at each change, which takes it longer than writing them takes us.
        tokio::time::sleep((started.elapsed() * 2).min(Duration::from_millis(50))).await;
        member.renamed.notified().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::node::tests::node;

    #[test]
    fn live_nodes_containers_are_named_for_the_askers() {
        let peers =
            [(1, Health::Suspect), (2, Health::Down)].map(|(n, health)| Peer::new(Id(n.into()), node(n), health));
        assert_eq!(
            render(Id(4), ["c1"].into_iter(), peers.iter()),
            "127.64.0.5\nc1   -\n0000000000000001-00000000000000db 10.90.1.2 fd90:0:0:1::2 db,cache\n"
        );
    }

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
