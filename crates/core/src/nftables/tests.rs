//! Made-up rulesets for the tests of [`crate::policy`]. The reader is tested against the kernel, in `tests/firewall`.

use std::net::Ipv4Addr;
use std::sync::Arc;

use super::rule::{Action, Condition, Field, Operand, Rule, Verdict, aligned};
use super::ruleset::{Hook, Ruleset};
use crate::policy::Rules;

/// A container's rules that drop what it sends from or to `port`, to any address or only to `destination`.
pub(crate) fn dropping(port: u16, destination: Option<Ipv4Addr>) -> Rules {
    let equals = |field, value: &[u8]| Condition::equals(Operand::new(field, value.len()), aligned(value), false);
    let rule = |offset| {
        let mut conditions = vec![equals(Field::Transport(offset), &port.to_be_bytes())];
        conditions.extend(destination.map(|address| equals(Field::Network(16), &address.octets())));
        Rule { conditions, effects: Vec::new(), action: Action::Verdict(Verdict::Stop) }
    };
    let (family, number) = (libc::NFPROTO_INET, libc::NF_INET_LOCAL_OUT);
    let hook = Hook { chain: 0, family, number, priority: 0, nat: false, drops_by_default: false };
    let ruleset = Ruleset { hooks: vec![hook], chains: vec![vec![rule(0), rule(2)]], ..Ruleset::default() };
    Rules { filters: true, nftables: Some(Arc::new(ruleset)), ..Rules::default() }
}
