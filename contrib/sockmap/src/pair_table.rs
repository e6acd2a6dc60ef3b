//! The joined socket pairs of each user, and the limits on them. Nothing reports a socket's close, so closed pairs are
//! found by sweeping this table against the kernel's map.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::ends::Ends;
use crate::programs::Programs;

pub(crate) const MAX_PAIRS: usize = 65536;
const MAX_PAIRS_PER_USER: usize = 4096;
/// A sweep blocks all clients, so a user who is at the limit cannot trigger one more often than this.
const MIN_SWEEP_INTERVAL: Duration = Duration::from_millis(200);
const MIN_JOINS_PER_SWEEP: usize = 256;

pub(crate) struct PairTable {
    programs: Programs,
    pairs: HashMap<u32, Vec<[u64; 2]>>,
    count: usize,
    last_sweep: Instant,
    /// The count at which the next sweep is due.
    sweep_at: usize,
}

impl PairTable {
    pub(crate) fn new(programs: Programs) -> Self {
        Self { programs, pairs: HashMap::new(), count: 0, last_sweep: Instant::now(), sweep_at: MIN_JOINS_PER_SWEEP }
    }

    pub(crate) fn join(&mut self, user: u32, ends: &Ends<'_>) -> Result<()> {
        if self.count >= self.sweep_at
            || (self.check_limits(user).is_err() && self.last_sweep.elapsed() >= MIN_SWEEP_INTERVAL)
        {
            self.sweep()?;
        }
        self.check_limits(user)?;
        self.programs.join(user, ends)?;
        self.pairs.entry(user).or_default().push(ends.cookies());
        self.count += 1;
        Ok(())
    }

    pub(crate) fn unjoin(&mut self, cookie: u64) -> Result<()> {
        self.programs.unjoin(cookie)
    }

    fn check_limits(&self, user: u32) -> Result<()> {
        let joined = self.pairs.get(&user).map_or(0, Vec::len);
        ensure!(joined < MAX_PAIRS_PER_USER, "this user has {joined} joined connections, which is the limit");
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
        self.sweep_at = self.count + (self.count / 2).max(MIN_JOINS_PER_SWEEP);
        self.last_sweep = Instant::now();
        Ok(())
    }
}
