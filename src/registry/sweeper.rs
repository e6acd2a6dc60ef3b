//! The task that removes namespaces whose teardown never came, as when Podman was killed.

use std::time::Instant;

use super::SharedRegistry;
use super::state::GRACE;

/// No sweep is due while every namespace is in use, so an idle daemon does not wake. One that is `due` is not put off.
pub(super) fn next_sweep(due: Option<Instant>, any_unused: bool, now: Instant) -> Option<Instant> {
    any_unused.then(|| due.unwrap_or(now + GRACE))
}

pub(crate) async fn run(registry: SharedRegistry) {
    let any_unused = || registry.lock().namespaces().any(|found| found.state().is_unused(found.has_ports()));
    let mut changes = registry.lock().subscribe();
    let mut due = next_sweep(None, any_unused(), Instant::now());
    loop {
        due = tokio::select! {
            _ = changes.changed() => next_sweep(due, any_unused(), Instant::now()),
            () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now).into()), if due.is_some() => {
                next_sweep(None, registry.lock().sweep(Instant::now()), Instant::now())
            }
        };
    }
}
