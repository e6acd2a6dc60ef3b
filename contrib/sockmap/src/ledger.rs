//! Who has how many joined pairs. Nothing tells us of a close, so the ledger is swept against the kernel's map.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::ends::Ends;
use crate::programs::Programs;

pub const MAX_PAIRS: usize = 65536;
const MAX_PAIRS_OF_A_USER: usize = 4096;
/// A sweep holds up everybody, so a user who is at the limit gets only so many.
const SWEEP_PAUSE: Duration = Duration::from_millis(200);
const FEWEST_JOINS_BETWEEN_SWEEPS: usize = 256;

pub struct ConsulStore {
    programs: Programs,
    pairs: HashMap<u32, Vec<[u64; 2]>>,
    count: usize,
    swept: Instant,
    /// The count at which the next sweep is due.
    due: usize,
}

impl ConsulStore {
    pub fn new(programs: Programs) -> Self {
        Self { programs, pairs: HashMap::new(), count: 0, swept: Instant::now(), due: FEWEST_JOINS_BETWEEN_SWEEPS }
    }

    pub fn join(&mut self, user: u32, ends: &Ends<'_>) -> Result<()> {
        if self.count >= self.due || (self.check_room(user).is_err() && self.swept.elapsed() >= SWEEP_PAUSE) {
            self.sweep()?;
        }
        self.check_room(user)?;
        self.programs.join(user, ends)?;
        self.pairs.entry(user).or_default().push(ends.cookies);
        self.count += 1;
        Ok(())
    }

    pub fn part(&mut self, cookie: u64) -> Result<()> {
        self.programs.part(cookie)
    }

    fn check_room(&self, user: u32) -> Result<()> {
        let held = self.pairs.get(&user).map_or(0, Vec::len);
        ensure!(held < MAX_PAIRS_OF_A_USER, "this user has {held} joined connections, which is the limit");
        ensure!(self.count < MAX_PAIRS, "this host has {MAX_PAIRS} joined connections, which is the limit");
        Ok(())
    }

    fn sweep(&mut self) -> Result<()> {
        let open = self.programs.open_sockets()?;
        for pairs in self.pairs.values_mut() {
            for closed in pairs.extract_if(.., |pair| !pair.iter().any(|cookie| open.contains(cookie))) {
                self.programs.forget(closed);
                self.count -= 1;
            }
        }
        self.pairs.extract_if(|_, pairs| pairs.is_empty()).for_each(|(user, _)| self.programs.forget_user(user));
        self.due = self.count + (self.count / 2).max(FEWEST_JOINS_BETWEEN_SWEEPS);
        self.swept = Instant::now();
        Ok(())
    }
}
