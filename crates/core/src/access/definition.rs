//! A policy's place among the options of a network that Podman stores.

use super::{Policy, Stored};
use crate::record::{FORMAT, format_for};

/// Puts the policy in place of the old one, or says which other option it cannot work with.
pub fn store(policy: &Policy, options: &mut Stored) -> Result<(), String> {
    let has = |name: &str, value: Option<&str>| {
        options.get(name).is_some_and(|found| value.is_none_or(|value| value == found))
    };
    if !policy.is_empty() && (has("vlan", None) || has("vrf", None) || has("mode", Some("unmanaged"))) {
        return Err("a policy needs a bridge of the network's own; leave out vlan, vrf and mode=unmanaged".into());
    }
    if policy.has_rules(true) && has("accept", Some("direct")) {
        return Err(
            "under accept=direct no client is looked at; use a network without it for allow_from and deny_from".into(),
        );
    }
    let is_guarded = ["proxy", "inspect", "encrypt"].iter().any(|name| has(name, None));
    options.retain(|name, _| !Policy::is_option(name));
    options.extend(policy.stored(|_| true));
    options.insert(FORMAT.into(), format_for(!policy.is_empty() || is_guarded));
    Ok(())
}
