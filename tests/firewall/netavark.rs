//! Netavark's rules are told from a user's by their shape.

use std::net::SocketAddr;

use bypassd_core::nftables::{Event, Owner};
use bypassd_core::policy::Rules;
use bypassd_sys::netlink::Netlink;

use crate::namespace::{Namespace, isolated};

/// What netavark 1.14 makes of two networks, one of them isolated, with published ports and DNS on another port.
pub(crate) const NFTABLES_1: &str = r#"table inet netavark {
  chain NETAVARK-HOSTPORT-SETMARK { meta mark set meta mark | 0x2000; }
  chain nv_0a1b2c3d_10_89_0_0_nm24_dnat {
    ip saddr 10.89.0.0/24 tcp dport 8080 jump NETAVARK-HOSTPORT-SETMARK
    ip saddr 127.0.0.1 ip daddr 192.0.2.1 udp dport 5000-5001 jump NETAVARK-HOSTPORT-SETMARK
    tcp dport 8080 dnat ip to 10.89.0.2:80
    ip daddr 192.0.2.1 udp dport 5000 dnat ip to 10.89.0.2:5000
  }
  chain NETAVARK-HOSTPORT-DNAT {
    ip6 daddr fd00::1 meta l4proto { tcp, udp } th dport 53 dnat ip6 to [fd00::1]:1153
    tcp dport 8080 jump nv_0a1b2c3d_10_89_0_0_nm24_dnat
    ip daddr 192.0.2.1 udp dport 5000-5001 jump nv_0a1b2c3d_10_89_0_0_nm24_dnat
  }
  chain NETAVARK-ISOLATION-2 { oifname "podman2" drop; }
  chain NETAVARK-ISOLATION-3 { oifname "podman1" drop; jump NETAVARK-ISOLATION-2; }
  chain NETAVARK-ISOLATION-1 { iifname "podman2" oifname != "podman2" jump NETAVARK-ISOLATION-3; }
  chain nv_0a1b2c3d_10_89_0_0_nm24 { ip daddr 10.89.0.0/24 accept; ip daddr != 224.0.0.0/4 masquerade; }
  chain nv_0a1b2c3d_fd00--_nm64 { ip6 daddr fd00::/64 accept; ip6 daddr != ::/8 masquerade; }
  chain INPUT {
    type filter hook input priority 0
    ip saddr 10.89.0.0/24 meta l4proto { tcp, udp } th dport 53 accept
  }
  chain FORWARD {
    type filter hook forward priority 0
    ct state invalid drop
    jump NETAVARK-ISOLATION-1
    ip daddr 10.89.0.0/24 ct state established,related accept
    ip saddr 10.89.0.0/24 accept
    ip6 daddr fd00::/64 ct state established,related accept
    ip6 saddr fd00::/64 accept
  }
  chain POSTROUTING {
    type nat hook postrouting priority 100
    meta mark & 0x2000 == 0x2000 masquerade
    ip saddr 10.89.0.0/24 jump nv_0a1b2c3d_10_89_0_0_nm24
    ip6 saddr fd00::/64 jump nv_0a1b2c3d_fd00--_nm64
  }
  chain PREROUTING { type nat hook prerouting priority -100; fib daddr type local jump NETAVARK-HOSTPORT-DNAT; }
  chain OUTPUT { type nat hook output priority -100; fib daddr type local jump NETAVARK-HOSTPORT-DNAT; }
}"#;

/// What netavark 2 adds: source NAT for `outbound_addr4` and `outbound_addr6`, and a mark on published connections.
const NFTABLES_2: &str = "table inet netavark {
  chain nv_4e5f6a7b_10_89_1_0_nm24 { ip daddr != 224.0.0.0/4 snat ip to 192.0.2.1; }
  chain nv_4e5f6a7b_fd01--_nm64 { ip6 daddr != ff00::/8 snat ip6 to 2001:db8:ffff::1; }
  chain nv_0a1b2c3d_10_89_0_0_nm24_dnat { tcp dport 8081 ct mark set meta mark | 0x1000 dnat ip to 10.89.0.2:81; }
  chain FORWARD { ct mark & 0x1000 == 0x1000 accept; }
  chain POSTROUTING { ip saddr 10.89.1.0/24 jump nv_4e5f6a7b_10_89_1_0_nm24; }
}";

/// The same as [`NFTABLES_1`], from the iptables driver.
const IPTABLES: &str = r#"*filter
:NETAVARK_FORWARD - [0:0]
:NETAVARK_INPUT - [0:0]
:NETAVARK_ISOLATION_1 - [0:0]
:NETAVARK_ISOLATION_2 - [0:0]
:NETAVARK_ISOLATION_3 - [0:0]
-A INPUT -m comment --comment "netavark firewall rules" -j NETAVARK_INPUT
-A FORWARD -j NETAVARK_ISOLATION_1
-A FORWARD -m comment --comment "netavark firewall rules" -j NETAVARK_FORWARD
-A NETAVARK_INPUT -p udp -s SUBNET --dport 53 -j ACCEPT
-A NETAVARK_INPUT -p tcp -s SUBNET --dport 53 -j ACCEPT
-A NETAVARK_FORWARD -m conntrack --ctstate INVALID -j DROP
-A NETAVARK_FORWARD -d SUBNET -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A NETAVARK_FORWARD -s SUBNET -j ACCEPT
-A NETAVARK_ISOLATION_1 -i podman2 ! -o podman2 -j NETAVARK_ISOLATION_3
-A NETAVARK_ISOLATION_2 -o podman2 -j DROP
-A NETAVARK_ISOLATION_3 -o podman1 -j DROP
-A NETAVARK_ISOLATION_3 -j NETAVARK_ISOLATION_2
COMMIT
*nat
:NETAVARK-1D8721804F16F - [0:0]
:NETAVARK-DN-1D8721804F16F - [0:0]
:NETAVARK-HOSTPORT-DNAT - [0:0]
:NETAVARK-HOSTPORT-MASQ - [0:0]
:NETAVARK-HOSTPORT-SETMARK - [0:0]
-A PREROUTING -j NETAVARK-HOSTPORT-DNAT -m addrtype --dst-type LOCAL
-A OUTPUT -j NETAVARK-HOSTPORT-DNAT -m addrtype --dst-type LOCAL
-A POSTROUTING -j NETAVARK-HOSTPORT-MASQ
-A POSTROUTING -s SUBNET -j NETAVARK-1D8721804F16F
-A NETAVARK-1D8721804F16F -d SUBNET -j ACCEPT
-A NETAVARK-1D8721804F16F ! -d MULTICAST -j MASQUERADE
-A NETAVARK-HOSTPORT-SETMARK -j MARK --set-xmark 0x2000/0x2000
-A NETAVARK-HOSTPORT-MASQ -j MASQUERADE -m comment --comment "netavark portfw masq mark" -m mark --mark 0x2000/0x2000
-A NETAVARK-HOSTPORT-DNAT -j DNAT -d LOCALHOST -p udp --dport 53 --to-destination TARGET:1153
-A NETAVARK-HOSTPORT-DNAT -j NETAVARK-DN-1D8721804F16F -p tcp --dport 8080:8081 -m comment --comment "dnat name: a"
-A NETAVARK-DN-1D8721804F16F -j NETAVARK-HOSTPORT-SETMARK -s SUBNET -p tcp --dport 8080:8081
-A NETAVARK-DN-1D8721804F16F -j NETAVARK-HOSTPORT-SETMARK -s LOCALHOST -p udp --dport 5000 -d LOCALHOST
-A NETAVARK-DN-1D8721804F16F -j DNAT -p tcp --to-destination TARGET:80-81/8080 --destination-port 8080:8081
COMMIT
"#;

fn with_nftables() -> Namespace {
    let namespace = Namespace::new();
    namespace.nft(NFTABLES_1);
    namespace
}

fn with_iptables() -> Namespace {
    let namespace = Namespace::new();
    for (command, values) in [
        ("iptables-nft-restore", ["10.89.0.0/24", "224.0.0.0/4", "127.0.0.1", "10.89.0.2"]),
        ("ip6tables-nft-restore", ["fd00::/64", "ff00::/8", "::1", "[fd00::2]"]),
    ] {
        let words = ["SUBNET", "MULTICAST", "LOCALHOST", "TARGET"].into_iter().zip(values);
        namespace.run(command, &words.fold(IPTABLES.to_owned(), |text, (word, value)| text.replace(word, value)));
    }
    namespace
}

fn ends() -> [SocketAddr; 2] {
    ["10.89.0.2:40000", "198.18.0.2:443"].map(|end| end.parse().unwrap())
}

#[test]
fn its_own_rules_do_not_count() {
    isolated(|| {
        let newer = with_nftables();
        newer.nft(NFTABLES_2);
        for namespace in [with_nftables(), newer, with_iptables()] {
            assert_eq!(namespace.podman_rules(), Rules::default());
            assert!(namespace.container_rules().filters, "in a container they are rules like any other");
        }
    });
}

#[test]
fn only_a_users_change_is_announced_as_one_that_needs_a_dump() {
    isolated(|| {
        let namespace = Namespace::new();
        let events =
            namespace.enter(|| Netlink::subscribe(libc::NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])).unwrap();
        for (script, needs_dump) in [
            (NFTABLES_1, false),
            (NFTABLES_2, false),
            ("flush chain inet netavark NETAVARK-HOSTPORT-DNAT", false),
            ("insert rule inet netavark FORWARD counter", true),
            ("chain inet netavark FORWARD { policy drop; }", true),
        ] {
            namespace.nft(script);
            let mut seen = Vec::new();
            let lost = events.drain(|kind, body| {
                seen.push(Event::parse(kind, body, &mut Owner::Podman(&mut |name| name.starts_with("podman"))));
                false
            });
            assert!(!lost && matches!(seen.last(), Some(Event::Committed(_))), "{script}: {seen:?}");
            assert_eq!(seen.contains(&Event::Unknown), needs_dump, "{script}");
        }
    });
}

/// Whether new connections stay on the bridge, whether the kernel may stop them, and whether it may stop open ones.
fn effect(namespace: &Namespace) -> [bool; 3] {
    let rules = namespace.podman_rules();
    [rules.filters, rules.may_stop_new(ends(), false), rules.may_stop_open(ends())]
}

#[test]
fn a_users_rule_in_its_chains_counts() {
    isolated(|| {
        for (rule, new, open) in [
            ("FORWARD ct state new ip daddr 198.18.0.2 drop", true, false),
            ("FORWARD ct state new,invalid drop", true, false),
            ("FORWARD ct state != invalid drop", true, true),
            ("FORWARD counter", false, false),
            ("FORWARD ip daddr 198.18.0.3 drop", false, false),
            ("FORWARD ip saddr 198.18.0.2 jump NETAVARK-ISOLATION-3", true, true),
            ("NETAVARK-ISOLATION-1 ip daddr 198.18.0.2 drop", true, true),
            ("NETAVARK-ISOLATION-1 oifname podman1 drop", true, true),
            ("NETAVARK-ISOLATION-1 iifname tap0 oifname != tap0 jump NETAVARK-ISOLATION-3", true, true),
            ("NETAVARK-ISOLATION-2 oifname tap0 drop", true, true),
            ("NETAVARK-ISOLATION-2 oifname \"podman*\" drop", true, true),
            ("PREROUTING jump NETAVARK-HOSTPORT-DNAT", true, false),
            ("PREROUTING tcp dport 443 dnat ip to 10.89.0.9", true, false),
            ("nv_0a1b2c3d_10_89_0_0_nm24 ip daddr 198.18.0.2 drop", true, false),
            ("nv_0a1b2c3d_10_89_0_0_nm24 ip daddr 198.18.0.2 snat ip to 192.0.2.7", true, false),
        ] {
            let namespace = with_nftables();
            namespace.nft(&format!("insert rule inet netavark {rule}"));
            assert_eq!(effect(&namespace), [true, new, open], "{rule}");
        }
        for (rule, new, open) in [
            ("NETAVARK_FORWARD -m conntrack --ctstate NEW -d 198.18.0.2 -j DROP", true, false),
            ("NETAVARK_FORWARD -p icmp -j DROP", false, false),
            ("NETAVARK_ISOLATION_1 -d 198.18.0.2 -j DROP", true, true),
            ("NETAVARK_ISOLATION_2 -o tap0 -j DROP", true, true),
        ] {
            let namespace = with_iptables();
            namespace.run("iptables-nft-restore --noflush", &format!("*filter\n-I {rule}\nCOMMIT\n"));
            assert_eq!(effect(&namespace), [true, new, open], "{rule}");
        }
    });
}
