"""Measures bypassd and its peers on throwaway hosts. A cell is a median, ± half the distance between the quartiles."""

import argparse
import json
import math
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path

import inspection
import manual
import policy
from cluster import catalog, delays, traffic
from conclusions import conclusions
from contenders import remove_networks
from hosts import Failure, root, say, throwaway_hosts
from markdown import grids, render
from outages import outages
from report import FORMAT, merged, write
from results import Settings, Table
from scale import churn, connections, containers
from speed import COMPARISONS
from start import start

PARTS: dict[str, Callable[[Settings], list[Table]]] = {
    **COMPARISONS,
    "policy": policy.policy,
    "inspect": inspection.inspection,
    "endpoints": delays,
    "catalog": catalog,
    "consul": traffic,
    "start": start,
    "connections": connections,
    "containers": containers,
    "churn": churn,
    "outages": outages,
}
DEFAULT_PARTS = ["out", "in", "local", "across"]
GROUPS = {
    "comparison": DEFAULT_PARTS,
    "cluster": ["endpoints", "catalog", "consul"],
    "scale": ["start", "connections", "containers", "churn", "outages"],
    "all": list(PARTS),
}
PACKAGES = "podman", "passt", "slirp4netns", "bypass4netns"


def add_choice(parser: argparse.ArgumentParser, option: str, names: Iterable[str]) -> None:
    known = list(dict.fromkeys(names))

    def chosen(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f'"{unknown[0]}" is not one of {", ".join(known)}')
        return text.split(",")

    parser.add_argument(option, type=chosen, default=[], metavar="A,B", help=f"only these of {', '.join(known)}")


def parse_arguments() -> tuple[list[str], Settings, Path, bool]:
    parser = argparse.ArgumentParser(prog="make bench ARGS=...", description=__doc__)
    known = ", ".join([*PARTS, *GROUPS])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{known} (default: comparison, the first four)")
    comparisons = [*COMPARISONS.values(), policy.SPEED, inspection.SPEED]
    add_choice(parser, "--contenders", (each.name for comparison in comparisons for each in comparison.contenders))
    add_choice(parser, "--workloads", (each.name for comparison in comparisons for each in comparison.workloads))
    parser.add_argument("--rounds", type=int, default=5, help="how often each figure is taken (default: 5)")
    parser.add_argument("--seconds", type=float, default=0.4, help="how long each load runs (default: 0.4)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the counts of connections and containers")
    saved = "the table and the chart go beside it (default: %(default)s)"
    parser.add_argument("--json", type=Path, default=Path("target/bench.json"), help=saved)
    parser.add_argument("--update", action="store_true", help="put the figures into the manual's tables and chart")
    given = parser.parse_intermixed_args()
    parts = [part for name in given.parts or DEFAULT_PARTS for part in GROUPS.get(name, [name])]
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f'part "{unknown[0]}" is not one of {known}')
    for name in "rounds", "seconds", "scale":
        if not 0 < getattr(given, name) < math.inf:
            parser.error(f"--{name} must be above 0")
    if given.json.suffix != ".json" or given.json.is_dir() or not given.json.parent.is_dir():
        parser.error(f"--json must name a .json file in a directory that exists, and {given.json} does not")
    if given.update and (given.contenders or given.workloads or given.scale != 1):
        parser.error("--update needs whole tables: leave out --contenders, --workloads and --scale")
    settings = Settings(given.rounds, given.seconds, given.scale, given.contenders, given.workloads)
    if all(part in COMPARISONS and not COMPARISONS[part].chosen(settings).workloads for part in parts):
        parser.error(f"none of these workloads is in {', '.join(parts)}")
    return list(dict.fromkeys(parts)), settings, given.json, given.update


def machine() -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        **dict(line.split() for line in root.run("dpkg-query", "--show", *PACKAGES).splitlines()),
        "profile": os.environ.get("PROFILE", "release"),
    }


def main() -> None:
    parts, settings, output, update_manual = parse_arguments()
    tables: list[Table] = []
    broken = []
    with throwaway_hosts("bench", apps="bench"):
        about = machine()
        print(", ".join(f"{name}: {value}" for name, value in about.items()), flush=True)
        run = {"format": FORMAT, "machine": about, "settings": asdict(settings)}
        for part in parts:
            began = time.monotonic()
            try:
                fresh = PARTS[part](settings)
            except Failure as error:
                say(f"The part `{part}` failed: {error}")
                broken.append(part)
                fresh = []
            print("".join(f"\n{render(grid)}" for table in fresh for grid in grids(table)), flush=True)
            say(f"`{part}` took {time.monotonic() - began:.0f} s")
            tables += fresh
            # After each part, so that an interruption loses little.
            output.write_text(json.dumps({**run, "tables": [table.as_json() for table in tables]}, indent=1))
            remove_networks()
    print("\n".join(map(render, conclusions(merged(tables)))))
    say(f"Every sample is in {output}")
    write(merged(tables), output.with_suffix(".md"), output.with_suffix(".svg"))
    if update_manual:
        manual.update(merged(tables))
    if broken:
        sys.exit(f"Error: these parts failed, as told above: {', '.join(broken)}")


if __name__ == "__main__":
    main()
