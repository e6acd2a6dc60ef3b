//! Whatever Podman and netavark send, the plugin and the hook answer without a panic and lose nothing.

use std::path::Path;

use bypassd_core::record::Traps;
use bypassd_ipc::containers_conf::{File, Files};
use bypassd_plugin::driver::{self, Host, Job, options};
use bypassd_plugin::hook::Spec;
use bypassd_plugin::podman::conf::Conf;
use bypassd_plugin::podman::database::Container;
use ipnet::IpNet;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

fn network() -> Value {
    json!({
        "name": "fast", "id": "n1", "driver": "bypass", "network_interface": "br0", "ipv6_enabled": true,
        "subnets": [{"subnet": "10.9.0.0/24", "gateway": "10.9.0.1"}], "ipam_options": {"driver": "host-local"},
        "options": {"mode": "egress", "exclude": "192.0.2.0/24", "mtu": "1500"},
        "labels": {"a": "b", "io.bypassd.local": "pair", "io.bypassd.dns": "on", "com.docker.compose.network": "x"},
    })
}

fn job() -> Value {
    json!({
        "container_id": "c1", "container_name": "web", "port_mappings": [{"protocol": "tcp"}],
        "network": network(), "network_options": {"interface_name": "eth0"},
    })
}

fn spec() -> Value {
    let conditional = json!({"names": ["sendto"], "action": "SCMP_ACT_ALLOW", "args": [{"index": 3, "value": 1, "op": "SCMP_CMP_EQ"}]});
    let rules = json!([{"names": ["connect", "socketcall"], "action": "SCMP_ACT_ALLOW"}, conditional]);
    json!({
        "annotations": {"io.bypassd.mode": "full"}, "process": {"capabilities": {"bounding": ["CAP_NET_ADMIN"]}},
        "linux": {"namespaces": [{"type": "network", "path": "/n"}], "seccomp": {"defaultAction": "SCMP_ACT_ERRNO", "syscalls": rules}},
    })
}

fn any_json() -> impl Strategy<Value = Value> {
    let text = prop::collection::vec(any::<char>(), 0..8).prop_map(String::from_iter);
    let known = select(&["", "off", "unmanaged", "0.0.0.0/0", "::/0", "fd00::/64", "dhcp", "SCMP_ACT_ALLOW"][..]);
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        text.clone().prop_map(Value::from),
        known.prop_map(Value::from),
    ];
    leaf.prop_recursive(2, 8, 3, move |inner| {
        let fields = prop::collection::vec((text.clone(), inner.clone()), 0..3);
        prop_oneof![prop::collection::vec(inner, 0..3).prop_map(Value::from), fields.prop_map(Value::from_iter)]
    })
}

fn pointers(value: &Value, here: &str) -> Vec<String> {
    let below: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(name, field)| (name.clone(), field)).collect(),
        Value::Array(items) => items.iter().enumerate().map(|(at, item)| (at.to_string(), item)).collect(),
        _ => Vec::new(),
    };
    below.iter().flat_map(|(step, value)| pointers(value, &format!("{here}/{step}"))).chain([here.into()]).collect()
}

/// A good document with up to two parts replaced, and now and then cut short.
fn damaged(good: Value) -> impl Strategy<Value = Vec<u8>> {
    let places = select(pointers(&good, ""));
    let damage = (prop::collection::vec((places, any_json()), 0..3), prop::option::weighted(0.1, any::<Index>()));
    damage.prop_map(move |(changes, cut)| {
        let mut document = good.clone();
        for (position, value) in changes {
            document.pointer_mut(&position).into_iter().for_each(|part| *part = value.clone());
        }
        let mut bytes = document.to_string().into_bytes();
        bytes.truncate(cut.map_or(bytes.len(), |cut| cut.index(bytes.len())));
        bytes
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn what_create_accepts_keeps_its_identity_and_can_be_set_up(input in damaged(network())) {
        if let Ok(created) = driver::create(&input, &Host::default()) {
            let given: Value = serde_json::from_slice(&input).unwrap();
            let output = serde_json::to_value(&created).unwrap();
            for field in ["name", "id", "driver", "labels"].into_iter().filter(|field| given.get(field).is_some()) {
                prop_assert_eq!(&output[field], &given[field]);
            }
            prop_assert!(options::network(&created).is_ok());
            prop_assert_eq!(driver::create(output.to_string().as_bytes(), &Host::default()).unwrap(), created);
        }
    }

    #[test]
    fn a_chosen_subnet_overlaps_nothing_on_the_host(taken in prop::collection::vec((88..100_u8, any::<u8>(), 14..=32_u8), 0..12)) {
        let taken = taken.iter().map(|&(second, third, length)| IpNet::new_assert([10, second, third, 0].into(), length));
        let host = Host { subnets: taken.clone().map(|subnet| (subnet, "eth0".into())).collect(), ..Host::default() };
        let chosen = driver::create(b"{}", &host).unwrap().subnets[0].subnet;
        for other in taken {
            prop_assert!(chosen.broadcast() < other.network() || other.broadcast() < chosen.network());
        }
    }

    #[test]
    fn a_job_always_reaches_the_bridge_driver_and_never_us_again(input in damaged(job()), status in any_json()) {
        if let Ok(job) = Job::parse(&input) {
            prop_assert_eq!(&job.for_bridge(&[])["network_info"][&job.network.name]["driver"], "bridge");
            let attach = job.for_daemon(options::network(&job.network).unwrap_or_default(), Path::new("/n"), &status);
            prop_assert_eq!(attach.owner, job.container_id);
        }
    }

    #[test]
    fn the_hook_changes_nothing_but_the_profile(input in damaged(spec())) {
        if let Some(spec) = Spec::parse(&input) {
            let _ = (spec.network_namespace(), spec.mode(), spec.handler(), spec.net_admin());
            if spec.obstacle().is_none() {
                let output = spec.supervised(Traps::default(), Path::new("/s"), "c1").unwrap();
                let [mut before, after] = [input, output].map(|json| serde_json::from_slice::<Value>(&json).unwrap());
                before["linux"]["seccomp"] = after["linux"]["seccomp"].clone();
                prop_assert_eq!(before, after);
            }
        }
    }

    #[test]
    fn a_stored_container_has_networks_only_in_bridge_mode(
        input in damaged(json!({"networkMode": "bridge", "newNetworks": {"a": {}}, "dnsServer": ["::1"]})),
    ) {
        if Container::parse(&input).is_some_and(|container| !container.networks().is_empty()) {
            prop_assert!(String::from_utf8(input).unwrap().contains("bridge"));
        }
    }

    #[test]
    fn any_pool_gives_a_subnet_of_its_own_or_an_error(base in any::<[u8; 4]>(), length in 16..=32_u8, size in 0..40_u8) {
        let pool = IpNet::new_assert(base.into(), length);
        let text = format!("network.default_subnet_pools = [{{base = '{pool}', size = {size}}}]");
        let conf = Conf::new(Files(vec![File::parse("", &text).unwrap()]));
        if let Ok(created) = driver::create(b"{}", &Host { conf, ..Host::default() }) {
            let chosen = created.subnets[0].subnet;
            prop_assert!(pool.contains(&chosen) && chosen.prefix_len() == size);
        }
    }
}
