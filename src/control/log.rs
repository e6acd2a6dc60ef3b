//! Reading the connection log back from the journal.

use bypassd_core::log::LogRecord;
use bypassd_dbus::Error;
use bypassd_ipc::journald::Query;

use super::run_blocking;

/// The most records in one answer.
const MAX_RECORDS: u32 = 1000;

/// The newest records, oldest first. An empty text, or a `limit` of 0, leaves that open.
pub(crate) async fn read(container: &str, since: &str, limit: u32) -> Result<Vec<LogRecord>, Error> {
    let [container, since] = [container, since].map(|text| Some(text.to_owned()).filter(|text| !text.is_empty()));
    let limit = Some(if limit == 0 { MAX_RECORDS } else { limit.min(MAX_RECORDS) });
    let read = move || {
        Query { container: container.as_deref(), since: since.as_deref(), limit, ..Query::default() }.run()?.collect()
    };
    run_blocking("read the log", read).await
}
