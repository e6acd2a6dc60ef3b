"""contrib/check_imports.py reports each kind of offence in a made-up tree, and passes a clean one."""

import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parent.parent / "contrib/check_imports.py"))

CLEAN = {
    "Cargo.toml": "",
    "src/lib.rs": "#![forbid(unsafe_code)]\npub mod app;",
    "src/bin/bypassd.rs": "use bypassd::app;",
    "src/app/mod.rs": "use crate::{control, net::{self, view}};\nuse super::registry::Registry;",
    "src/net/view/app.rs": "use super::super::app;\nmod tests { use super::super::super::app; }",
    "src/shared/mod.rs": "use crate::{net as app, net::{control, cluster}};",
    "src/net/text.rs": '// crate::app, unsafe\n/* crate::app */ f(\'"\', "crate::app \\" unsafe", r#"" crate::app"#);',
    "crates/sys/src/lib.rs": "#![allow(unsafe_code)]\nfn f() { unsafe { g() } }",
    "crates/core/src/lib.rs": "use std::{io, net::SocketAddr, time::Instant};\n"
    "#[cfg(test)]\nmod tests { fn f() { Instant::now(); } use std::fs; }",
    "crates/core/src/policy/tests.rs": "use std::fs;",
    "target/debug/generated.rs": "unsafe fn f() {}",
}


# These tests need neither root nor a host, so they replace the automatic fixtures of conftest.py.
@pytest.fixture
def session_scope():
    pass


module_scope = daemon_that_can_seal = function_scope = session_scope


def source_offences(root, files):
    for name, text in (CLEAN | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return list(SCRIPT["source_offences"](root))


def crate_offences(crate, dependency, kind=None):
    """Checks a workspace in which each crate uses all that it may, and one has this dependency too."""
    uses = {name: [{"name": used, "kind": None} for used in allowed] for name, allowed in SCRIPT["CRATES"].items()}
    uses.setdefault(crate, []).append({"name": dependency, "kind": kind})
    return list(SCRIPT["crate_offences"]([{"name": name, "dependencies": used} for name, used in uses.items()]))


def test_a_clean_tree_passes(tmp_path):
    assert source_offences(tmp_path, {}) == []
    assert crate_offences("bypassd-core", "serde") == []
    assert crate_offences("bypassd", "bypassd-plugin", "dev") == []


@pytest.mark.parametrize(
    ("crate", "dependency", "kind", "words"),
    [
        ("bypassd-core", "bypassd-sys", None, "depends on bypassd-sys, but may use no crate of ours; move"),
        ("bypassd-dbus", "bypassd-core", None, "depends on bypassd-core"),
        ("bypassd-sys", "bypassd-ipc", "build", "depends on bypassd-ipc, but may use bypassd-core; move"),
        ("bypassd-ipc", "bypassd-forward", None, "depends on bypassd-forward"),
        ("bypassd-forward", "bypassd-dbus", None, "depends on bypassd-dbus"),
        ("bypassctl", "bypassd-forward", None, "depends on bypassd-forward"),
        ("bypassd-plugin", "bypassd-dbus", None, "depends on bypassd-dbus"),
        ("bypassd-sockmap", "bypassd-forward", None, "depends on bypassd-forward"),
        ("bypassd-plugin", "bypassd", None, "depends on the daemon"),
        ("bypassctl", "bypassd", "dev", "depends on the daemon"),
        ("bypassd-new", "serde", None, "add it to CRATES"),
    ],
)
def test_a_wrong_dependency_is_named(crate, dependency, kind, words):
    [offence] = crate_offences(crate, dependency, kind)
    assert offence.startswith(f"{crate}: ") and words in offence


@pytest.mark.parametrize(
    ("file", "code", "words"),
    [
        ("src/net/a.rs", "use crate::shared::Store;", "net imports shared, which is above it"),
        ("src/control/a.rs", "use crate::{net, app};", "or have app pass it in"),
        ("src/cluster/a.rs", "use crate::{\n net::{a, b},\n control::{self as c},\n};", "cluster imports control"),
        ("src/shared/a.rs", "fn f<'a>(x: &'a u8) { crate::registry::g::<u8>(x) }", "shared imports registry"),
        ("src/net/mod.rs", "use super::supervisor;", "net imports supervisor"),
        ("src/net/a.rs", "use super::super::app;", "net imports app"),
        ("src/net/view/mod.rs", "use super::{super::app, a};", "net imports app"),
        ("src/net/a.rs", "mod tests { use super::super::super::app; }", "net imports app"),
        ("src/net/a.rs", "use crate::*;", "imports every folder"),
        ("crates/core/src/a.rs", "use std::{fmt, fs};", "core uses std::fs, which is I/O or a clock; let the caller"),
        ("crates/core/src/a.rs", "fn f() { std::env::args(); }", "core uses std::env::args"),
        ("crates/core/src/a.rs", "use std::process::Command;", "core uses std::process::Command"),
        ("crates/core/src/a.rs", "fn f() { Instant::now(); }", "core uses Instant::now"),
        ("crates/core/src/a.rs", "fn f(start: Instant) { start.elapsed(); }", "core uses .elapsed()"),
        ("crates/core/src/a.rs", "use std::time::{Duration, SystemTime};", "core uses std::time::SystemTime"),
        ("crates/core/src/a.rs", "use std::net::{IpAddr, TcpStream};", "core uses std::net::TcpStream"),
        ("crates/core/src/a.rs", "#[cfg(test)] mod tests; fn f() { println!(); }", "core uses println!"),
        ("plugin/src/a.rs", "fn f() { unsafe { g() } }", "allowed only in crates/sys; put a safe wrapper there"),
        ("src/net/a.rs", "#[allow(dead_code, unsafe_code)]", "allowed only in crates/sys"),
    ],
)
def test_an_offence_in_the_source_is_named_with_its_line(tmp_path, file, code, words):
    [offence] = source_offences(tmp_path, {file: f"//! A comment.\n{code}"})
    assert offence.startswith(f"{file}:2: ") and words in offence


def test_a_new_folder_needs_a_place_in_the_order(tmp_path):
    [offence] = source_offences(tmp_path, {"src/dns/mod.rs": ""})
    assert offence.startswith("src/dns/mod.rs:1: dns has no place") and "add it to FOLDERS" in offence
