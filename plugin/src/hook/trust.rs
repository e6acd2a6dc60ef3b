//! Has a container trust its networks' authorities for inspection, with no change to its image.
//!
//! Variables do not reach `podman exec`, so the image's own store is covered too, by a copy that has the authorities.
//! That is a copy of the whole directory, since a mounted file could not be replaced by `update-ca-certificates`.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};

use super::{Spec, keystore};

const OWN: &str = "/etc/bypassd";
/// Those of Debian and Alpine, Fedora, Arch and SUSE.
const STORES: [&str; 4] =
    ["/etc/ssl/certs", "/etc/pki/ca-trust/extracted", "/etc/ca-certificates/extracted", "/var/lib/ca-certificates"];
const BUNDLES: [&str; 3] = ["ca-certificates.crt", "tls-ca-bundle.pem", "ca-bundle.pem"];
const KEYSTORES: [&str; 2] = ["cacerts", "java-cacerts"];
/// Where a store that is made anew gets its additions from.
const SOURCES: [&str; 2] = ["/usr/local/share/ca-certificates", "/etc/pki/ca-trust/source/anchors"];
const USUAL_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// What is copied of an image, where each entry counts as at least a page.
const MAX_BYTES: u64 = 32 << 20;
const MAX_DEPTH: usize = 4;

/// Links in the image lead nowhere outside it.
fn open_in(root: &File, path: &str) -> io::Result<File> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_IN_ROOT);
    Ok(openat2(root, path, how)?.into())
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let (mut bytes, found) = (Vec::new(), fs::metadata(path)?);
    if !found.is_file() || found.len() > MAX_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    File::open(path)?.take(MAX_BYTES).read_to_end(&mut bytes).map(|_| bytes)
}

struct Copier<'a> {
    authorities: &'a [u8],
    keystore: Vec<u8>,
    selinux_label: Option<String>,
    room: u64,
    has_bundle: bool,
    has_keystore: bool,
}

impl Copier<'_> {
    fn finish(&self, path: &Path, mode: Option<u32>) -> io::Result<()> {
        mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))?;
        self.selinux_label.as_ref().map_or(Ok(()), |label| xattr::set(path, "security.selinux", label.as_bytes()))
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        fs::write(path, bytes).and_then(|()| self.finish(path, Some(0o644)))
    }

    fn make_directory(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path).and_then(|()| self.finish(path, Some(0o755)))
    }

    fn copy(&mut self, from: &Path, to: &Path, depth: usize) -> io::Result<()> {
        self.make_directory(to)?;
        for entry in fs::read_dir(from)? {
            let (entry, too_large) = (entry?, io::ErrorKind::FileTooLarge);
            let (found, name, from) = (entry.metadata()?, entry.file_name(), entry.path());
            let (to, is_among) = (to.join(&name), |names: &[&str]| names.iter().any(|known| name == **known));
            self.room = self.room.checked_sub(found.len().max(4096)).filter(|_| depth < MAX_DEPTH).ok_or(too_large)?;
            if found.is_symlink() {
                symlink(fs::read_link(from)?, &to).and_then(|()| self.finish(&to, None))?;
            } else if found.is_dir() {
                self.copy(&from, &to, depth + 1)?;
            } else if is_among(&KEYSTORES) {
                self.has_keystore = self.write(&to, &self.keystore).map(|()| true)?;
            } else {
                self.has_bundle |= is_among(&BUNDLES);
                let added = if is_among(&BUNDLES) { self.authorities } else { &[] };
                self.write(&to, &[&read(&from)?, added].concat())?;
            }
        }
        Ok(())
    }
}

/// `authorities` are PEM. The copies go into `directory`, which is removed with the container.
pub(super) fn add(spec: &mut Spec, authorities: &str, directory: &Path) -> io::Result<()> {
    let (root, authorities) = (File::open(spec.root().ok_or(io::ErrorKind::NotFound)?)?, format!("\n{authorities}"));
    let in_image = USUAL_BUNDLES.iter().find_map(|path| read(&path_of(&open_in(&root, path).ok()?)).ok());
    let usual = in_image.or_else(|| USUAL_BUNDLES.iter().find_map(|path| read(path.as_ref()).ok()));
    let (bundle, authorities) = ([&usual.unwrap_or_default(), authorities.as_bytes()].concat(), authorities.as_bytes());
    let (keystore, selinux_label) = (keystore::from_pem(&bundle), spec.mount_label());
    let mut copier =
        Copier { authorities, keystore, selinux_label, room: MAX_BYTES, has_bundle: false, has_keystore: false };

    let (own, _) = (directory.join("own"), fs::remove_dir_all(directory));
    copier.make_directory(directory).and_then(|()| copier.make_directory(&own))?;
    for (name, bytes) in [("ca.pem", &authorities[1..]), ("bundle.pem", &bundle), ("cacerts", &copier.keystore)] {
        copier.write(&own.join(name), bytes)?;
    }
    spec.mount(&own, OWN, "ro");
    for (number, store) in STORES.into_iter().enumerate() {
        let copy = directory.join(number.to_string());
        let copied = open_in(&root, store).and_then(|found| copier.copy(&path_of(&found), &copy, 0));
        if std::mem::take(&mut copier.has_bundle) && copied.is_ok() {
            spec.mount(&copy, store, "rw");
        }
    }
    // A Debian image that gets ca-certificates later has no such directory yet.
    let has = |path: &str| open_in(&root, path).is_ok();
    for source in
        SOURCES.into_iter().filter(|source| has(source) || (*source == SOURCES[0] && has("/etc/debian_version")))
    {
        spec.mount(&own.join("ca.pem"), &format!("{source}/bypassd.crt"), "ro");
    }
    let javas_own = spec.variable("JAVA_HOME").map(|home| format!("{home}/lib/security/cacerts"));
    if let Some(path) = javas_own.filter(|path| has(path)) {
        spec.mount(&own.join("cacerts"), &path, "ro");
    } else if !copier.has_keystore {
        // Java prints this variable at each start, so it is the last resort.
        spec.set_variable("JAVA_TOOL_OPTIONS", &format!("-Djavax.net.ssl.trustStore={OWN}/cacerts"));
    }
    spec.set_variable("NODE_EXTRA_CA_CERTS", &format!("{OWN}/ca.pem"));
    for name in ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"] {
        spec.set_variable(name, &format!("{OWN}/bundle.pem"));
    }
    Ok(())
}
