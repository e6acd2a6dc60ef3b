//! What keeps a running container from being switched now, and the cure.

use bypassd_core::policy::cure;
use bypassd_dbus::{Container, Explanation};
use serde_json::json;

use crate::client;

/// An address from the range for documentation. Only its route is looked up, and nothing is sent there.
pub(crate) const REMOTE_ADDRESS: &str = "192.0.2.1:443";

pub(crate) struct Trouble {
    pub(crate) reason: String,
    pub(crate) cause: String,
    pub(crate) cure: &'static str,
}

/// The counts would go on showing a cause that has been cured, so this asks about a new connection.
pub(crate) fn of(container: &Container) -> Option<Trouble> {
    let (reason, cause) = match container.reason.clone().zip(container.reason_text.clone()) {
        Some(unsupervised) => unsupervised,
        None => {
            let question = json!({"container": container.id, "destination": REMOTE_ADDRESS});
            let found: Explanation = client::call("Explain", question).ok()?;
            (found.reason?, found.text)
        }
    };
    Some(Trouble { cure: cure(&reason)?, reason, cause })
}
