//! The plugin's `create` command. It picks a bridge name and subnets and checks them for conflicts, which Podman does
//! only for its own bridge networks. Podman then adds the gateways, and checks them, the lease ranges, the routes and
//! the DNS servers.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::Ipv6Addr;

use anyhow::{Context, Error, Result, bail, ensure};
use bypassd_core::access::{self, Policy};
use bypassd_core::lease::overlap;
use ipnet::{IpNet, Ipv6Net};

use super::host::Host;
use super::{cluster, interception, labels, options};
use crate::podman::networks::{Definition, Subnet};

/// Completes the network that Podman sends, or says what is wrong with it. [`cluster::join`] follows.
pub fn create(input: &[u8], host: &Host) -> Result<Definition> {
    let mut definition: Definition = serde_json::from_slice(input).context("the input is not a Podman network")?;
    options::normalise(&mut definition)?;
    labels::apply(&mut definition, host.podman)?;
    let policy = Policy::parse(&definition.options);
    policy.and_then(|policy| access::store(&policy, &mut definition.options)).map_err(Error::msg)?;
    options::check_together(&options::network(&definition)?)?;
    interception::check(&options::network(&definition)?)?;
    cluster::check(&definition)?;
    if let Some(name) = definition.options.get("outbound_interface").filter(|name| !host.interfaces.contains(*name)) {
        let choices: Vec<_> = host.interfaces.iter().map(String::as_str).filter(|name| *name != "lo").collect();
        bail!("outbound_interface {name:?} is not one of this host's interfaces: {}", choices.join(", "));
    }
    definition.network_interface = bridge_name(&definition, host)?;
    if !options::shares_bridge(&definition) {
        check_overlap(&definition, host)?;
    }
    match definition.ipam_options.get("driver").map_or("", String::as_str) {
        "" | "host-local" => {
            definition.ipam_options.insert("driver".into(), "host-local".into());
            if options::cluster_subnet(&definition).is_empty() {
                add_subnets(&mut definition, host)?;
            }
        }
        "dhcp" => ensure!(options::is_unmanaged(&definition), "the dhcp IPAM driver needs -o mode=unmanaged"),
        _ => {}
    }
    Ok(definition)
}

fn bridge_name(definition: &Definition, host: &Host) -> Result<String> {
    let user = |name: &str| host.networks.iter().find(|other| other.network_interface == name);
    if definition.network_interface.is_empty() {
        let mut names = (1..=u32::MAX).map(|number| format!("bypass{number}"));
        return names
            .find(|name| user(name).is_none() && !host.interfaces.contains(name))
            .context("no free bridge name");
    }
    let name = options::interface_name("bridge name", &definition.network_interface)?;
    if !options::shares_bridge(definition) {
        if let Some(other) = user(name) {
            bail!("bridge name {name} is already used by network {}; choose another", other.name);
        }
        // Podman does not look at a plugin's networks when it names a bridge.
        let podmans = name.strip_prefix("podman").is_some_and(|number| number.parse::<u32>().is_ok());
        ensure!(!podmans, "bridge name {name} is one that Podman gives to its own networks; choose another");
    }
    Ok(name.to_owned())
}

/// Every subnet in use, each with a description of its user.
fn used(host: &Host) -> Vec<(IpNet, String)> {
    let mut used = vec![(host.conf.default_subnet().into(), "Podman's default network".to_owned())];
    for network in &host.networks {
        used.extend(network.subnets.iter().map(|entry| (entry.subnet, format!("network {}", network.name))));
        let ranges = options::cluster_subnet(network).into_iter();
        used.extend(ranges.map(|range| (range, format!("the cluster of network {}", network.name))));
    }
    used.extend(host.subnets.iter().map(|(subnet, interface)| (*subnet, format!("the host's interface {interface}"))));
    used
}

fn check_overlap(definition: &Definition, host: &Host) -> Result<()> {
    let mut used = used(host);
    let (what, hint, subnets) = match options::cluster_subnet(definition) {
        ranges if !ranges.is_empty() => ("cluster_subnet", " that is free on every host", ranges),
        _ => ("subnet", ", or leave out --subnet", definition.prefixes()),
    };
    for subnet in subnets {
        // A subnet inside a wider route is allowed, or a VPN for all of 10.0.0.0/8 would leave none free.
        let hidden =
            host.routes.iter().find(|route| subnet.contains(*route)).map(|&route| (route, "a host route".into()));
        if let Some((other, user)) = used.iter().find(|(other, _)| overlap(subnet, *other)).cloned().or(hidden) {
            bail!("{what} {subnet} is already used by {user} ({other}); choose another{hint}");
        }
        used.push((subnet, "this network".into()));
    }
    Ok(())
}

/// Adds the missing subnets: IPv4 unless only IPv6 subnets were given, and both families for `--ipv6`.
fn add_subnets(definition: &mut Definition, host: &Host) -> Result<()> {
    let has = |v4| definition.subnets.iter().any(|entry| entry.subnet.addr().is_ipv4() == v4);
    let (has_v4, has_v6) = (has(true), has(false));
    let used: Vec<IpNet> = used(host).into_iter().map(|(subnet, _)| subnet).collect();
    let mut chosen = Vec::new();
    if !has_v4 && (definition.ipv6_enabled || !has_v6) {
        let pools = host.conf.default_subnet_pools();
        let candidates =
            pools.iter().flat_map(|pool| pool.base.subnets(pool.size).into_iter().flatten()).map(IpNet::V4);
        let free = first_free(candidates, &used, &host.routes);
        chosen.push(free.context("no subnet of default_subnet_pools in containers.conf is free; give --subnet")?);
    }
    if !has_v6 && definition.ipv6_enabled {
        let free = first_free((0..1000).map(|attempt| unique_local(&definition.id, attempt)), &used, &host.routes);
        chosen.push(free.context("no subnet of fd00::/8 is free; give an IPv6 --subnet")?);
    }
    definition.subnets.extend(chosen.into_iter().map(|subnet| Subnet { subnet, rest: Default::default() }));
    Ok(())
}

/// The first candidate that is not in use. One that no route covers is preferred.
fn first_free(candidates: impl Iterator<Item = IpNet> + Clone, used: &[IpNet], routes: &[IpNet]) -> Option<IpNet> {
    let avoids = |taken: &[IpNet], candidate| !taken.iter().any(|&other| overlap(candidate, other));
    let mut free = candidates.filter(|&candidate| avoids(used, candidate));
    free.clone().find(|&candidate| avoids(routes, candidate)).or_else(|| free.next())
}

/// A /64 in fd00::/8, as random as the network's ID.
fn unique_local(id: &str, attempt: u32) -> IpNet {
    let mut hasher = DefaultHasher::new();
    (id, attempt).hash(&mut hasher);
    let prefix = 0xfd << 56 | hasher.finish() >> 8;
    Ipv6Net::new_assert(Ipv6Addr::from(u128::from(prefix) << 64), 64).into()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn host(routes: &[&str]) -> Host {
        let other = json!({"name": "old", "network_interface": "bypass1", "subnets": [{"subnet": "10.89.0.0/24"}]});
        Host {
            networks: vec![serde_json::from_value(other).unwrap()],
            interfaces: ["lo", "eth0", "bypass2"].map(String::from).into(),
            subnets: vec![("10.89.1.0/24".parse().unwrap(), "eth0".into())],
            routes: routes.iter().map(|route| route.parse().unwrap()).collect(),
            ..Host::default()
        }
    }

    fn created(input: Value, routes: &[&str]) -> Result<Definition, String> {
        create(input.to_string().as_bytes(), &host(routes)).map_err(|error| error.to_string())
    }

    fn subnets(input: Value, routes: &[&str]) -> Vec<String> {
        created(input, routes).unwrap().subnets.iter().map(|entry| entry.subnet.to_string()).collect()
    }

    #[test]
    fn the_first_free_subnet_and_bridge_are_chosen() {
        let network = created(json!({"future": [1]}), &[]).unwrap();
        assert_eq!(network.network_interface, "bypass3");
        assert_eq!(network.ipam_options["driver"], "host-local");
        assert_eq!(network.rest["future"], json!([1]));
        assert_eq!(subnets(json!({}), &[]), ["10.89.2.0/24"]);
        assert_eq!(subnets(json!({}), &["10.89.0.0/16"]), ["10.90.0.0/24"]);
    }

    #[test]
    fn a_route_over_every_pool_does_not_stop_a_network() {
        assert_eq!(subnets(json!({}), &["10.0.0.0/8"]), ["10.89.2.0/24"]);
        assert_eq!(subnets(json!({"subnets": [{"subnet": "10.7.0.0/24"}]}), &["10.0.0.0/8"]), ["10.7.0.0/24"]);
    }

    #[test]
    fn ipv6_means_both_families_and_an_ipv6_subnet_alone_does_not() {
        let both = subnets(json!({"ipv6_enabled": true}), &[]);
        assert!(both[0] == "10.89.2.0/24" && both[1].starts_with("fd") && both[1].ends_with("/64"), "{both:?}");
        let given = json!([{"subnet": "fd01::/64"}]);
        assert_eq!(subnets(json!({"subnets": given}), &[]), ["fd01::/64"]);
        assert_eq!(subnets(json!({"subnets": given, "ipv6_enabled": true}), &[]), ["fd01::/64", "10.89.2.0/24"]);
        assert!(subnets(json!({"ipam_options": {"driver": "none"}}), &[]).is_empty());
    }

    #[test]
    fn a_clash_is_refused_and_names_the_other_user() {
        let with = |subnet| json!({"subnets": [{"subnet": "10.5.0.0/24"}, {"subnet": subnet}]});
        for (input, words) in [
            (with("10.89.0.128/25"), "by network old"),
            (with("10.88.7.0/24"), "by Podman's default network"),
            (with("10.89.1.0/24"), "by the host's interface eth0"),
            (with("172.16.0.0/12"), "by a host route (172.17.0.0/16)"),
            (with("10.5.0.0/16"), "by this network"),
            (json!({"network_interface": "bypass1"}), "by network old"),
            (json!({"network_interface": "podman4"}), "Podman gives to its own"),
            (json!({"network_interface": "a/b"}), "not an interface name"),
            (json!({"options": {"outbound_interface": "eht0"}}), "interfaces: bypass2, eth0"),
            (json!({"ipam_options": {"driver": "dhcp"}}), "mode=unmanaged"),
        ] {
            let error = created(input, &["172.17.0.0/16"]).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn a_vlan_may_share_a_bridge_and_a_subnet() {
        let input =
            json!({"network_interface": "bypass1", "subnets": [{"subnet": "10.89.1.0/24"}], "options": {"vlan": "5"}});
        assert_eq!(subnets(input, &[]), ["10.89.1.0/24"]);
    }
}
