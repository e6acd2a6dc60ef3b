//! Firewall cases that the random rule sets do not reach: rules that we cannot evaluate, and the reader's size limits.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use bypassd_core::nftables::{Dumps, EVERY_FAMILY, Owner};
use bypassd_core::policy::Rules;

use crate::namespace::{Namespace, isolated};

fn ends(own_port: u16) -> [SocketAddr; 2] {
    [([10, 89, 0, 2], own_port).into(), ([198, 18, 0, 2], 443).into()]
}

fn table(declarations: &str, hook: &str, rules: &str) -> Namespace {
    let (namespace, kind) = (Namespace::new(), if rules.contains(" to ") { "nat" } else { "filter" });
    namespace.nft(&format!(
        "table inet t {{\n{declarations}\nchain base {{ type {kind} hook {hook} priority 0\n{rules}\n}}\n}}"
    ));
    namespace
}

fn read(declarations: &str, hook: &str, rules: &str) -> Rules {
    table(declarations, hook, rules).container_rules()
}

#[test]
fn a_drop_of_new_clients_spares_open_and_outbound_connections() {
    isolated(|| {
        for rules in ["ct state new drop", "policy drop; ct state established,related accept"] {
            let rules = read("", "input", rules);
            assert!(rules.may_stop_new(ends(80), true) && rules.may_stop(ends(80)));
            assert!(!rules.may_stop_open(ends(80)) && !rules.may_stop_new(ends(80), false));
        }
    });
}

#[test]
fn a_port_that_is_not_chosen_yet_is_an_ephemeral_one() {
    isolated(|| {
        assert!(read("", "output", "tcp sport 32768-60999 drop").may_stop(ends(0)));
        assert!(!read("", "input", "tcp dport { 0-1023, 50051 } drop").may_stop(ends(0)));
    });
}

#[test]
fn what_we_cannot_follow_counts_as_a_stop() {
    isolated(|| {
        let set = "set s { type ipv4_addr; flags dynamic; }";
        let untracked = "chain raw { type filter hook output priority -300; notrack; }";
        for (declarations, rules, stops) in [
            (set, "ip daddr @s drop", false),
            (set, "tcp dport 23 add @s { ip daddr }; ip daddr @s drop", true),
            ("set s { type ipv4_addr; elements = { * }; }", "ip daddr @s drop", true),
            ("", "ct state untracked drop", false),
            (untracked, "ct state untracked drop", true),
            ("", "accept; drop", false),
            ("", "limit rate 1/second accept; drop", true),
            ("", "oifname vmap { lo : accept, eth0 : continue }", false),
            ("", "oifname vmap { lo : accept, eth0 : drop }", true),
        ] {
            assert_eq!(read(declarations, "output", rules).may_stop_open(ends(40000)), stops, "{rules}");
        }
    });
}

#[test]
fn only_a_translation_of_tcp_diverts() {
    isolated(|| {
        assert!(read("", "output", "tcp dport 80 redirect to 15001").diverts);
        assert!(read("", "postrouting", "snat ip to 10.89.0.9").diverts);
        assert!(!read("", "output", "udp dport 53 redirect to 15053").diverts);
    });
}

#[test]
fn a_ban_ends_when_its_element_expires() {
    isolated(|| {
        let namespace = table("set banned { type ipv4_addr; flags timeout; }", "input", "ip saddr @banned drop");
        let read = || namespace.open().read(Owner::Container).unwrap();
        namespace.nft("add element inet t banned { 198.18.0.2 timeout 1h }");
        let long = read();
        assert!(long.is_current(Instant::now()) && long.rules.may_stop(ends(80)));
        namespace.nft("flush set inet t banned; add element inet t banned { 198.18.0.2 timeout 200ms }");
        let (short, deadline) = (read(), Instant::now() + Duration::from_secs(20));
        while (short.is_current(Instant::now()) && short.rules.may_stop(ends(80))) || read().rules.may_stop(ends(80)) {
            assert!(Instant::now() < deadline, "the ban stays");
            std::thread::sleep(Duration::from_millis(20));
        }
    });
}

/// Outside the first user namespace, `nft` can send only some 200 KiB at once.
fn in_batches(namespace: &Namespace, items: std::ops::Range<u32>, size: usize, batch: impl Fn(&[Ipv4Addr]) -> String) {
    let addresses: Vec<_> = items.map(|number| Ipv4Addr::from(0x6440_0000 + number)).collect();
    addresses.chunks(size).for_each(|chunk| namespace.nft(&batch(chunk)));
}

#[test]
fn a_huge_set_is_not_read_and_may_hold_anybody() {
    isolated(|| {
        let namespace = table("set banned { type ipv4_addr; }", "input", "tcp dport { 80, 81 } ip saddr @banned drop");
        let add = |addresses: &[Ipv4Addr]| {
            let elements: String = addresses.iter().map(|address| format!("{address},")).collect();
            format!("add element inet t banned {{ {elements} }}")
        };
        in_batches(&namespace, 0..32_000, 4000, add);
        assert!(!namespace.container_rules().may_stop_open(ends(80)));
        in_batches(&namespace, 32_000..40_000, 4000, add);
        let mut nftables = namespace.open();
        let rules = nftables.read(Owner::Container).unwrap().rules;
        assert!(nftables.needs_reopening() && rules.may_stop_open(ends(80)) && !rules.may_stop_open(ends(22)));
    });
}

#[test]
fn a_set_that_the_kernel_refuses_to_list_is_not_taken_as_empty() {
    isolated(|| {
        // The request names no table.
        let mut nftables = Namespace::new().open();
        let dumped = nftables.dump(libc::NFT_MSG_GETSETELEM, &EVERY_FAMILY, &mut |_| ControlFlow::Continue(()));
        assert_eq!(dumped.unwrap_err().raw_os_error(), Some(libc::EINVAL));
    });
}

#[test]
fn too_many_rules_stop_everything() {
    isolated(|| {
        let namespace = table("", "input", "");
        let add = |addresses: &[Ipv4Addr]| {
            let rule = |address| format!("add rule inet t base ip saddr {address} {}drop\n", "counter ".repeat(29));
            addresses.iter().map(rule).collect()
        };
        in_batches(&namespace, 0..1000, 100, add);
        assert!(!namespace.container_rules().may_stop_open(ends(80)));
        in_batches(&namespace, 1000..1100, 100, add);
        assert!(namespace.container_rules().may_stop_open(ends(80)));
    });
}

#[test]
fn jumps_that_multiply_stop_everything() {
    isolated(|| {
        for (depth, stops) in [(3, false), (6, true)] {
            let chain = |level: usize| format!("chain c{level} {{ {} }}\n", format!("jump c{}; ", level + 1).repeat(8));
            let chains = format!("chain c{depth} {{ }}\n") + &(0..depth).rev().map(chain).collect::<String>();
            assert_eq!(read(&chains, "input", "jump c0").may_stop_open(ends(80)), stops);
        }
    });
}
