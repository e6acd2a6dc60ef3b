//! The `-o` options of `podman network create`. bypassd's own and the bridge driver's share one map.

use std::ops::RangeInclusive;

use anyhow::{Error, Result, anyhow, bail, ensure};
use bypassd_core::access::{Kind, Policy};
use bypassd_core::policy::{Accept, Mode, Options, bare, yes_or_no};
use bypassd_core::record::{FORMAT, NEWEST_FORMAT, Network, format_for};
use bypassd_ipc::rule_files;
use ipnet::IpNet;

use super::interception;
use crate::podman::networks::Definition;

const BRIDGE_NAMES: [&str; 6] = ["mtu", "isolate", "metric", "no_default_route", "vlan", "vrf"];
const DOCKER_MTU: &str = "com.docker.network.driver.mtu";
const DOCKER_BRIDGE: &str = "com.docker.network.bridge.name";

/// Checks the options as typed, and puts them into the one spelling that netavark and [`network`] read.
pub(crate) fn normalise(definition: &mut Definition) -> Result<()> {
    let mut typed = Definition::default();
    for (name, value) in &definition.options {
        add(&mut typed, &canonical_name(name), value)?;
    }
    if !typed.network_interface.is_empty() {
        definition.network_interface = typed.network_interface;
    }
    definition.options = typed.options;
    definition.options.insert(FORMAT.to_owned(), format_for(false));
    Ok(())
}

pub(crate) fn canonical_name(typed: &str) -> String {
    let name = typed.trim().to_ascii_lowercase().replace('-', "_");
    if name == DOCKER_MTU { "mtu".to_owned() } else { name }
}

/// The names of all options: ours and the bridge driver's.
pub(crate) fn names() -> Vec<&'static str> {
    [&Options::NAMES[..], &Kind::ALL.map(Kind::name), &[Policy::MODE], &BRIDGE_NAMES].concat()
}

pub(crate) fn is_name(name: &str) -> bool {
    names().contains(&name) || name == DOCKER_BRIDGE
}

/// Checks and stores one option, whose name is canonical. It may be there already, but only with the same value.
pub(crate) fn add(definition: &mut Definition, name: &str, value: &str) -> Result<()> {
    let Some(value) = canonical_value(name, bare(value))? else { return Ok(()) };
    let stored = match name {
        DOCKER_BRIDGE => &mut definition.network_interface,
        _ => definition.options.entry(name.to_owned()).or_default(),
    };
    // The values are not shown, since that of `consul` may hold a token.
    ensure!(stored.is_empty() || *stored == value, "{name} is given twice, with different values; keep one");
    *stored = value;
    Ok(())
}

/// Checks a value, and returns the spelling to store, or `None` if the value means "not set".
fn canonical_value(name: &str, value: &str) -> Result<Option<String>> {
    let lower = value.to_ascii_lowercase();
    Ok(Some(match name {
        "mode" if is_bridge_mode(&lower) => lower,
        "mtu" | "vlan" if matches!(value, "" | "0") => return Ok(None),
        "mtu" => number(name, value, 68..=65535)?,
        "vlan" => number(name, value, 1..=4094)?,
        "metric" => number(name, value, 0..=u32::MAX)?,
        "isolate" if lower == "strict" => lower,
        "isolate" if value.is_empty() => false.to_string(),
        "isolate" => boolean(name, value).map_err(|error| anyhow!("{error}, strict"))?.to_string(),
        "no_default_route" => boolean(name, value)?.to_string(),
        "vrf" => interface_name(name, value)?.to_owned(),
        DOCKER_BRIDGE => value.to_owned(),
        Policy::MODE => Policy::parse_mode(value).map(|_| lower).map_err(Error::msg)?,
        _ if Policy::is_option(name) => {
            let rules = rule_files::read(value).map_err(|why| anyhow!("{name}: {why}"))?;
            rules.iter().map(|rule| format!("{rule:#}")).collect::<Vec<_>>().join(",")
        }
        "proxy" if value.is_empty() => bail!("proxy is empty; give a URL, or leave the option out"),
        "proxy" => interception::proxy_url(value)?,
        FORMAT => return check_format(value).map(|()| None),
        _ => {
            let read = matches!(name, "inspect" | "inspect_trust").then(|| interception::with_files(name, value));
            let (mut ours, read) = (Options::default(), read.transpose()?);
            ensure!(
                ours.set(name, read.as_deref().unwrap_or(value))?,
                "option {name:?} is not one of {}",
                names().join(", ")
            );
            return Ok(ours.get(name).filter(|value| !value.is_empty()));
        }
    }))
}

fn is_bridge_mode(value: &str) -> bool {
    matches!(value, "managed" | "unmanaged")
}

fn number(name: &str, value: &str, range: RangeInclusive<u32>) -> Result<String> {
    let number = value.parse().ok().filter(|number| range.contains(number)).map(|number: u32| number.to_string());
    number.ok_or_else(|| anyhow!("{name} {value:?} is not a number from {} to {}", range.start(), range.end()))
}

pub(crate) fn boolean(name: &str, value: &str) -> Result<bool> {
    yes_or_no(value).ok_or_else(|| anyhow!("{name} {value:?} is not one of true, false"))
}

/// A name that both Podman and the kernel take.
pub(crate) fn interface_name<'a>(what: &str, name: &'a str) -> Result<&'a str> {
    let fits = name.len() <= 15
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    ensure!(fits, "{what} {name:?} is not an interface name: 1 to 15 letters or digits, with _ . - after the first");
    Ok(name)
}

fn check_format(value: &str) -> Result<()> {
    ensure!(
        value.parse().is_ok_and(|version: u32| version <= NEWEST_FORMAT),
        "the network has format {value:?}, and this bypassd reads format {NEWEST_FORMAT}; \
         upgrade bypassd, or remove the network and create it again"
    );
    Ok(())
}

fn is_ours(name: &str, value: &str) -> bool {
    Options::NAMES.contains(&name) && !(name == "mode" && is_bridge_mode(value))
}

/// Refuses an option beside another that it cannot work with.
pub(crate) fn check_together(Network { options, internal, .. }: &Network) -> Result<()> {
    ensure!(
        options.host_ports.is_empty() || !internal,
        "host_ports needs a network that leads to the host; leave it out, or --internal, vlan, vrf and mode=unmanaged"
    );
    let other = options.against_direct().filter(|_| options.accept == Accept::Direct);
    other.map_or(Ok(()), |other| Err(anyhow!("accept=direct does not work with {other}; leave one of them out")))
}

pub(crate) fn is_unmanaged(definition: &Definition) -> bool {
    definition.options.get("mode").is_some_and(|mode| mode == "unmanaged")
}

/// Whether the bridge may serve other networks too, and carry addresses that the host also has.
pub(crate) fn shares_bridge(definition: &Definition) -> bool {
    is_unmanaged(definition) || definition.options.contains_key("vlan")
}

/// The ranges that all hosts share. There are none unless the network spans hosts.
pub(crate) fn cluster_subnet(definition: &Definition) -> Vec<IpNet> {
    let mut options = Options::default();
    let _ = definition.options.get("cluster_subnet").map(|ranges| options.set("cluster_subnet", ranges));
    options.cluster_subnet
}

/// What the daemon needs to know of a stored bypass network.
pub fn network(definition: &Definition) -> Result<Network> {
    definition.options.get(FORMAT).map_or(Ok(()), |version| check_format(version))?;
    let mtu = definition.options.get("mtu").and_then(|mtu| mtu.parse().ok());
    let mut options = Options { mtu, ..Options::default() };
    for (name, value) in definition.options.iter().filter(|(name, value)| is_ours(name, value)) {
        options.set(name, value)?;
    }
    Ok(Network {
        id: definition.id.clone(),
        name: definition.name.clone(),
        options,
        // A VRF has a routing table of its own, which has no route to the host.
        internal: definition.internal || shares_bridge(definition) || definition.options.contains_key("vrf"),
        bridge: definition.network_interface.clone(),
        has_policy: Kind::ALL.iter().any(|kind| definition.options.contains_key(kind.name())),
    })
}

/// Puts a switching network's default route before those with the bridge driver's metric, 100. Between equal metrics,
/// the order in which netavark happens to set a container's networks up would decide, and the kernel changes from one
/// to the other, which gives a UDP server's replies another address. So each `ethN` has its own.
pub(crate) fn prefer_default_route(definition: &mut Definition, network: &Network, interface: &str) {
    if !network.internal && network.options.mode != Mode::Off {
        let number = interface.strip_prefix("eth").and_then(|number| number.parse().ok()).unwrap_or(0);
        definition.options.entry("metric".into()).or_insert_with(|| 99u32.saturating_sub(number).max(1).to_string());
    }
}

/// The network as the bridge driver must see it, without our options.
pub(crate) fn as_bridge(definition: &Definition) -> Definition {
    let mut bridge = Definition { driver: "bridge".into(), ..definition.clone() };
    bridge.options.retain(|name, value| name != FORMAT && !Policy::is_option(name) && !is_ours(name, value));
    bridge
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(options: &str) -> Definition {
        let pairs = options.split(' ').flat_map(|pair| pair.split_once('='));
        Definition { options: pairs.map(|(name, value)| (name.into(), value.into())).collect(), ..Default::default() }
    }

    #[test]
    fn only_a_network_that_switches_and_has_no_metric_is_preferred() {
        let metric = |options| {
            let mut definition = with(options);
            prefer_default_route(&mut definition, &network(&with(options)).unwrap(), "eth1");
            definition.options.remove("metric").unwrap_or_default()
        };
        assert_eq!(["", "mode=egress", "metric=200", "mode=off", "vlan=7"].map(metric), ["98", "98", "200", "", ""]);
    }

    fn normalised(options: &str) -> Result<Definition, String> {
        let mut definition = with(options);
        normalise(&mut definition).map_err(|error| error.to_string())?;
        Ok(definition)
    }

    #[test]
    fn names_and_values_are_stored_in_one_spelling() {
        let typed = "MODE=Egress Outbound-Interface=eth0 Isolate=1 no_default_route=F vlan=0 metric=+7 \
                     com.docker.network.driver.mtu=9000 com.docker.network.bridge.name=br7";
        let stored = "mode=egress outbound_interface=eth0 isolate=true no_default_route=false metric=7 mtu=9000 \
                      io.bypassd.format=1";
        assert_eq!(normalised(typed).unwrap(), Definition { network_interface: "br7".into(), ..with(stored) });
    }

    #[test]
    fn a_wrong_option_is_named_with_the_choices() {
        for (options, message) in [
            ("speed=x", "option \"speed\" is not one of mode, exclude,"),
            ("mode=fats", "mode \"fats\" is not one of off, egress, full, multinode"),
            ("mtu=big", "mtu \"big\" is not a number from 68 to 65535"),
            ("vlan=4095", "vlan \"4095\" is not a number from 1 to 4094"),
            ("isolate=very", "isolate \"very\" is not one of true, false, strict"),
            ("vrf=", "vrf \"\" is not an interface name"),
            ("MODE=off mode=full", "mode is given twice"),
        ] {
            let error = normalised(options).unwrap_err();
            assert!(error.starts_with(message), "{error}");
        }
    }

    #[test]
    fn each_driver_gets_its_own_options() {
        let definition = normalised("mode=egress exclude=192.0.2.1 mtu=9000").unwrap();
        assert_eq!(as_bridge(&definition), Definition { driver: "bridge".into(), ..with("mtu=9000") });
        assert_eq!(network(&definition).unwrap().options.mode, Mode::Egress);
        assert_eq!(network(&definition).unwrap().options.mtu, Some(9000));

        let definition = normalised("mode=Unmanaged").unwrap();
        assert_eq!(as_bridge(&definition).options, with("mode=unmanaged").options);
        assert_eq!(network(&definition).unwrap().options.mode, Mode::Full);
        assert_eq!(network(&definition).unwrap().options.mtu, None);
    }

    #[test]
    fn a_bridge_that_leads_elsewhere_counts_as_internal() {
        for (options, internal) in
            [("mode=managed", false), ("mode=unmanaged", true), ("vlan=5", true), ("vrf=v", true)]
        {
            assert_eq!(network(&with(options)).unwrap().internal, internal, "{options}");
        }
    }

    #[test]
    fn a_definition_without_a_format_is_read_and_a_newer_one_is_not() {
        assert!(network(&with("mode=off")).is_ok());
        assert!(network(&with("io.bypassd.format=3")).unwrap_err().to_string().contains("upgrade bypassd"));
    }
}
