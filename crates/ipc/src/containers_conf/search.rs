//! Which `containers.conf` files Podman reads, and in what order. That differs between Podman 5, 5.7 and 6.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use super::Version;

const MAIN: &str = "containers.conf";
const DROP_INS: &str = "containers.conf.d";

/// The directories and environment variables that decide which files Podman reads.
#[derive(Clone, Debug)]
pub struct Search {
    vendor: PathBuf,
    admin: PathBuf,
    user: Option<PathBuf>,
    /// `None` for rootful Podman.
    rootless_uid: Option<u32>,
    /// `CONTAINERS_CONF`, which Podman reads in place of all the usual files.
    only_file: Option<PathBuf>,
    /// `CONTAINERS_CONF_OVERRIDE`, which Podman reads after all others.
    override_file: Option<PathBuf>,
}

impl Search {
    /// `variable` looks into Podman's environment.
    pub fn new(rootless_uid: Option<u32>, variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let path = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let config_home = path("XDG_CONFIG_HOME").or_else(|| Some(path("HOME")?.join(".config")));
        Self {
            vendor: "/usr/share/containers".into(),
            admin: "/etc/containers".into(),
            user: config_home.map(|directory| directory.join("containers")),
            rootless_uid,
            only_file: path("CONTAINERS_CONF"),
            override_file: path("CONTAINERS_CONF_OVERRIDE"),
        }
    }

    pub fn only_file(&self) -> Option<&Path> {
        self.only_file.as_deref()
    }

    pub fn user_drop_ins(&self) -> Option<PathBuf> {
        Some(self.user.as_ref()?.join(DROP_INS))
    }

    /// The files in Podman's order. `modules` are the values of `--module`. `version` is called only if it makes a
    /// difference, since it may have to run Podman.
    pub fn paths(&self, modules: &[String], version: impl FnOnce() -> Version) -> Vec<PathBuf> {
        let mut paths = self.only_file.clone().map_or_else(|| self.default_paths(version), |only| vec![only]);
        for module in modules {
            let mut candidates = self.directories().rev().map(|dir| dir.join("containers.conf.modules").join(module));
            paths.extend(candidates.find(|path| path.exists()));
        }
        paths.extend(self.override_file.clone());
        paths
    }

    /// The files that Podman would read after a user's drop-in with this name.
    pub fn paths_after(&self, name: &str, version: Version) -> Vec<PathBuf> {
        let mut paths = if version >= Version::V6 { self.all_drop_ins() } else { drop_ins(self.user_drop_ins()) };
        paths.retain(|path| path.file_name() > Some(name.as_ref()));
        paths.extend(self.override_file.clone());
        paths
    }

    fn directories(&self) -> impl DoubleEndedIterator<Item = &PathBuf> {
        [&self.vendor, &self.admin].into_iter().chain(&self.user)
    }

    fn default_paths(&self, version: impl FnOnce() -> Version) -> Vec<PathBuf> {
        let (v5, v5_7, v6) = (self.podman_5_paths(None), self.podman_5_paths(self.rootless_uid), self.podman_6_paths());
        if v5 == v5_7 && v5 == v6 {
            return v5;
        }
        match version() {
            version if version >= Version::V6 => v6,
            version if version >= Version::V5_7 => v5_7,
            _ => v5,
        }
    }

    /// Each main file, followed by its drop-ins. With a `uid`, also the files for rootless users that 5.7 brought.
    fn podman_5_paths(&self, uid: Option<u32>) -> Vec<PathBuf> {
        let mut paths = vec![self.vendor.join(MAIN), self.admin.join(MAIN)];
        paths.extend(drop_ins([self.admin.join(DROP_INS)]));
        if let Some(uid) = uid {
            paths.push(self.admin.join("containers.rootless.conf"));
            paths.extend(rootless_drop_ins(&self.admin, uid).into_iter().flat_map(|directory| drop_ins([directory])));
        }
        paths.extend(self.user.iter().map(|user| user.join(MAIN)));
        paths.extend(drop_ins(self.user_drop_ins()));
        paths.retain(|path| path.exists());
        paths
    }

    /// One main file, and then all drop-ins.
    fn podman_6_paths(&self) -> Vec<PathBuf> {
        let main = self.directories().rev().map(|directory| directory.join(MAIN)).find(|path| path.exists());
        main.into_iter().chain(self.all_drop_ins()).collect()
    }

    fn all_drop_ins(&self) -> Vec<PathBuf> {
        let mut directories = Vec::new();
        for system in [&self.vendor, &self.admin] {
            directories.push(system.join(DROP_INS));
            match self.rootless_uid {
                Some(uid) => directories.extend(rootless_drop_ins(system, uid)),
                None => directories.push(system.join("containers.rootful.conf.d")),
            }
        }
        drop_ins(directories.into_iter().chain(self.user_drop_ins()))
    }
}

/// The drop-in directory for all rootless users, and the one for this user.
fn rootless_drop_ins(system: &Path, uid: u32) -> [PathBuf; 2] {
    let all = system.join("containers.rootless.conf.d");
    [all.clone(), all.join(uid.to_string())]
}

/// The `*.conf` files, sorted by name across the directories. Of equal names, only the last directory's counts.
fn drop_ins(directories: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let entries = directories.into_iter().flat_map(fs::read_dir).flatten().flatten();
    let files = entries.filter(|entry| entry.file_name().as_encoded_bytes().ends_with(b".conf"));
    let mut by_name = BTreeMap::new();
    by_name.extend(files.map(|entry| (entry.file_name(), entry.path())).filter(|(_, path)| !path.is_dir()));
    by_name.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVERY_KIND: &str = "usr/C usr/C.d/9.conf etc/C etc/C.d/5.conf etc/C.d/2.conf etc/C.d/3.bak etc/R etc/R.d/4.conf \
        etc/R.d/7/1.conf etc/R.d/8/0.conf etc/containers.rootful.conf.d/6.conf home/C home/C.d/2.conf home/C.modules/m";

    /// Makes the files, and gives those that `find` returns. `C` and `R` are short for the two main files' names.
    fn found(files: &str, find: impl Fn(Search) -> Vec<PathBuf>) -> String {
        let root = tempfile::tempdir().unwrap();
        let long = files.replace('C', MAIN).replace('R', "containers.rootless.conf");
        for path in long.split_whitespace().map(|name| root.path().join(name)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        let [vendor, admin, user] = ["usr", "etc", "home"].map(|name| root.path().join(name));
        let paths = find(Search { vendor, admin, user: Some(user), ..Search::new(Some(7), |_| None) });
        let names = paths.iter().map(|path| path.strip_prefix(&root).unwrap_or(path).to_str().unwrap());
        names.collect::<Vec<_>>().join(" ").replace(MAIN, "C").replace("containers.rootless.conf", "R")
    }

    #[test]
    fn each_podman_reads_its_own_list() {
        let of = |version| found(EVERY_KIND, |search| search.paths(&[], || version));
        assert_eq!(of(Version::V5), "usr/C etc/C etc/C.d/2.conf etc/C.d/5.conf home/C home/C.d/2.conf");
        assert_eq!(
            of(Version::V5_7),
            "usr/C etc/C etc/C.d/2.conf etc/C.d/5.conf etc/R etc/R.d/4.conf etc/R.d/7/1.conf home/C home/C.d/2.conf"
        );
        assert_eq!(
            of(Version::V6),
            "home/C etc/R.d/7/1.conf home/C.d/2.conf etc/R.d/4.conf etc/C.d/5.conf usr/C.d/9.conf"
        );
    }

    #[test]
    fn rootful_podman_6_has_drop_ins_of_its_own() {
        let paths = found(EVERY_KIND, |search| Search { rootless_uid: None, ..search }.paths(&[], || Version::V6));
        assert_eq!(paths, "home/C home/C.d/2.conf etc/C.d/5.conf etc/containers.rootful.conf.d/6.conf usr/C.d/9.conf");
    }

    #[test]
    fn the_version_is_not_asked_for_where_all_versions_agree() {
        let files = "usr/C etc/C.d/5.conf home/C.d/9.conf";
        assert_eq!(found(files, |search| search.paths(&[], || unreachable!())), files);
    }

    #[test]
    fn modules_and_the_override_are_read_after_containers_conf() {
        let paths = found(EVERY_KIND, |search| {
            let (only_file, override_file) = (Some("sole".into()), Some("last".into()));
            Search { only_file, override_file, ..search }.paths(&["m".into()], || unreachable!())
        });
        assert_eq!(paths, "sole home/C.modules/m last");
    }

    #[test]
    fn only_podman_6_reads_system_drop_ins_after_the_users() {
        let after = |version| found(EVERY_KIND, |search| search.paths_after("1z.conf", version));
        assert_eq!(after(Version::V5_7), "home/C.d/2.conf");
        assert_eq!(after(Version::V6), "home/C.d/2.conf etc/R.d/4.conf etc/C.d/5.conf usr/C.d/9.conf");
    }
}
