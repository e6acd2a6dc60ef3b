#!/usr/bin/env python3
"""Checks the direction of imports, between the workspace's crates and between the daemon's folders.

It also checks that the core crate has no I/O, and that only the sys crate has unsafe code. `make lint` runs it.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

DAEMON = "bypassd"
CORE, SYS, IPC, FORWARD, DBUS = (f"bypassd-{name}" for name in ["core", "sys", "ipc", "forward", "dbus"])
STREAM, INTERCEPT, TUNNEL = (f"bypassd-{name}" for name in ["stream", "intercept", "tunnel"])
# The crates of the workspace that each crate may depend on.
CRATES = {
    CORE: [],
    DBUS: [],
    SYS: [CORE],
    IPC: [SYS, CORE],
    FORWARD: [IPC, SYS, CORE],
    STREAM: [IPC, SYS],
    INTERCEPT: [STREAM, IPC, SYS, CORE],
    TUNNEL: [STREAM, FORWARD, IPC, SYS, CORE],
    "bypassctl": [DBUS, IPC, SYS, CORE],
    "bypassd-plugin": [FORWARD, IPC, SYS, CORE],
    "bypassd-sockmap": [IPC, SYS, CORE],
    DAEMON: [DBUS, FORWARD, INTERCEPT, TUNNEL, IPC, SYS, CORE],
}
# The folders of src/. Each may import only those after it.
FOLDERS = ["app", "control", "cluster", "registry", "filter", "supervisor", "shared", "net"]

# Paths that do I/O or read a clock. Addresses, `Instant` values and `io::Error` are only data, and are allowed.
IO = re.compile(
    r"^std::(fs|env|process|thread|os)\b|\bio::std(in|out|err)\b|\bInstant::(now|elapsed)\b"
    r"|\b(SystemTime|UNIX_EPOCH|TcpStream|TcpListener|UdpSocket|ToSocketAddrs)\b|^(socket2|nix|tokio)::"
)
IO_CALL = re.compile(r"\.elapsed\(\)|\b(e?print(ln)?|dbg)!")
UNSAFE = re.compile(r"\bunsafe\b|\b(allow|expect|warn)\([^)]*\bunsafe_code\b")

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\b[bc]?r(\#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
# A path of two or more parts, which may end in `*` or in the opening brace of a group.
PATH = re.compile(r"\w+(?:\s*::\s*(?:\w+|\*|\{))+")


def blanked(text: str) -> str:
    """Replaces all but line breaks by spaces, so that offsets and line numbers stay."""
    return re.sub(r"[^\n]", " ", text)


def block_end(code: str, start: int) -> int:
    """Returns the offset after the brace that closes the one at `start`."""
    depth = 0
    for offset in range(start, len(code)):
        depth += (code[offset] == "{") - (code[offset] == "}")
        if depth == 0:
            return offset + 1
    return len(code)


def without_tests(code: str) -> str:
    """Blanks each item that is marked `#[cfg(test)]`."""
    for item in re.finditer(r"#\[cfg\(test\)\][^;{]*[;{]", code):
        end = block_end(code, item.end() - 1) if item[0].endswith("{") else item.end()
        code = code[: item.start()] + blanked(code[item.start() : end]) + code[end:]
    return code


def paths(code: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each path with its offset. A group such as `a::{b, c::d}` yields `a::b` and `a::c::d`."""
    position = 0
    while match := PATH.search(code, position):
        position = block_end(code, match.end() - 1) if match[0].endswith("{") else match.end()
        prefixes: list[list[str]] = [[]]
        path: list[str] = []
        for token in re.findall(r"\bas\s+\w+|\w+|[*{},]", code[match.start() : position]) + [","]:
            if token == "{":
                prefixes.append(prefixes[-1] + path)
                path = []
            elif token in (",", "}"):
                if path:
                    yield match.start(), [part for part in prefixes[-1] + path if part != "self"]
                path = []
                if token == "}":
                    prefixes.pop()
            elif not re.match(r"as\s", token):
                path.append(token)


def folder_offences(module: list[str], code: str) -> Iterator[tuple[int, str]]:
    """Checks one file of the daemon. `module` is its path from the crate's root, such as `["net", "view"]`."""
    folder = module[0]
    if folder not in FOLDERS:
        yield 0, f"{folder} has no place in the order of folders; add it to FOLDERS in contrib/check_imports.py"
        return
    inline = [(mod.start(), block_end(code, mod.end() - 1)) for mod in re.finditer(r"\bmod\s+\w+\s*\{", code)]
    for offset, path in paths(code):
        depth = len(module) + sum(start < offset < end for start, end in inline)
        to_root = ["crate"] if path[:1] == ["crate"] else ["super"] * depth
        if path[: len(to_root)] != to_root or len(path) == len(to_root):
            continue
        target = path[len(to_root)]
        if target == "*":
            yield offset, f"{folder} imports every folder with `*`; name those that it needs"
        elif target in FOLDERS[: FOLDERS.index(folder)]:
            cure = f"move what both need down into {folder}, or have {target} pass it in"
            yield offset, f"{folder} imports {target}, which is above it ({' > '.join(FOLDERS)}); {cure}"


def io_offences(code: str) -> Iterator[tuple[int, str]]:
    names = [(offset, "::".join(path)) for offset, path in paths(code)]
    found = [(offset, name) for offset, name in names if IO.search(name)]
    for offset, name in found + [(call.start(), call[0]) for call in IO_CALL.finditer(code)]:
        yield offset, f"core uses {name}, which is I/O or a clock; let the caller do that, and pass the result in"


def file_offences(file: Path, code: str) -> Iterator[tuple[int, str]]:
    """Yields offsets and messages. `file` is relative to the workspace, and `code` has no comments or literals."""
    parts = list(file.with_suffix("").parts)
    if not file.is_relative_to("crates/sys"):
        for match in UNSAFE.finditer(code):
            yield match.start(), "unsafe code is allowed only in crates/sys; put a safe wrapper there, and call that"
    if file.is_relative_to("crates/core/src") and "tests" not in parts:
        yield from io_offences(without_tests(code))
    if parts[0] == "src" and parts[1] not in ("bin", "lib"):
        yield from folder_offences(parts[1:-1] if parts[-1] == "mod" else parts[1:], code)


def source_offences(root: Path) -> Iterator[str]:
    for directory, subdirectories, names in os.walk(root):
        subdirectories[:] = sorted(name for name in subdirectories if not is_generated(Path(directory, name)))
        for file in (Path(directory, name).relative_to(root) for name in sorted(names) if name.endswith(".rs")):
            code = COMMENT_OR_LITERAL.sub(lambda match: blanked(match[0]), (root / file).read_text(encoding="utf-8"))
            for offset, message in sorted(set(file_offences(file, code))):
                line = code.count("\n", 0, offset) + 1
                yield f"{file}:{line}: {message}"


def is_generated(directory: Path) -> bool:
    """Cargo's output may have any name, but has a CACHEDIR.TAG if cargo made the directory."""
    is_output = directory.name == "target" and (directory.parent / "Cargo.toml").exists()
    return is_output or directory.name in (".git", "node_modules") or (directory / "CACHEDIR.TAG").exists()


def crate_offences(packages: list[dict[str, Any]]) -> Iterator[str]:
    """Checks the workspace's packages, as `cargo metadata` lists them. fuzz/ is not among them."""
    ours = {package["name"] for package in packages}
    for package in packages:
        name = package["name"]
        if name not in CRATES:
            yield f"{name}: the crate has no place in the order; add it to CRATES in contrib/check_imports.py"
            continue
        for dependency in package["dependencies"]:
            used = dependency["name"]
            if used == DAEMON:
                yield f"{name}: depends on the daemon, which only fuzz/ may; move what it needs into a crate in crates/"
            elif used in ours and used not in CRATES[name] and dependency["kind"] != "dev":
                allowed = ", ".join(CRATES[name]) or "no crate of ours"
                yield f"{name}: depends on {used}, but may use {allowed}; move what it needs down, or pass it in"


def main() -> int:
    root = Path(__file__).resolve().parent.parent
    command = ["cargo", "metadata", "--format-version=1", "--no-deps", "--offline"]
    packages = json.loads(subprocess.check_output(command, cwd=root))["packages"]
    offences = [*crate_offences(packages), *source_offences(root)]
    for offence in offences:
        print(offence, file=sys.stderr)
    return 1 if offences else 0


if __name__ == "__main__":
    sys.exit(main())
