//! `bypassd-sockmap`, the root helper for `local=sockmap`. For a client that holds both ends of a TCP connection, it
//! has eBPF pass data directly from one to the other. `docs/local.md` explains it.

mod clients;
mod ends;
mod pair_table;
mod programs;
mod self_test;

use std::sync::Mutex;

use anyhow::{Context, Result};
use bypassd_sys::passing;
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use pair_table::{MAX_PAIRS, PairTable};
use programs::Programs;

fn prepare() -> Result<PairTable> {
    let mut programs = Programs::load(MAX_PAIRS).context("the root helper cannot load its eBPF programs")?;
    self_test::run(&mut programs).context("the root helper will not use this kernel's sockmap")?;
    Ok(PairTable::new(programs))
}

fn main() -> Result<()> {
    let listener = passing::inherited(3).context("no socket to serve; start bypassd-sockmap.socket instead")?;
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));

    // On failure, keep running and tell clients why. If we exited, each connection would only start us again.
    let table = prepare().map(Mutex::new).map_err(|error| format!("{error:#}")).inspect_err(|why| eprintln!("{why}"));
    // Updating an open map needs no capability, so all are dropped before the first request is read.
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    clients::serve(&listener.into(), &table)
}
