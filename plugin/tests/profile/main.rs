//! Compares the seccomp profiles that the hook writes with their originals, as the filters that libseccomp compiles.

mod filter;

use std::path::Path;

use bypassd_core::policy::{GUARDED_OPTIONS, Unsealed, Unsupervised};
use bypassd_core::record::Traps;
use bypassd_plugin::hook::Spec;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use filter::{ALLOW, Filter, LOG, NOTIFY, X86, X86_64};

const FASTOPEN: u32 = 0x2000_0000;
const WAITALL: u32 = 0x100;
const SOCKETCALL: u32 = 102;
const EVERY_TRAP: Traps =
    Traps { accept: true, killable: false, stream: true, seal: false, direct: false, peer_name: false };

/// Each call's name, its numbers on x86-64 and on x86, and its `socketcall` operation. 0 stands for none.
const CALLS: [(&str, u32, u32, u32); 20] = [
    ("socket", 41, 359, 1),
    ("bind", 49, 361, 2),
    ("connect", 42, 362, 3),
    ("listen", 50, 363, 4),
    ("accept", 43, 0, 5),
    ("getsockname", 51, 367, 6),
    ("getpeername", 52, 368, 7),
    ("sendto", 44, 369, 11),
    ("recv", 0, 0, 10),
    ("recvfrom", 45, 371, 12),
    ("shutdown", 48, 373, 13),
    ("splice", 275, 313, 0),
    ("setsockopt", 54, 366, 14),
    ("sendmsg", 46, 370, 16),
    ("recvmsg", 47, 372, 17),
    ("accept4", 288, 364, 18),
    ("sendmmsg", 307, 345, 20),
    ("epoll_create", 213, 254, 0),
    ("epoll_create1", 291, 329, 0),
    ("close", 3, 6, 0),
];

fn is_trapped(call: &str, args: [u32; 4], traps: Traps) -> bool {
    match call {
        "connect" | "bind" | "listen" | "getsockname" | "epoll_create" | "epoll_create1" => true,
        "accept" | "accept4" | "getpeername" => traps.accept,
        "sendto" | "sendmmsg" => args[3] & FASTOPEN != 0,
        "sendmsg" => args[2] & FASTOPEN != 0,
        "splice" | "shutdown" => traps.stream,
        "recv" | "recvfrom" => traps.stream && args[3] & WAITALL != 0,
        "recvmsg" => traps.stream && args[2] & WAITALL != 0,
        _ => false,
    }
}

fn rewrite(profile: &Value, traps: Traps) -> Result<Value, Unsupervised> {
    let spec = Spec::parse(json!({"linux": {"seccomp": profile}}).to_string().as_bytes()).unwrap();
    spec.obstacle().map_or(Ok(()), Err)?;
    if traps.stream && !spec.takes_stream_traps() {
        return Err(Unsupervised::Profile);
    }
    let output = spec.supervised(traps, Path::new("/socket"), "owner").expect("there was no obstacle");
    Ok(serde_json::from_slice::<Value>(&output).unwrap()["linux"]["seccomp"].take())
}

/// Direct calls keep their action, unless they were allowed and are to be trapped. `socketcall` may get stricter.
fn compare(old: &Filter, new: &Value, traps: Traps, samples: &[[u32; 4]]) {
    let filter = Filter::compile(new).unwrap_or_else(|| panic!("libseccomp refuses {new}"));
    for (&(call, on_64, on_32, operation), &args) in
        CALLS.iter().flat_map(|call| samples.iter().map(move |args| (call, args)))
    {
        for (arch, number) in [(X86_64, on_64), (X86, on_32)].into_iter().filter(|&(_, number)| number != 0) {
            let (before, after) = (old.run(arch, number, args), filter.run(arch, number, args));
            let wanted = if before.action == ALLOW && is_trapped(call, args, traps) { NOTIFY } else { before.action };
            assert_eq!(after.action, wanted, "{call}{args:x?} on {arch:#x} under {new}");
            let cached = before.action == ALLOW && before.constant && !is_trapped(call, [FASTOPEN | WAITALL; 4], traps);
            assert!(!cached || after.constant, "{call} left the kernel's cache under {new}");
        }
        if operation != 0 {
            let args = [operation, args[1], args[2], args[3]];
            let (before, after) = (old.run(X86, SOCKETCALL, args).action, filter.run(X86, SOCKETCALL, args).action);
            let forbidden = if is_trapped(call, [FASTOPEN | WAITALL; 4], traps) { ALLOW } else { NOTIFY };
            let gained = [ALLOW, NOTIFY, LOG].contains(&after) && before != ALLOW && before != after;
            assert!(after != forbidden && !gained, "socketcall{args:x?}: {before:#x} to {after:#x} under {new}");
        }
    }
}

fn rule(names: &[&str], action: &str, args: &[(u32, &str, u32)]) -> Value {
    let condition = |&(index, op, value): &(u32, &str, u32)| json!({"index": index, "op": format!("SCMP_CMP_{op}"), "value": value});
    json!({"names": names, "action": format!("SCMP_ACT_{action}"), "args": Value::from_iter(args.iter().map(condition))})
}

fn profile(default: &str, rules: Vec<Value>) -> Value {
    let errno = (default == "ERRNO").then_some(38);
    json!({"defaultAction": format!("SCMP_ACT_{default}"), "defaultErrnoRet": errno, "syscalls": rules})
}

fn names_without(left_out: &[&str]) -> Vec<&'static str> {
    CALLS.iter().map(|call| call.0).chain(["socketcall"]).filter(|name| !left_out.contains(name)).collect()
}

/// Podman's default in outline: all is allowed but vsock and the audit netlink family.
fn usual() -> Value {
    let rules = vec![
        rule(&names_without(&["socket"]), "ALLOW", &[]),
        rule(&["socket"], "ERRNO", &[(0, "EQ", 40)]),
        rule(&["socket"], "ERRNO", &[(0, "EQ", 16), (2, "EQ", 9)]),
        rule(&["socket"], "ALLOW", &[(0, "EQ", 16), (2, "NE", 9)]),
        rule(&["socket"], "ALLOW", &[(0, "NE", 16)]),
    ];
    profile("ERRNO", rules)
}

const SAMPLES: [[u32; 4]; 7] = [
    [0; 4],
    [16, 3, 9, 0],
    [16, 3, 0, 1],
    [40, 1, 0, 0],
    [2, 1, FASTOPEN, 0],
    [3, 1, 1, FASTOPEN | 1],
    [3, 1, WAITALL, WAITALL],
];

#[test]
fn the_usual_profile_and_none_at_all_trap_exactly_the_intended_calls() {
    for traps in [Traps::default(), EVERY_TRAP] {
        for (given, meant) in [(usual(), usual()), (Value::Null, profile("ALLOW", Vec::new()))] {
            let new = rewrite(&given, traps).unwrap();
            compare(&Filter::compile(&meant).unwrap(), &new, traps, &SAMPLES);
            let filter = Filter::compile(&new).unwrap();
            let with = |action| {
                Vec::from_iter((1..=20).filter(|&op| filter.run(X86, SOCKETCALL, [op, 0, 9, 0]).action == action))
            };
            let trapped: &[u32] = if traps.accept {
                &[2, 3, 4, 5, 6, 7, 10, 11, 12, 13, 16, 17, 18, 20]
            } else {
                &[2, 3, 4, 6, 11, 16, 20]
            };
            assert_eq!((with(NOTIFY), with(ALLOW).len()), (trapped.to_vec(), 20 - trapped.len()));
        }
    }
}

#[test]
fn a_denied_call_stays_denied_and_a_conditional_one_keeps_its_conditions() {
    let rules = vec![
        rule(&names_without(&["bind", "listen", "connect", "sendto"]), "ALLOW", &[]),
        rule(&["listen"], "KILL", &[]),
        rule(&["connect"], "ALLOW", &[(0, "EQ", 3), (0, "EQ", 16)]),
        rule(&["sendto"], "ALLOW", &[(3, "MASKED_EQ", 1)]),
    ];
    let old = profile("ERRNO", rules);
    compare(&Filter::compile(&old).unwrap(), &rewrite(&old, EVERY_TRAP).unwrap(), EVERY_TRAP, &SAMPLES);
}

#[test]
fn a_profile_that_would_lose_something_is_an_obstacle() {
    let mut listening = usual();
    listening["listenerPath"] = "/theirs".into();
    for (old, obstacle) in [
        (listening, Unsupervised::OwnListener),
        (profile("ALLOW", vec![rule(&["mkdir"], "NOTIFY", &[])]), Unsupervised::OwnListener),
        (profile("ALLOW", vec![rule(&["connect"], "ERRNO", &[(2, "EQ", 28)])]), Unsupervised::Profile),
        (profile("ALLOW", vec![rule(&["connect"], "LOG", &[])]), Unsupervised::Profile),
        (profile("LOG", Vec::new()), Unsupervised::Profile),
        (profile("ERRNO", vec![rule(&["close"], "ALLOW", &[])]), Unsupervised::Profile),
        (json!({"syscalls": 7}), Unsupervised::Profile),
    ] {
        assert_eq!(rewrite(&old, EVERY_TRAP), Err(obstacle), "{old}");
    }
}

#[test]
fn flags_that_do_not_go_with_our_listener_are_dropped() {
    let mut old = usual();
    old["flags"] =
        ["LOG", "WAIT_KILLABLE_RECV", "TSYNC"].map(|flag| format!("SECCOMP_FILTER_FLAG_{flag}")).to_vec().into();
    assert_eq!(rewrite(&old, EVERY_TRAP).unwrap()["flags"], json!(["SECCOMP_FILTER_FLAG_LOG"]));
    let killable = Traps { killable: true, ..Traps::default() };
    assert_eq!(rewrite(&old, killable).unwrap()["flags"], json!(old["flags"].as_array().unwrap()[..2]));
}

#[test]
fn the_seal_traps_its_options_in_every_spelling_and_no_other_in_use() {
    let mut old = usual();
    old["syscalls"].as_array_mut().unwrap().push(rule(&["seccomp", "landlock_restrict_self"], "ALLOW", &[]));
    let filter = Filter::compile(&rewrite(&old, Traps { seal: true, ..EVERY_TRAP }).unwrap()).unwrap();
    for (level, name) in (0..600).flat_map(|level| (0..300).map(move |name| (level, name))) {
        let is_guarded = GUARDED_OPTIONS.contains(&(level, name));
        let is_unusual = level >= 512 || (name >= 256 && GUARDED_OPTIONS.iter().any(|option| option.0 == level));
        let (args, wanted) = ([3, level as u32, name as u32, 0], if is_guarded || is_unusual { NOTIFY } else { ALLOW });
        assert_eq!(
            [(X86_64, 54), (X86, 366)].map(|(arch, call)| filter.run(arch, call, args).action),
            [wanted; 2],
            "{args:?}"
        );
        for high in [[0, 1, 0, 0], [0, 0, 1, 0], [0, u32::MAX, 1 << 31, 0]].into_iter().filter(|_| is_guarded) {
            assert_eq!(filter.run_wide(X86_64, 54, args, high).action, NOTIFY, "{args:?} under {high:?}");
        }
        assert_eq!(filter.run(X86, SOCKETCALL, [14, args[1], args[2], 0]).action, NOTIFY);
    }
    let (seccomp, landlock) = (317, 446);
    assert_eq!([0, 8].map(|flags| filter.run(X86_64, seccomp, [1, flags, 1, 0]).action), [ALLOW, NOTIFY]);
    assert_eq!(filter.run(X86_64, landlock, [0; 4]).action, NOTIFY);
}

#[test]
fn io_uring_and_conditions_on_setsockopt_rule_the_seal_out() {
    let unsealed =
        |profile: Value| Spec::parse(json!({"linux": {"seccomp": profile}}).to_string().as_bytes()).unwrap().unsealed();
    let with = |extra| profile("ERRNO", vec![rule(&names_without(&["setsockopt"]), "ALLOW", &[]), extra]);
    assert_eq!(unsealed(usual()), None);
    assert_eq!(unsealed(profile("ALLOW", vec![rule(&["io_uring_setup"], "ERRNO", &[])])), None);
    assert_eq!(unsealed(Value::Null), Some(Unsealed::IoUring));
    assert_eq!(unsealed(with(rule(&["io_uring_setup"], "ALLOW", &[(0, "EQ", 1)]))), Some(Unsealed::IoUring));
    assert_eq!(unsealed(with(rule(&["setsockopt"], "ALLOW", &[(1, "NE", 6)]))), Some(Unsealed::Profile));
}

fn any_value() -> impl Strategy<Value = u32> + Clone {
    select(&[0, 1, 3, 11, 16, WAITALL, FASTOPEN, FASTOPEN | 1][..])
}

/// A broad allow, as real profiles have, with a few rules of any kind around it.
fn any_profile() -> impl Strategy<Value = Value> {
    let condition = (0..4_u32, select(&["EQ", "EQ", "NE", "GE", "LT", "MASKED_EQ"][..]), any_value());
    let action = select(&["ALLOW", "ALLOW", "ALLOW", "ERRNO", "ERRNO", "KILL", "LOG"][..]);
    let one = (subsequence(names_without(&[]), 1..3), action, prop::collection::vec(condition, 0..3));
    let default = select(&["ERRNO", "ERRNO", "KILL", "ALLOW"][..]);
    let parts = (default, prop::collection::vec(one, 0..4), subsequence(names_without(&[]), 0..4), any::<[bool; 2]>());
    parts.prop_map(|(default, rules, mut left_out, [apart, first])| {
        left_out.extend(rules.iter().filter(|_| apart).flat_map(|(names, ..)| names));
        let mut rules: Vec<_> = rules.iter().map(|(names, action, args)| rule(names, action, args)).collect();
        rules.insert(if first { 0 } else { rules.len() }, rule(&names_without(&left_out), "ALLOW", &[]));
        // libseccomp's filter for x86 ignores the call's number if the only plain rule is for a call that x86 lacks.
        rules.push(rule(&["acct"], "TRAP", &[]));
        profile(default, rules)
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_rewritten_profile_compiles_and_allows_nothing_that_the_old_one_denied(
        old in any_profile(),
        (accept, stream) in select(&[(false, false), (true, false), (true, true)][..]),
        samples in prop::collection::vec(prop::array::uniform4(any_value()), 24),
    ) {
        let traps = Traps { accept, stream, ..Traps::default() };
        if let Ok(new) = rewrite(&old, traps) && let Some(old) = Filter::compile(&old) {
            compare(&old, &new, traps, &samples);
        }
    }
}
