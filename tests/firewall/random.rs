//! With random firewall rules, we must pass no connection that the kernel stops, and stop few that it passes.

use std::collections::{BTreeMap, BTreeSet};

use crate::generator::{Generator, Script};
use crate::namespace::isolated;
use crate::netavark;
use crate::traffic::{Connection, Network, exchange};

/// The share of the connections that the kernel passes which we may count as stopped.
const MAX_NEEDLESS_PERCENT: f64 = 6.0;

/// `RULE_SETS=5000 cargo test --test firewall random -- --nocapture` goes further, and shows the shares.
fn rule_sets() -> u64 {
    std::env::var("RULE_SETS").map_or(150, |count| count.parse().expect("RULE_SETS must be a number"))
}

#[derive(Default)]
struct Counters {
    stopped: usize,
    passed: usize,
    /// The kernel passed these, and we would not have.
    needless: usize,
}

impl Counters {
    fn add(&mut self, connections: &mut [Connection], stops: impl Fn(&Connection) -> bool, what: &str) {
        exchange(connections, |connection| !stops(connection));
        for connection in connections {
            let (ends, inbound, passed) = (connection.ends, connection.inbound, connection.has_passed());
            assert!(
                passed || stops(connection),
                "the kernel stops {ends:?} (inbound: {inbound}), and we do not: {what}"
            );
            self.stopped += usize::from(!passed);
            self.passed += usize::from(passed);
            self.needless += usize::from(passed && stops(connection));
        }
    }
}

fn compare(forwarding: bool) {
    let (mut counters, mut commands) = (BTreeMap::<_, Counters>::new(), BTreeSet::new());
    for seed in 0..rule_sets() {
        let network = Network::new();
        network.podman.nft(netavark::NFTABLES_1);
        let mut open = network.connections(40000);
        exchange(&mut open, |_| true);
        assert!(open.iter().all(Connection::has_passed), "without rules everything passes");

        let (namespace, mut generator) =
            (if forwarding { &network.podman } else { &network.container }, Generator::new(seed, forwarding));
        // `nft` refuses a few, such as a rule that contradicts itself.
        let loads = |script: &Script| namespace.try_run(script.command, &script.text).is_ok();
        let script = (0..20).map(|_| generator.script()).find(loads).expect("no rule set loads");
        commands.insert(script.command);
        let rules = if forwarding { namespace.podman_rules() } else { namespace.container_rules() };
        assert!(rules.filters, "any rule keeps new connections on the bridge:\n{}", script.text);

        let what = |stage| format!("{stage}, seed {seed}, `{}`:\n{}", script.command, script.text);
        open.iter_mut().for_each(Connection::send_again);
        counters.entry("open").or_default().add(&mut open, |one| rules.may_stop_open(one.ends), &what("open"));
        let stops = |one: &Connection| rules.may_stop_new(one.ends, one.inbound);
        counters.entry("new").or_default().add(&mut network.connections(41000), stops, &what("new"));
    }
    assert_eq!(commands.len(), 3, "only {commands:?} could load their rules");
    for (stage, Counters { stopped, passed, needless }) in counters {
        let percent = 100.0 * needless as f64 / passed as f64;
        eprintln!(
            "{stage} connections: the kernel stopped {stopped} and passed {passed}, of which we stop {percent:.1}%"
        );
        assert!(stopped * 10 > passed && passed * 10 > stopped, "these rule sets hardly tell anything");
        assert!(percent <= MAX_NEEDLESS_PERCENT);
    }
}

#[test]
fn in_a_container() {
    isolated(|| compare(false));
}

#[test]
fn in_podmans_namespace() {
    isolated(|| compare(true));
}
