//! Replay protection for the node port. The serial numbers of used tickets are kept in files in the runtime directory,
//! one for each sender, so they survive a restart of the daemon.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, OpenOptions};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Relaxed, Release};

use bypassd_ipc::Paths;
use bypassd_sys::shared::SharedWords;
use nix::fcntl::posix_fallocate;

use crate::shared::peers::Id;
use crate::shared::peers::ticket::Serial;

/// A sender's file has this many slots, each for 64 tickets in a row. A ticket is too late once one that was made
/// 65,536 after it has taken its slot.
const SLOTS: u64 = 1024;
/// A slot's little-endian words: the sender's run, the number of the block of 64, and a bit for each ticket.
const SLOT_WORDS: usize = 3;
const MAX_OPEN: usize = 256;

pub(crate) fn directory(paths: &Paths, node: Id) -> PathBuf {
    paths.root().join(format!("tickets/{node}"))
}

/// The boot number that tickets for this node must carry. It lasts as long as the files in `directory`, so a ticket
/// whose use has been forgotten is refused. `fresh` is a number that was never used.
pub(crate) fn boot_number(directory: &Path, fresh: u64) -> io::Result<u64> {
    let path = directory.join("boot-1");
    match fs::read_to_string(&path).ok().and_then(|text| text.parse().ok()) {
        Some(boot_number) => Ok(boot_number),
        None => fs::create_dir_all(directory).and_then(|()| fs::write(path, fresh.to_string())).map(|()| fresh),
    }
}

pub(crate) struct UsedTickets {
    directory: PathBuf,
    files: HashMap<Id, SharedWords>,
}

impl UsedTickets {
    pub(crate) fn new(directory: PathBuf) -> Self {
        Self { directory, files: HashMap::new() }
    }

    /// Gives whether this is the ticket's first use.
    pub(crate) fn mark_used(&mut self, sender: Id, serial: Serial) -> io::Result<bool> {
        if self.files.len() >= MAX_OPEN && !self.files.contains_key(&sender) {
            self.files.clear();
        }
        let file = match self.files.entry(sender) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(vacant) => {
                let path = self.directory.join(sender.to_string());
                let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)?;
                let words = SLOTS as usize * SLOT_WORDS;
                // On a full file system, a write to an unallocated page would kill the daemon with SIGBUS.
                posix_fallocate(&file, 0, (words * size_of::<u64>()) as _)?;
                vacant.insert(SharedWords::map(file.as_fd(), words)?)
            }
        };
        let (block, bit) = (serial.count / 64, 1 << (serial.count % 64));
        let slot = &file.words()[(block % SLOTS) as usize * SLOT_WORDS..][..SLOT_WORDS];
        let [run, stored_block, bits] = [0, 1, 2].map(|at| u64::from_le(slot[at].load(Relaxed)));
        let bits = match (serial.run, block).cmp(&(run, stored_block)) {
            std::cmp::Ordering::Greater => bit,
            std::cmp::Ordering::Equal if bits & bit == 0 => bits | bit,
            _ => return Ok(false),
        };
        // In this order, a crash halfway frees no ticket that was used.
        slot.iter().zip([serial.run, block, bits]).for_each(|(word, value)| word.store(value.to_le(), Release));
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_boot_number_lasts_as_long_as_the_files() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("node");
        assert_eq!([5, 6].map(|fresh| boot_number(&directory, fresh).unwrap()), [5, 5]);
        fs::remove_dir_all(&directory).unwrap();
        assert_eq!(boot_number(&directory, 7).unwrap(), 7);
    }

    proptest! {
        #[test]
        fn no_ticket_is_taken_twice_even_across_restarts(
            uses in prop::collection::vec((0u64..2, 1u64..3, 0u64..3, 0u64..130, any::<bool>()), 0..200),
        ) {
            let directory = tempfile::tempdir().unwrap();
            let (mut used, mut taken) = (UsedTickets::new(directory.path().into()), HashSet::new());
            for (sender, run, lap, count, restart) in uses {
                if restart {
                    used = UsedTickets::new(directory.path().into());
                }
                let serial = Serial { run, count: lap * SLOTS * 64 + count };
                prop_assert!(!used.mark_used(Id(sender), serial).unwrap() || taken.insert((sender, serial)));
            }
        }

        #[test]
        fn tickets_within_the_window_are_taken_in_any_order(
            first in 0u64..1 << 40,
            steps in prop::collection::hash_set(0..(SLOTS - 1) * 64, 0..200),
        ) {
            let directory = tempfile::tempdir().unwrap();
            let mut used = UsedTickets::new(directory.path().into());
            let earlier_run = Serial { run: 1, count: u64::MAX };
            prop_assert!(used.mark_used(Id(1), earlier_run).unwrap());
            for serial in steps.into_iter().map(|step| Serial { run: 2, count: first + step }) {
                prop_assert!(used.mark_used(Id(1), serial).unwrap());
            }
        }
    }
}
