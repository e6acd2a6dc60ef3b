//! The addresses that a network's containers have looked up, kept in a file for the next daemon.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use bypassd_core::access::{Bindings, PeerName};
use bypassd_core::stand_in;
use bypassd_ipc::files::replace_file;
use parking_lot::{Mutex, RwLock};

/// Each further line is an address, a name, and whether allow rules go by that.
const FIRST_LINE: &str = "version 1\n";
/// After this many new lines, the file is written anew.
const MAX_APPENDED: usize = 1 << 16;

pub(crate) struct Lookups {
    bindings: RwLock<Bindings>,
    path: PathBuf,
    /// `None` while the file is not known to be whole.
    appended: Mutex<Option<usize>>,
}

fn line((address, name): (IpAddr, &PeerName)) -> String {
    format!("{address} {} {}\n", name.name, name.opens)
}

impl Lookups {
    pub(crate) fn load(path: PathBuf) -> Self {
        let (text, mut bindings) = (fs::read_to_string(&path).unwrap_or_default(), Bindings::default());
        for line in text.strip_prefix(FIRST_LINE).unwrap_or_default().lines() {
            if let [address, name, opens] = line.split(' ').collect::<Vec<_>>()[..]
                && let (Ok(address), Ok(opens)) = (address.parse(), opens.parse())
            {
                bindings.bind(address, PeerName { name: name.into(), opens }, |_| false);
            }
        }
        Self { bindings: bindings.into(), path, appended: Mutex::default() }
    }

    pub(super) fn names(&self, address: IpAddr) -> Vec<PeerName> {
        self.bindings.read().names(address).into()
    }

    /// As [`Bindings::bind`]. If the file cannot be written, the next daemon refuses the address until a new lookup.
    pub(super) fn bind(&self, address: IpAddr, name: PeerName, stale: impl Fn(&str) -> bool) {
        let (mut appended, new) = (self.appended.lock(), line((address, &name)));
        if self.bindings.write().bind(address, name, stale) {
            *appended = match appended.filter(|&count| count < MAX_APPENDED) {
                Some(count) => self.append(&new).ok().map(|()| count + 1),
                None => {
                    let all: String = self.bindings.read().all().map(line).collect();
                    replace_file(&self.path, [FIRST_LINE, &all].concat().as_bytes()).ok().map(|()| 0)
                }
            };
        }
    }

    /// Binds a name to an address that no other name has, and that is the same each time.
    pub(super) fn stand_in(&self, name: &str, ipv6: bool) -> IpAddr {
        let is_free = |address: &IpAddr| self.names(*address).iter().all(|other| *other.name == *name);
        let mut candidates = (0..).map(|attempt| stand_in::of(Ipv4Addr::from_bits(attempt).into(), name, ipv6));
        let address = candidates.find(is_free).expect("the range has more addresses than there are bindings");
        self.bind(address, PeerName { name: name.into(), opens: true }, |_| false);
        address
    }

    fn append(&self, line: &str) -> io::Result<()> {
        OpenOptions::new().append(true).open(&self.path)?.write_all(line.as_bytes())
    }

    pub(crate) fn remove_file(&self) {
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_of_version_1_opens() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, include_str!("../../../tests/samples/lookups-1.txt")).unwrap();
        let names = Lookups::load(file.path().into()).names([192, 0, 2, 7].into());
        assert_eq!(
            names,
            [("pypi.org", true), ("cdn.example", false)].map(|(name, opens)| PeerName { name: name.into(), opens })
        );
    }
}
