//! `bypassctl log`. It reads the journal itself, so it needs no daemon.

use anyhow::Result;
use bypassd_core::log::LogRecord;
use bypassd_ipc::journald::Query;

use crate::text::{sanitize, time};
use crate::{Output, ensure_rootless};

/// How many earlier records `--follow` begins with.
const TAIL: u32 = 10;

pub(crate) fn run(output: Output, container: Option<&str>, since: Option<&str>, follow: bool) -> Result<()> {
    ensure_rootless()?;
    let mut is_empty = true;
    let line = |record: &LogRecord| format!("{} {}", time(record.time_usec), sanitize(&record.summary()));
    for record in
        (Query { container, since, limit: (follow && since.is_none()).then_some(TAIL), follow, network: None }).run()?
    {
        output.print(&record?, line)?;
        is_empty = false;
    }
    if is_empty && !output.json {
        eprintln!("There is no record. A network logs only refusals, unless it was created with -o log=all.");
    }
    Ok(())
}
