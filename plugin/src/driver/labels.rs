//! Reads network options from `io.bypassd.*` labels, since Podman's Docker API passes a plugin only labels and the MTU.

use anyhow::{Context, Result, ensure};
use bypassd_ipc::containers_conf::Version;
use serde_json::Value;

use super::options;
use crate::podman::networks::Definition;

const PREFIX: &str = "io.bypassd.";
/// Docker Compose sets this. podman-compose, which goes through `podman network create`, does not.
const COMPOSE: &str = "com.docker.compose.network";
const DNS: &str = "dns_enabled";

/// The option that a label stands for, if it is one of ours.
fn option_name(label: &str) -> Option<String> {
    options::canonical_name(label).strip_prefix(PREFIX).map(options::canonical_name)
}

/// Adds what the labels say to the options, which must be normalised. netavark hands no labels to `setup`.
pub(crate) fn apply(definition: &mut Definition, podman: Version) -> Result<()> {
    let labels = definition.rest.get("labels").and_then(Value::as_object).cloned().unwrap_or_default();
    let mut dns = None;
    for (label, value) in &labels {
        let (Some(name), Some(value)) = (option_name(label), value.as_str()) else { continue };
        let taken = if name == "dns" { set_dns(&mut dns, value) } else { set_option(definition, &name, value) };
        taken.with_context(|| format!("label {label}"))?;
    }
    // The Docker API turns DNS and isolation on for the driver `bridge` alone.
    if labels.contains_key(COMPOSE) {
        dns = dns.or(Some(true));
        // Podman 6 leaves isolation to netavark 2, whose default is stricter than this.
        if podman < Version::V6 {
            definition.options.entry("isolate".into()).or_insert_with(|| true.to_string());
        }
    }
    definition.rest.extend(dns.map(|dns| (DNS.to_owned(), dns.into())));
    Ok(())
}

fn set_dns(dns: &mut Option<bool>, value: &str) -> Result<()> {
    let wanted = options::boolean("dns", value)?;
    ensure!(dns.replace(wanted) != Some(!wanted), "dns is given twice, with different values; keep one");
    Ok(())
}

fn set_option(definition: &mut Definition, name: &str, value: &str) -> Result<()> {
    ensure!(options::is_name(name), "{name:?} is not one of {}, dns", options::names().join(", "));
    options::add(definition, name, value)
}

/// Overwrites the labels that set an option, so that a secret in their value is not stored.
pub(crate) fn replace(definition: &mut Definition, name: &str, value: &str) {
    let labels = definition.rest.get_mut("labels").and_then(Value::as_object_mut).into_iter().flatten();
    for (_, old) in labels.filter(|(label, _)| option_name(label).as_deref() == Some(name)) {
        *old = value.into();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn applied(input: Value, podman: Version) -> Result<Definition, String> {
        let mut definition = serde_json::from_value(input).unwrap();
        options::normalise(&mut definition).unwrap();
        apply(&mut definition, podman).map_err(|error| format!("{error:#}"))?;
        Ok(definition)
    }

    #[test]
    fn a_label_gives_what_its_option_gives() {
        let given = json!({
            "mode": "Egress", "exclude": "192.0.2.7", "Outbound-Interface": "eth0", "mtu": "1400", "isolate": "strict",
            "metric": "7", "no_default_route": "yes", "vlan": "5", "com.docker.network.bridge.name": "br7",
        });
        let labels =
            given.as_object().unwrap().iter().map(|(name, value)| (format!("IO.bypassd.{name}"), value.clone()));
        let by_label = applied(json!({"labels": Value::from_iter(labels)}), Version::V5).unwrap();
        let by_option = applied(json!({"options": given}), Version::V5).unwrap();
        assert_eq!((by_label.options, by_label.network_interface), (by_option.options, "br7".into()));
    }

    #[test]
    fn only_docker_compose_gets_dns_and_isolation_unasked() {
        let outcome = |labels, podman| {
            let mut network = applied(json!({"labels": labels, DNS: false}), podman).unwrap();
            (network.rest[DNS] == true, network.options.remove("isolate").unwrap_or_default())
        };
        assert_eq!(outcome(json!({COMPOSE: "default"}), Version::V5), (true, "true".into()));
        assert_eq!(outcome(json!({COMPOSE: "default"}), Version::V6), (true, "".into()));
        assert_eq!(outcome(json!({"com.docker.compose.project": "shop"}), Version::V5), (false, "".into()));
        assert_eq!(outcome(json!({"io.bypassd.dns": "True"}), Version::V5), (true, "".into()));
        let declined = json!({COMPOSE: "default", "io.bypassd.dns": "false", "io.bypassd.isolate": "false"});
        assert_eq!(outcome(declined, Version::V5), (false, "false".into()));
    }

    #[test]
    fn a_wrong_or_conflicting_label_is_named() {
        for (labels, start) in [
            (json!({"io.bypassd.speed": "1"}), "label io.bypassd.speed: \"speed\" is not one of mode, exclude,"),
            (json!({"io.bypassd.local": "x"}), "label io.bypassd.local: local \"x\" is not one of bridge,"),
            (json!({"io.bypassd.dns": "192.0.2.1"}), "label io.bypassd.dns: dns \"192.0.2.1\" is not one of true,"),
            (json!({"io.bypassd.mtu": "9000"}), "label io.bypassd.mtu: mtu is given twice"),
            (json!({"io.bypassd.DNS": "1", "io.bypassd.dns": "0"}), "label io.bypassd.dns: dns is given twice"),
            (json!({"io.bypassd.com.docker.network.bridge.name": "b"}), "label io.bypassd.com.docker.network.bridge"),
        ] {
            let input = json!({"labels": labels, "options": {"mtu": "1400"}, "network_interface": "a"});
            let error = applied(input, Version::V5).unwrap_err();
            assert!(error.starts_with(start), "{error}");
        }
        assert!(
            applied(json!({"labels": {"io.bypassd.mtu": "1400"}, "options": {"mtu": "1400"}}), Version::V5).is_ok()
        );
    }
}
