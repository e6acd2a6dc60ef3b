//! Fetching one namespace's nftables ruleset from the kernel, for [`bypassd_core::nftables`] to read.

mod dump;

use std::io;
use std::time::Instant;

use bypassd_core::nftables::{Owner, Reading, read};

use dump::Connection;

/// How often a ruleset is read while it keeps changing. The last change is announced, and so gets a reading too.
const ATTEMPTS: usize = 3;

#[derive(Debug)]
pub struct Nftables(Connection);

impl Nftables {
    pub fn open() -> io::Result<Self> {
        Connection::open().map(Self)
    }

    /// Whether it has to be opened again, because a reading has left the kernel in the middle of an answer.
    pub fn is_spent(&self) -> bool {
        self.0.is_spent()
    }

    /// A number that changes with the ruleset.
    pub fn generation(&mut self) -> Option<u32> {
        self.0.generation()
    }

    /// Chains, rules and sets come in separate answers, which fit together only if nothing has changed meanwhile.
    pub fn read(&mut self, mut owner: Owner<'_>) -> io::Result<Reading> {
        for _ in 1..ATTEMPTS {
            let before = self.generation();
            let reading = read(&mut self.0, &mut owner, Instant::now())?;
            if self.is_spent() || self.generation() == before {
                return Ok(reading);
            }
        }
        read(&mut self.0, &mut owner, Instant::now())
    }
}
