//! Adding traps to a seccomp profile, so that it allows nothing that it denied before.
//!
//! The rules end in libseccomp, whose ways shape this file:
//! - A rule with fewer conditions hides one that only adds to them, so an allowing rule is replaced, not joined.
//! - Where a machine has `socketcall`, each rule for a socket call is also added as one for `socketcall`, with the
//!   operation in place of its condition on the first argument.
//! - Two rules with the same conditions and different actions are an error, which would stop the container.

use bypassd_core::policy::{Unsealed, Unsupervised};
use bypassd_core::record::Traps;
use nix::libc;
use serde::{Deserialize, Serialize};

use super::rule::{ALLOW, Condition, LOG, NOTIFY, Rule};
use super::setsockopt::{self, SETSOCKOPT};
use crate::podman::networks::{Rest, nullable};

const SOCKETCALL: &str = "socketcall";
/// The operations of `socketcall`, which count from 1.
#[rustfmt::skip]
const OPERATIONS: [&str; 20] = [
    "socket", "bind", "connect", "listen", "accept", "getsockname", "getpeername", "socketpair", "send", "recv",
    "sendto", "recvfrom", "shutdown", "setsockopt", "getsockopt", "sendmsg", "recvmsg", "accept4", "recvmmsg", "sendmmsg",
];
/// The calls that connect when given `MSG_FASTOPEN`, and which argument holds their flags.
const SENDS: [(&str, u32); 3] = [("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)];
const FASTOPEN: u64 = libc::MSG_FASTOPEN as u64;
/// The calls that take `MSG_WAITALL`, and which argument holds their flags.
const RECEIVES: [(&str, u32); 3] = [("recv", 3), ("recvfrom", 3), ("recvmsg", 2)];
const WAITALL: u64 = libc::MSG_WAITALL as u64;

/// The call that asks for a seccomp listener, and which argument holds its flags.
const SECCOMP: (&str, u32) = ("seccomp", 1);
const NEW_LISTENER: u64 = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
const LANDLOCK: &str = "landlock_restrict_self";
const NEW_RING: &str = "io_uring_setup";

const KILLABLE: &str = "SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV";
/// The kernel refuses this flag beside a listener, and it protects nothing: the `exec` that follows leaves one thread.
const ALL_THREADS: &str = "SECCOMP_FILTER_FLAG_TSYNC";
/// What the runtimes set for a profile that names no flag.
const DEFAULT_FLAG: &str = "SECCOMP_FILTER_FLAG_SPEC_ALLOW";

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Profile {
    default_action: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    default_errno_ret: Option<u32>,
    #[serde(default, deserialize_with = "nullable", skip_serializing_if = "Vec::is_empty")]
    flags: Vec<String>,
    #[serde(default)]
    pub(crate) listener_path: String,
    #[serde(default)]
    pub(crate) listener_metadata: String,
    #[serde(default, deserialize_with = "nullable")]
    syscalls: Vec<Rule>,
    #[serde(flatten)]
    rest: Rest,
}

fn trapped_calls(traps: Traps) -> Vec<&'static str> {
    let mut calls = vec!["connect", "bind", "listen", "getsockname", "epoll_create", "epoll_create1"];
    calls.extend(SENDS.map(|(name, _)| name));
    calls.extend(["accept", "accept4"].into_iter().filter(|_| traps.accept));
    calls.extend(traps.has_peer_name().then_some("getpeername"));
    if traps.stream {
        calls.extend(["splice", "shutdown"].into_iter().chain(RECEIVES.map(|(name, _)| name)));
    }
    calls.extend([SETSOCKOPT, SECCOMP.0].into_iter().filter(|_| traps.seal));
    calls
}

/// For a call that is trapped only with a flag: the argument that holds it, and the flag.
fn flags_argument(call: &str) -> Option<(u32, u64)> {
    let among = |calls: &[(&str, u32)], flag| calls.iter().find(|one| one.0 == call).map(|one| (one.1, flag));
    among(&SENDS, FASTOPEN).or(among(&RECEIVES, WAITALL)).or(among(&[SECCOMP], NEW_LISTENER))
}

/// What a profile does with one call.
enum Treatment {
    Allowed,
    /// Allowed by these rules, each of which has conditions.
    AllowedIf(Vec<Rule>),
    DeniedByDefault,
    DeniedByRule,
}

impl Profile {
    /// Allows everything. A filter kills the programs of an architecture that it does not name.
    pub(crate) fn unconfined() -> Self {
        let architectures: &[&str] = match std::env::consts::ARCH {
            "x86_64" => &["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"],
            "aarch64" => &["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"],
            "s390x" => &["SCMP_ARCH_S390X", "SCMP_ARCH_S390"],
            _ => &[],
        };
        let rest = Rest::from_iter([("architectures".to_owned(), architectures.into())]);
        Self { default_action: ALLOW.into(), rest, ..Self::default() }
    }

    /// Why this profile would let a container undo a seal, whichever calls are trapped.
    pub(crate) fn unsealed(&self) -> Option<Unsealed> {
        let denies_rings =
            matches!(self.treatment(NEW_RING), Some(Treatment::DeniedByDefault | Treatment::DeniedByRule));
        (!denies_rings).then_some(Unsealed::IoUring)
    }

    pub(crate) fn trapping(mut self, traps: Traps) -> Result<Self, Unsupervised> {
        let notifies = |rule: &Rule| rule.action == NOTIFY;
        if !self.listener_path.is_empty() || self.default_action == NOTIFY || self.syscalls.iter().any(notifies) {
            return Err(Unsupervised::OwnListener);
        }
        let mut trapped = trapped_calls(traps);
        let is_allowed =
            |call: &&str| matches!(self.treatment(call), Some(Treatment::Allowed | Treatment::AllowedIf(_)));
        trapped.extend([LANDLOCK].into_iter().chain(traps.accept.then_some(NEW_RING)).filter(is_allowed));
        let rules = self.rewritten(&trapped, traps).filter(|rules| rules.iter().any(notifies));
        self.syscalls = rules.ok_or(Unsupervised::Profile)?;
        self.flags.retain(|flag| flag != KILLABLE && flag != ALL_THREADS);
        if traps.killable {
            let default = self.flags.is_empty().then_some(DEFAULT_FLAG);
            self.flags.extend(default.into_iter().chain([KILLABLE]).map(String::from));
        }
        Ok(self)
    }

    fn rewritten(&self, trapped: &[&str], traps: Traps) -> Option<Vec<Rule>> {
        // These go first, to hide what libseccomp derives from the later rules.
        let mut rules = self.socketcall_rules(trapped)?;
        let mut replaced = Vec::from_iter((!rules.is_empty()).then_some(SOCKETCALL));
        let mut added = Vec::new();
        for &call in trapped {
            let allowing = match self.treatment(call)? {
                Treatment::Allowed => vec![Rule::new(call, ALLOW, Vec::new())],
                Treatment::AllowedIf(rules) => rules,
                Treatment::DeniedByDefault | Treatment::DeniedByRule => continue,
            };
            replaced.push(call);
            added.extend(notifying(call, allowing, traps)?);
        }
        if self.default_action != ALLOW && matches!(self.treatment(SOCKETCALL)?, Treatment::Allowed) {
            for call in OPERATIONS.into_iter().filter(|call| !trapped.contains(call)) {
                let rules = self.kept_hidden(call)?;
                replaced.extend((!rules.is_empty()).then_some(call));
                added.extend(rules);
            }
        }
        rules.extend(self.syscalls.iter().cloned().filter_map(|mut rule| {
            rule.names.retain(|name| !replaced.contains(&name.as_str()));
            (!rule.names.is_empty()).then_some(rule)
        }));
        rules.extend(added);
        Some(rules)
    }

    /// The rules for one call, without those that repeat the default, which the runtimes skip.
    fn rules_for(&self, call: &str) -> Vec<Rule> {
        let errno = |errno: Option<u32>| errno.unwrap_or(libc::EPERM as u32);
        let counts = |rule: &&Rule| {
            rule.names.iter().any(|name| name == call)
                && (rule.action != self.default_action || errno(rule.errno_ret) != errno(self.default_errno_ret))
        };
        self.syscalls.iter().filter(counts).flat_map(|rule| rule.only(call)).collect()
    }

    /// `None` if a trap could cost a denial or a log entry.
    fn treatment(&self, call: &str) -> Option<Treatment> {
        let rules = self.rules_for(call);
        let open = self.default_action == ALLOW;
        let unconditional = rules.iter().any(|rule| !rule.is_conditional());
        let allowing = rules.iter().filter(|rule| rule.allows()).count();
        if rules.iter().any(|rule| rule.action == LOG) || (self.default_action == LOG && !unconditional) {
            return None;
        }
        match (allowing, rules.len() - allowing) {
            (0, 0) if open => Some(Treatment::Allowed),
            (0, 0) => Some(Treatment::DeniedByDefault),
            (0, 1) if unconditional => Some(Treatment::DeniedByRule),
            (_, 0) if unconditional => Some(Treatment::Allowed),
            (_, 0) => Some(Treatment::AllowedIf(rules)),
            _ => None,
        }
    }

    /// One rule for each operation of `socketcall` that needs one. Its flags are in memory, out of a filter's
    /// sight, so those operations are always trapped.
    fn socketcall_rules(&self, trapped: &[&str]) -> Option<Vec<Rule>> {
        let open = self.default_action == ALLOW;
        let (all, listed) = match self.treatment(SOCKETCALL)? {
            Treatment::DeniedByRule => return Some(Vec::new()),
            Treatment::Allowed => (true, Vec::new()),
            Treatment::DeniedByDefault => (false, Vec::new()),
            Treatment::AllowedIf(rules) => (false, rules.iter().map(Rule::first_argument).collect::<Option<_>>()?),
        };
        let mut rules = Vec::new();
        for (number, call) in (1..).zip(OPERATIONS) {
            let allowed = all || listed.contains(&number);
            let action = if trapped.contains(&call) {
                match self.treatment(call)? {
                    Treatment::DeniedByRule => continue,
                    Treatment::Allowed => NOTIFY,
                    _ if allowed => NOTIFY,
                    // What libseccomp derives from these would let a call with the flag past the trap.
                    Treatment::AllowedIf(_) if flags_argument(call).is_some() => return None,
                    _ => continue,
                }
            } else if allowed && !open && self.rules_for(call).iter().all(|rule| rule.allows() || rule.is_conditional())
            {
                ALLOW
            } else {
                continue;
            };
            rules.push(Rule::new(SOCKETCALL, action, vec![Condition::equal(0, number)]));
        }
        Some(rules)
    }

    /// A plain allow of `socketcall` hid what libseccomp derives from a denial of one address family, say. Our rule
    /// for that one operation would clash with it instead, so the denial gains a condition that always holds.
    /// Gives no rules if the call's own can stay as they are.
    fn kept_hidden(&self, call: &str) -> Option<Vec<Rule>> {
        let mut rules = self.rules_for(call);
        if rules.iter().any(|rule| !rule.allows() && !rule.is_conditional()) {
            return (rules.len() == 1).then(Vec::new);
        }
        let mut changed = false;
        for rule in rules.iter_mut().filter(|rule| !rule.allows() && rule.args.iter().all(|only| only.index == 0)) {
            rule.args.push(Condition::always(1));
            changed = true;
        }
        Some(if changed { rules } else { Vec::new() })
    }
}

/// The rules that take the place of those that allow a trapped call.
fn notifying(call: &str, allowing: Vec<Rule>, traps: Traps) -> Option<Vec<Rule>> {
    if call == SETSOCKOPT {
        return allowing.iter().all(|rule| !rule.is_conditional()).then(|| setsockopt::rules(traps));
    }
    let parts = allowing.into_iter().map(|mut rule| match flags_argument(call) {
        Some((index, flag)) => rule.split(index, flag),
        None => {
            rule.action = NOTIFY.into();
            Some(vec![rule])
        }
    });
    Some(parts.collect::<Option<Vec<_>>>()?.concat())
}
