//! `bypassd-sockmap`: joins the two ends of a TCP connection for whoever holds both. `docs/local.md` has the rest.

mod clients;
mod ends;
mod ledger;
mod programs;
mod trial;

use std::sync::Mutex;

use anyhow::{Context, Result};
use bypassd_sys::passing;
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use ledger::{ConsulStore, MAX_PAIRS};
use programs::Programs;

fn prepare() -> Result<ConsulStore> {
    let mut programs = Programs::load(MAX_PAIRS).context("the root helper cannot load its eBPF programs")?;
    trial::run(&mut programs).context("the root helper will not use this kernel's sockmap")?;
    Ok(ConsulStore::new(programs))
}

fn main() -> Result<()> {
    let listener = passing::inherited(3).context("no socket to serve; start bypassd-sockmap.socket instead")?;
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));

    // A helper that ended here would be started again by each connection, and could tell nobody why.
    let ledger = prepare().map(Mutex::new).map_err(|error| format!("{error:#}")).inspect_err(|why| eprintln!("{why}"));
    // Filling a map that is open takes no capability, so none is left when the first request is read.
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    clients::serve(&listener.into(), &ledger)
}
