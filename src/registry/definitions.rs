//! Reading and watching the JSON files in which Podman defines its networks. They list every bypass network, whether
//! or not a container uses it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use bypassd_core::access::Policy;
use bypassd_core::policy::Options;
use bypassd_core::record::Network;
use bypassd_ipc::files::usual_network_directory;
use bypassd_sys::reactor;
use ipnet::IpNet;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use serde::Deserialize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

#[derive(Clone, Debug)]
pub(crate) struct Definition {
    pub(crate) network: Network,
    pub(crate) subnets: Vec<IpNet>,
}

#[derive(Default)]
pub(crate) struct Definitions {
    pub(crate) networks: Vec<Definition>,
    /// Every file could be read, so a network that is not here has been removed.
    pub(crate) complete: bool,
}

/// A network's file. Podman leaves out what is empty.
#[derive(Default, Deserialize)]
#[serde(default)]
struct NetworkFile {
    id: String,
    name: String,
    driver: String,
    network_interface: String,
    internal: bool,
    subnets: Vec<Subnet>,
    options: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Subnet {
    subnet: IpNet,
}

/// `None` for a network of another driver.
fn parse(json: &[u8]) -> io::Result<Option<Definition>> {
    let NetworkFile { id, name, driver, network_interface: bridge, internal, subnets, options: stored } =
        serde_json::from_slice(json)?;
    let mut options = Options::default();
    // Errors are ignored: the plugin has checked each option, and `mode` may be the bridge driver's of that name.
    stored.iter().for_each(|(name, value)| drop(options.set(name, value)));
    let unmanaged = stored.get("mode").is_some_and(|mode| mode == "unmanaged");
    let internal = internal || unmanaged || stored.contains_key("vlan") || stored.contains_key("vrf");
    let subnets = subnets.into_iter().map(|entry| entry.subnet).collect();
    let network = Network { id, name, options, internal, bridge, has_policy: stored.contains_key(Policy::MODE) };
    Ok((driver == "bypass").then_some(Definition { network, subnets }))
}

fn is_definition(path: &Path) -> bool {
    path.extension().is_some_and(|end| end == "json")
}

/// Reads the definitions, and says when to read them again.
pub(crate) struct Watcher {
    inotify: Option<(Inotify, AsyncFd<OwnedFd>)>,
    watches: BTreeSet<WatchDescriptor>,
    directories: BTreeSet<PathBuf>,
    /// What each file held when it could last be read: Podman rewrites them in place.
    files: BTreeMap<PathBuf, Option<Definition>>,
}

impl Watcher {
    pub(crate) fn new() -> Self {
        let open = || -> io::Result<_> {
            let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
            let readiness = reactor::register(inotify.as_fd().try_clone_to_owned()?)?;
            Ok((inotify, readiness))
        };
        let inotify = open().inspect_err(|error| {
            tracing::warn!("new networks show only while in use; raise fs.inotify.max_user_instances: {error}");
        });
        let (watches, directories, files) = Default::default();
        Self { inotify: inotify.ok(), watches, directories, files }
    }

    pub(crate) fn covers(&self, directories: &BTreeSet<PathBuf>) -> bool {
        directories.is_subset(&self.directories)
    }

    /// Reads Podman's usual directory and these.
    pub(crate) fn read(&mut self, mut directories: BTreeSet<PathBuf>) -> Definitions {
        directories.extend(usual_network_directory());
        self.watch_only(directories);
        let (mut earlier, mut complete) = (std::mem::take(&mut self.files), true);
        for directory in &self.directories {
            let listing =
                fs::read_dir(directory).inspect_err(|error| complete &= error.kind() == io::ErrorKind::NotFound);
            let paths = listing.into_iter().flatten().flatten().map(|entry| entry.path());
            for path in paths.filter(|path| is_definition(path)) {
                let read = fs::read(&path).and_then(|json| parse(&json)).inspect_err(|_| complete = false);
                let found = read.unwrap_or_else(|_| earlier.remove(&path).flatten());
                self.files.insert(path, found);
            }
        }
        Definitions { networks: self.files.values().flatten().cloned().collect(), complete }
    }

    /// Has [`Self::changed`] tell of any JSON file in these directories, without reading them as definitions.
    /// For a directory that is yet to be made, the nearest one above it is watched.
    pub(crate) fn watch_only(&mut self, directories: BTreeSet<PathBuf>) {
        self.directories = directories;
        let Some((inotify, _)) = &self.inotify else { return };
        let entries = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVE;
        let events = entries | AddWatchFlags::IN_DELETE_SELF | AddWatchFlags::IN_MOVE_SELF;
        let mut watches = BTreeSet::new();
        for directory in &self.directories {
            // From the top down, so that no directory can be made unseen between two steps.
            let above: Vec<_> = directory.ancestors().collect();
            let mut nearest = None;
            for path in above.into_iter().rev() {
                let events = if path == directory { events | AddWatchFlags::IN_MODIFY } else { events };
                if let Ok(watch) = inotify.add_watch(path, events) {
                    self.watches.insert(watch);
                    nearest = Some(watch);
                }
            }
            watches.extend(nearest);
        }
        for &watch in self.watches.difference(&watches) {
            let _ = inotify.rm_watch(watch);
        }
        self.watches = watches;
    }

    pub(crate) async fn changed(&self) {
        let Some((inotify, readiness)) = &self.inotify else { return std::future::pending().await };
        let matters = |event: &InotifyEvent| match &event.name {
            Some(name) => event.mask.contains(AddWatchFlags::IN_ISDIR) || is_definition(name.as_ref()),
            None => !event.mask.contains(AddWatchFlags::IN_IGNORED),
        };
        loop {
            match readiness.async_io(Interest::READABLE, |_| Ok(inotify.read_events()?)).await {
                Ok(events) if events.iter().any(matters) => return,
                Ok(_) => {}
                Err(_) => return std::future::pending().await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bypassd_core::policy::Mode;

    #[tokio::test]
    async fn a_network_is_found_in_a_directory_made_later_and_outlives_a_rewrite() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("storage/networks");
        let mut watcher = Watcher::new();
        let read = |watcher: &mut Watcher| {
            let found = watcher.read([directory.clone()].into());
            let ours = found.networks.into_iter().filter(|found| found.network.id == "test");
            (ours.map(|found| found.network.options.mode).collect::<Vec<_>>(), found.complete)
        };
        assert_eq!(read(&mut watcher).0, []);

        fs::create_dir_all(&directory).unwrap();
        let json = r#"{"id": "test", "driver": "bypass", "options": {"mode": "egress", "mtu": "1400"}}"#;
        fs::write(directory.join("ours.json"), json).unwrap();
        fs::write(directory.join("other.json"), json.replace("bypass", "bridge")).unwrap();
        watcher.changed().await;
        assert_eq!(read(&mut watcher).0, [Mode::Egress]);

        fs::write(directory.join("ours.json"), "").unwrap();
        watcher.changed().await;
        assert_eq!(read(&mut watcher), (vec![Mode::Egress], false));
    }
}
