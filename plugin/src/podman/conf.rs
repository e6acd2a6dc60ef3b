//! The few settings of `containers.conf` that we need, merged as Podman 5 merges them.

use std::fs;
use std::path::{Path, PathBuf};

use ipnet::Ipv4Net;
use serde::Deserialize;
use toml::{Table, Value};

use super::process;

const HELPER_DIRS: [&str; 4] =
    ["/usr/local/libexec/podman", "/usr/local/lib/podman", "/usr/libexec/podman", "/usr/lib/podman"];
const POOLS: [&str; 5] = ["10.89.0.0/16", "10.90.0.0/15", "10.92.0.0/14", "10.96.0.0/11", "10.128.0.0/9"];

/// A range that is handed out in subnets of `size` bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct Pool {
    pub base: Ipv4Net,
    pub size: u8,
}

/// A list that a later file replaces, or adds to from the first `{append = true}` on.
#[derive(Clone, Debug, Default)]
struct List {
    items: Vec<String>,
    append: bool,
}

impl List {
    fn merge(&mut self, value: Option<&Value>) {
        let Some(entries) = value.and_then(Value::as_array) else { return };
        if let Some(append) = entries.iter().rev().find_map(|entry| entry.get("append")?.as_bool()) {
            self.append = append;
        }
        if !self.append {
            self.items.clear();
        }
        self.items.extend(entries.iter().filter_map(Value::as_str).map(String::from));
    }
}

#[derive(Clone, Debug)]
pub struct Conf {
    helper_binaries_dir: List,
    dns_servers: List,
    /// That of the network `podman`, which has no file.
    pub default_subnet: Ipv4Net,
    pub default_subnet_pools: Vec<Pool>,
    pub network_config_dir: Option<PathBuf>,
    /// Where the database is, if not under the storage root.
    pub static_dir: Option<PathBuf>,
}

impl Default for Conf {
    fn default() -> Self {
        Self {
            helper_binaries_dir: List { items: HELPER_DIRS.map(String::from).into(), append: false },
            dns_servers: List::default(),
            default_subnet: Ipv4Net::new_assert([10, 88, 0, 0].into(), 16),
            default_subnet_pools: POOLS
                .iter()
                .flat_map(|base| base.parse())
                .map(|base| Pool { base, size: 24 })
                .collect(),
            network_config_dir: None,
            static_dir: None,
        }
    }
}

impl Conf {
    /// The configuration of the Podman that runs us. It has accepted the same files, so errors are passed over.
    pub fn load() -> Self {
        let mut conf = Self::default();
        files().iter().flat_map(fs::read_to_string).for_each(|text| conf.merge(&text));
        conf
    }

    /// Lays the text of one file over what is known.
    pub fn merge(&mut self, text: &str) {
        let Ok(file) = text.parse::<Table>() else { return };
        let get = |section, key| file.get(section).and_then(|section| section.get(key));
        let path = |section, key| get(section, key)?.as_str().filter(|path| !path.is_empty()).map(PathBuf::from);
        self.helper_binaries_dir.merge(get("engine", "helper_binaries_dir"));
        self.dns_servers.merge(get("containers", "dns_servers"));
        if let Some(subnet) = get("network", "default_subnet").and_then(|value| value.as_str()?.parse().ok()) {
            self.default_subnet = subnet;
        }
        if let Some(pools) = get("network", "default_subnet_pools").and_then(|value| value.clone().try_into().ok()) {
            self.default_subnet_pools = pools;
        }
        self.network_config_dir = path("network", "network_config_dir").or(self.network_config_dir.take());
        self.static_dir = path("engine", "static_dir").or(self.static_dir.take());
    }

    /// Where Podman looks for its helpers, in order, after `CONTAINERS_HELPER_BINARY_DIR`.
    pub fn helper_binaries_dirs(&self) -> Vec<PathBuf> {
        let expand = |dir: &String| match Path::new(dir).strip_prefix("$BINDIR") {
            Ok(rest) => Some(process::executable()?.parent()?.join(rest)),
            Err(_) => Some(dir.into()),
        };
        self.helper_binaries_dir.items.iter().filter_map(expand).collect()
    }

    pub fn dns_servers(&self) -> &[String] {
        &self.dns_servers.items
    }
}

/// The user's directory of an XDG kind, such as `XDG_CONFIG_HOME` with its default `.config`.
pub(super) fn user_dir(variable: &str, under_home: &str) -> Option<PathBuf> {
    let default = || Some(Path::new(&process::variable("HOME")?).join(under_home));
    process::variable(variable).map(PathBuf::from).or_else(default)
}

/// In the order in which Podman reads them.
fn files() -> Vec<PathBuf> {
    let mut dirs = vec![PathBuf::from("/usr/share/containers"), PathBuf::from("/etc/containers")];
    dirs.extend(user_dir("XDG_CONFIG_HOME", ".config").map(|dir| dir.join("containers")));
    let mut files = match process::variable("CONTAINERS_CONF") {
        Some(only) => vec![only.into()],
        None => standard_files(&dirs),
    };
    for module in process::option("--module") {
        let mut places = dirs.iter().rev().map(|dir| dir.join("containers.conf.modules").join(&module));
        files.extend(places.find(|path| path.exists()));
    }
    files.extend(process::variable("CONTAINERS_CONF_OVERRIDE").map(PathBuf::from));
    files
}

/// The first directory is the vendor's, which has no drop-ins.
fn standard_files(dirs: &[PathBuf]) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for (index, dir) in dirs.iter().enumerate() {
        files.push(dir.join("containers.conf"));
        if index > 0 {
            let mut drop_ins = super::files_in(&dir.join("containers.conf.d"), "conf");
            drop_ins.sort();
            files.extend(drop_ins);
        }
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merged(files: &[&str]) -> Conf {
        let mut conf = Conf::default();
        files.iter().for_each(|text| conf.merge(text));
        conf
    }

    #[test]
    fn append_holds_until_a_file_turns_it_off() {
        let mut files = vec!["containers.dns_servers = ['a']", "containers.dns_servers = ['b']"];
        assert_eq!(merged(&files).dns_servers(), ["b"]);
        files.extend(["containers.dns_servers = ['c', {append = true}]", "containers.dns_servers = ['d']"]);
        assert_eq!(merged(&files).dns_servers(), ["b", "c", "d"]);
        files.push("containers.dns_servers = [{append = false}, 'e']");
        assert_eq!(merged(&files).dns_servers(), ["e"]);
    }

    #[test]
    fn helper_directories_start_from_podmans_and_expand_bindir() {
        let dirs = merged(&["engine.helper_binaries_dir = ['$BINDIR/../x', {append = true}]"]).helper_binaries_dirs();
        assert_eq!(dirs[..4], HELPER_DIRS.map(PathBuf::from));
        assert_eq!(dirs[4], process::executable().unwrap().parent().unwrap().join("../x"));
    }

    #[test]
    fn network_settings_outlive_a_file_that_lacks_them() {
        let conf = merged(&[
            "[network]\ndefault_subnet = '10.1.0.0/16'\nnetwork_config_dir = '/n'\n\
             default_subnet_pools = [{base = '172.20.0.0/16', size = 26}]",
            "[network]\nnetwork_backend = 'netavark'",
            "not TOML",
        ]);
        assert_eq!(conf.default_subnet.to_string(), "10.1.0.0/16");
        assert_eq!(conf.default_subnet_pools, [Pool { base: "172.20.0.0/16".parse().unwrap(), size: 26 }]);
        assert_eq!(conf.network_config_dir, Some("/n".into()));
    }

    #[test]
    fn drop_ins_follow_their_file_by_name_and_the_vendor_has_none() {
        let root = tempfile::tempdir().unwrap();
        let dirs = ["usr", "etc"].map(|name| root.path().join(name));
        for dir in dirs.iter().map(|dir| dir.join("containers.conf.d")) {
            fs::create_dir_all(&dir).unwrap();
            ["b.conf", "a.conf", "c.bak"].iter().for_each(|name| fs::write(dir.join(name), "").unwrap());
        }
        let expected = [
            "usr/containers.conf",
            "etc/containers.conf",
            "etc/containers.conf.d/a.conf",
            "etc/containers.conf.d/b.conf",
        ];
        assert_eq!(standard_files(&dirs), expected.map(|name| root.path().join(name)));
    }
}
