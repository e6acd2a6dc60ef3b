//! The calls that show and change a network's policy, and the task that ends its timed rules.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bypassd_core::access::{Kind, Policy, Rule};
use bypassd_dbus::{Error, ListedPolicy, ListedRule, Notices};
use bypassd_ipc::rule_files;
use tracing::{info, warn};

use super::model::Model;
use super::run_blocking;
use crate::registry::policy_files::{self, Loaded};

/// The clock can be set, and stands still during a suspend, so a rule's end is looked at this often.
const MAX_SLEEP: Duration = Duration::from_secs(30);

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn find(model: &Model, name: &str) -> Result<(bypassd_dbus::Network, Loaded), Error> {
    let network = model.network(name)?;
    let stored = model.stored_networks().into_iter().find(|found| found.id == network.id);
    let loaded = stored.map(|stored| model.registry().policy(&stored));
    Ok((
        network,
        loaded.ok_or_else(|| Error::Failed(format!("the daemon cannot find Podman's file for network {name}")))?,
    ))
}

/// With a `limit` other than 0, only so many rules of each list.
pub(crate) fn get(model: &Model, name: &str, limit: u32) -> Result<ListedPolicy, Error> {
    let (Loaded { policy, .. }, mut listed) = (find(model, name)?.1, ListedPolicy::default());
    for (list, rules) in Kind::ALL.into_iter().filter_map(|kind| Some((kind.name(), policy.rules(kind)?))) {
        let describe =
            |rule: &Rule| ListedRule { list: list.into(), rule: rule.to_string(), until: rule.until.unwrap_or(0) };
        listed.rules.extend(rules.iter().take(if limit == 0 { usize::MAX } else { limit as usize }).map(describe));
        listed.lists.insert(list.into(), rules.len() as u32);
    }
    Ok(ListedPolicy { mode: policy.mode().into(), ..listed })
}

/// Saves a change and applies it. `edit` gives the notices of its own.
async fn change(
    model: &Model,
    name: &str,
    edit: impl FnOnce(&mut Policy) -> Result<Vec<String>, String> + Send + 'static,
) -> Result<Notices, Error> {
    let (network, before) = find(model, name)?;
    let (path, id) = (before.path().map(ToOwned::to_owned).unwrap_or_default(), network.id.clone());
    let edited = run_blocking("change the network's file", move || policy_files::edit(&path, &id, edit)).await?;
    let mut notices = edited.map_err(|why| Error::InvalidArgument(format!("{why}; the policy stays as it was")))?;
    model.registry().reload_policies();
    model.publish();
    let after = find(model, &network.id)?.1;
    if let Some(problem) = after.problem {
        return Err(Error::Failed(format!("the change is saved, but {problem}")));
    }
    info!("network {} has a changed policy", network.name);
    let enforces = |policy: &Policy| policy.has_rules(false) && !policy.audit;
    for container in model.status().containers.iter().filter(|found| network.containers.contains(&found.id)) {
        if container.id == container.owner
            && !model.helpers().reload_rules(&container.id).await
            && !container.ports.is_empty()
        {
            notices.push(format!("{}: its port helper has not taken the change up; restart it", container.name));
        }
        if enforces(&after.policy) && !enforces(&before.policy) && container.guard.as_deref() == Some("pin") {
            notices.push(format!("{}: it may still hold a host socket that is not sealed; restart it", container.name));
        }
    }
    Ok(Notices { notices })
}

async fn read_rules(typed: Vec<String>) -> Result<Vec<Rule>, Error> {
    let read = run_blocking("read the rules", move || Ok(rule_files::read(&typed.join(",")))).await?;
    read.map_err(|why| Error::InvalidArgument(format!("{why}; the policy stays as it was")))
}

/// With `seconds` other than 0, the rules end after that time.
pub(crate) async fn add(
    model: &Model,
    name: &str,
    list: &str,
    typed: Vec<String>,
    seconds: u64,
) -> Result<Notices, Error> {
    let (kind, mut rules) = (list.parse::<Kind>().map_err(Error::InvalidArgument)?, read_rules(typed).await?);
    let until = (seconds > 0).then(|| now().as_secs().saturating_add(seconds).saturating_add(1));
    rules.iter_mut().for_each(|rule| rule.until = until.or(rule.until));
    change(model, name, move |policy| {
        let is_first = kind.allows() && policy.rules(kind).is_none();
        let notice = format!("This starts the list {}, so all that is not on it is refused from now on.", kind.name());
        policy.add(kind, rules).map(|()| Vec::from_iter((is_first && !policy.audit).then_some(notice)))
    })
    .await
}

/// From one list, or from all if `list` is empty.
pub(crate) async fn remove(model: &Model, name: &str, list: &str, typed: Vec<String>) -> Result<Notices, Error> {
    let only = (!list.is_empty()).then(|| list.parse::<Kind>()).transpose().map_err(Error::InvalidArgument)?;
    let mut unwanted = read_rules(typed).await?;
    unwanted.iter_mut().for_each(|rule| rule.until = None);
    unwanted.sort();
    change(model, name, move |policy| {
        let kinds = || Kind::ALL.into_iter().filter(|&kind| only.is_none_or(|only| only == kind));
        let is_unwanted = |rule: &Rule| unwanted.binary_search(&Rule { until: None, ..rule.clone() }).is_ok();
        let changed: Vec<_> = kinds().filter(|&kind| policy.remove(kind, is_unwanted) > 0).collect();
        if changed.is_empty() {
            return Err("it has no such rule; `bypassctl policy NETWORK` lists them".into());
        }
        let emptied = changed.into_iter().filter(|&kind| policy.rules(kind).is_some_and(<[_]>::is_empty));
        Ok(emptied
            .map(|kind| format!("The list {} is empty, so it allows nothing. Add * to allow all.", kind.name()))
            .collect())
    })
    .await
}

pub(crate) async fn set_mode(model: &Model, name: &str, mode: &str) -> Result<Notices, Error> {
    let audit = Policy::parse_mode(mode).map_err(Error::InvalidArgument)?;
    change(model, name, move |policy| {
        policy.audit = audit;
        if audit && policy.is_empty() { policy.add(Kind::Allow, Vec::new()) } else { Ok(()) }.map(|()| Vec::new())
    })
    .await
}

/// It sleeps for as long as no rule has a time.
pub(crate) async fn expire_rules(model: Arc<Model>) {
    let mut changes = model.registry().subscribe();
    loop {
        let networks = model.stored_networks().into_iter();
        let next = networks
            .filter_map(|network| Some((model.registry().policy(&network).policy.next_end()?, network.id)))
            .min();
        let Some((end, id)) = next else {
            let _ = changes.changed().await;
            continue;
        };
        let expire = |policy: &mut Policy| {
            let now = now().as_secs();
            Kind::ALL
                .into_iter()
                .for_each(|kind| _ = policy.remove(kind, |rule| rule.until.is_some_and(|until| until <= now)));
            Ok(Vec::new())
        };
        let left = Duration::from_secs(end).saturating_sub(now());
        if !left.is_zero() {
            let _ = tokio::time::timeout(left.min(MAX_SLEEP), changes.changed()).await;
        } else if let Err(error) = change(&model, &id, expire).await {
            warn!("a timed rule of network {id:.12} stays for now: {error}");
            tokio::time::sleep(MAX_SLEEP).await;
        }
    }
}
