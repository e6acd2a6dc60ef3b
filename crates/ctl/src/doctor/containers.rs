//! The `doctor` checks of the user's own running containers, and of the daemon's saved settings.

use bypassd_core::policy::Unsupervised;
use bypassd_dbus::{Container, Status};

use super::{Checked, Finding, READ_LOG, warning};
use crate::trouble;

fn container(found: &Container) -> Option<Finding> {
    // The first two are the user's choice, and the check `daemon` has the third.
    let passed = [Unsupervised::OptedOut, Unsupervised::ModeOff, Unsupervised::LostListener].map(Unsupervised::name);
    match (trouble::of(found).filter(|trouble| !passed.contains(&&*trouble.reason)), &found.notice) {
        (Some(trouble), _) => Some(warning(format!("{} is not switched: {}", found.name, trouble.cause), trouble.cure)),
        (None, Some(notice)) => {
            Some(warning(format!("{}: {notice}", found.name), "change what this names, and restart the container"))
        }
        (None, None) => None,
    }
}

pub(crate) fn checks(status: &Status) -> Vec<(&'static str, Checked)> {
    let settings = status.settings_problem.as_deref().map_or(Ok("the saved modes are in use".into()), |problem| {
        let (cause, cure) = problem.rsplit_once("; ").unwrap_or((problem, READ_LOG));
        Err(warning(format!("networks have their configured modes: {cause}"), cure))
    });
    let mut running: Vec<_> = status.containers.iter().filter_map(container).map(Err).collect();
    if running.is_empty() {
        running.push(Ok(format!("containers on bypass networks: {}, none with a fault", status.containers.len())));
    }
    [("settings", settings)].into_iter().chain(running.into_iter().map(|checked| ("running", checked))).collect()
}
