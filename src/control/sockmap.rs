//! Whether `local=sockmap` holds. Nothing tells of the helper's coming and going, so it is asked.

use std::sync::Arc;
use std::time::Duration;

use bypassd_core::policy::Local;
use bypassd_dbus::Status;
use bypassd_ipc::sockmap;

use super::model::Model;

const PAUSE: Duration = Duration::from_secs(2);

/// `lack` is why the helper would join nothing.
pub fn describe(status: &mut Status, lack: Option<&str>) {
    let Some(lack) = lack else { return };
    for network in status.networks.iter_mut().filter(|network| network.local == Local::Sockmap.name()) {
        network.local = Local::Pair.name().into();
        network.notice = Some(format!("local=sockmap falls back to pair: {lack}"));
    }
}

impl Model {
    pub(super) async fn ask_sockmap_helper(&self) {
        let wants = |found: &crate::registry::definitions::Definition| found.network.options.local == Local::Sockmap;
        if !self.known().definitions.networks.iter().any(wants) {
            return;
        }
        let Ok(answer) = tokio::task::spawn_blocking(sockmap::check).await else { return };
        let lack = answer.err().map(|error| error.to_string());
        let before = std::mem::replace(&mut self.known().sockmap_lack, lack.clone());
        if before != lack {
            self.publish();
        }
    }

    /// Asks while there is news, or while somebody watches traffic. An idle daemon lets the helper sleep.
    pub(super) async fn follow_sockmap_helper(self: Arc<Self>) {
        loop {
            self.stirred.notified().await;
            self.ask_sockmap_helper().await;
            tokio::time::sleep(PAUSE).await;
        }
    }
}
