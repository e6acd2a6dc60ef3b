//! The OCI precreate hook, which adds the daemon's traps to a container's seccomp profile. Podman runs it for every
//! container, and would start none if it failed, so on any error it passes the spec on unchanged.

use std::io::{self, Read, Write};
use std::panic;

use bypassd_plugin::hook;

fn main() -> io::Result<()> {
    let mut input = Vec::new();
    io::stdin().read_to_end(&mut input)?;
    if let [verb, runtime, network] = &std::env::args().skip(1).collect::<Vec<_>>()[..]
        && verb == hook::monitor::ARGUMENT
    {
        // A monitor without its interfaces is of no use, so this failure stops its start.
        return hook::monitor::attach(runtime, network, &input).map_err(io::Error::other);
    }
    let changed = panic::catch_unwind(|| hook::run(&input)).ok().flatten();
    let mut stdout = io::stdout();
    stdout.write_all(changed.as_ref().unwrap_or(&input))?;
    stdout.flush()
}
