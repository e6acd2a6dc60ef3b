//! Creating a `mode=multinode` network: checks its options, and has the daemon lease this host's subnets from Consul.

use anyhow::{Context, Result, anyhow, bail, ensure};
use bypassd_core::lease::{list, part_length};
use bypassd_core::policy::{Mode, by_address};
use bypassd_ipc::consul::Access;
use bypassd_ipc::protocol::{self, Answer, Join, Request};

use super::host::Host;
use super::{labels, options};
use crate::podman::networks::{self, Definition, Subnet};
use crate::podman::runtime_paths;

/// Refuses options that make no sense together.
pub(crate) fn check(definition: &Definition) -> Result<()> {
    let network = options::network(definition)?;
    if network.options.mode != Mode::Multinode {
        let misplaced = ["consul", "cluster_subnet", "advertise", "encrypt"]
            .into_iter()
            .find(|name| definition.options.contains_key(*name));
        return misplaced.map_or(Ok(()), |name| bail!("{name} is for networks that span hosts; add -o mode=multinode"));
    }
    let ranges = &network.options.cluster_subnet;
    ensure!(
        !ranges.is_empty(),
        "mode=multinode needs the range that all hosts share, as in -o cluster_subnet=10.90.0.0/16"
    );
    ensure!(!network.name.is_empty(), "a multinode network needs a name, the same on every host");
    ensure!(
        !definition.internal,
        "an --internal network cannot reach other hosts; leave out --internal or mode=multinode"
    );
    ensure!(
        !network.internal,
        "a network with vlan or vrf cannot reach other hosts; leave that out, or mode=multinode"
    );
    let ipam = definition.ipam_options.get("driver").map_or("", String::as_str);
    ensure!(matches!(ipam, "" | "host-local"), "mode=multinode leases its addresses; leave out --ipam-driver {ipam}");
    for range in ranges {
        let unicast =
            [range.network(), range.broadcast()].into_iter().all(|end| by_address(end.to_canonical()).is_none());
        let mapped = range.addr() != range.addr().to_canonical();
        ensure!(unicast && !mapped, "cluster_subnet {range} is not for containers; take one such as 10.90.0.0/16");
        ensure!(part_length(*range).is_some(), "cluster_subnet {range} is too small for two hosts; give a larger one");
        let given = definition.subnets.iter().filter(|entry| range.contains(&entry.subnet));
        ensure!(given.count() <= 1, "a node has one part of cluster_subnet {range}; give one --subnet in it");
    }
    for subnet in definition.subnets.iter().map(|entry| entry.subnet) {
        ensure!(
            ranges.iter().any(|range| range.contains(&subnet)),
            "subnet {subnet} is outside cluster_subnet {}; give a part of that, or leave out --subnet",
            list(ranges)
        );
    }
    ensure!(
        !definition.ipv6_enabled || ranges.iter().any(|range| range.addr().is_ipv6()),
        "--ipv6 needs an IPv6 range too, as in -o cluster_subnet={},fd90::/48",
        list(ranges)
    );
    if let Some(address) = network.options.advertise.filter(|address| network.options.spans(address.ip())) {
        bail!("advertise {} is inside cluster_subnet; give an address of this host", address.ip());
    }
    Ok(())
}

/// Gives a multinode network its subnets. The daemon asks Consul for them, since it has to reach Consul from now on.
pub fn join(definition: &mut Definition, host: &Host) -> Result<()> {
    let network = options::network(definition)?;
    if network.options.mode != Mode::Multinode {
        return Ok(());
    }
    let paths = runtime_paths().context("mode=multinode is for rootless Podman; run it as an ordinary user")?;
    let access = Access::from_env(network.options.consul.as_deref(), |name| std::env::var(name).ok());
    let access = access.map_err(|why| anyhow!(why))?;
    // Store the URL without its password or token, since `podman network inspect` shows it.
    definition.options.insert("consul".into(), access.address.to_string());
    labels::replace(definition, "consul", &access.address.to_string());
    let join = Join {
        network_id: network.id,
        network: network.name,
        directory: networks::directory(&host.conf).context("cannot tell where Podman stores networks; set HOME")?,
        access,
        ranges: network.options.cluster_subnet,
        subnets: definition.prefixes(),
        advertise: network.options.advertise,
        encrypt: network.options.encrypt,
    };
    let absent = "a multinode network needs the daemon, which does not answer; see `systemctl --user status bypassd`";
    let leased = match protocol::ask(&paths, &Request::Join(join.into()), &[]).context(absent)? {
        Answer::Leased(subnets) => subnets,
        Answer::Error(message) => bail!("{message}"),
        _ => bail!("the daemon is of another version; run `systemctl --user restart bypassd`"),
    };
    for subnet in leased {
        definition.ipv6_enabled |= subnet.addr().is_ipv6();
        if !definition.prefixes().contains(&subnet) {
            definition.subnets.push(Subnet { subnet, rest: Default::default() });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::driver::create;

    fn created(options: &str, mut input: Value) -> Result<Definition, String> {
        input["name"] = input.get("name").cloned().unwrap_or("mesh".into());
        let options = ["mode=multinode", "cluster_subnet=10.90.0.0/16"].into_iter().chain(options.split(' '));
        input["options"] = options.filter_map(|pair| pair.split_once('=')).collect();
        let other = json!({"name": "old", "options": {"cluster_subnet": "10.89.0.0/16"}, "driver": "bypass"});
        let host = Host { networks: vec![serde_json::from_value(other).unwrap()], ..Host::default() };
        create(input.to_string().as_bytes(), &host).map_err(|error| error.to_string())
    }

    #[test]
    fn subnets_are_left_to_the_lease_and_other_networks_keep_out_of_a_cluster() {
        assert_eq!(created("", json!({})).unwrap().subnets, []);
        let plain = created("mode=full cluster_subnet=", json!({})).unwrap();
        assert_eq!(plain.subnets[0].subnet.to_string(), "10.90.0.0/24");
    }

    #[test]
    fn conflicting_options_are_refused_with_a_hint() {
        let subnets =
            |given: &[&str]| json!({"subnets": Vec::from_iter(given.iter().map(|net| json!({"subnet": net})))});
        for (options, input, words) in [
            ("mode=full", json!({}), "add -o mode=multinode"),
            ("cluster_subnet=", json!({}), "-o cluster_subnet=10.90.0.0/16"),
            ("", json!({"name": ""}), "needs a name"),
            ("", json!({"internal": true}), "leave out --internal"),
            ("vlan=4", json!({}), "vlan or vrf"),
            ("", json!({"ipam_options": {"driver": "none"}}), "leave out --ipam-driver"),
            ("", json!({"ipv6_enabled": true}), "needs an IPv6 range"),
            ("cluster_subnet=127.0.0.0/16", json!({}), "not for containers"),
            ("cluster_subnet=10.90.0.0/30", json!({}), "too small"),
            ("cluster_subnet=10.89.128.0/17", json!({}), "used by the cluster of network old"),
            ("advertise=10.90.0.1", json!({}), "inside cluster_subnet"),
            ("", subnets(&["10.91.0.0/24"]), "outside cluster_subnet"),
            ("", subnets(&["10.90.0.0/24", "10.90.1.0/24"]), "give one --subnet"),
        ] {
            let error = created(options, input).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }
}
