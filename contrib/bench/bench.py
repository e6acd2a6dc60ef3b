"""Measures bypassd on a throwaway host. Each cell is a median, ± half the distance between the quartiles."""

import argparse
import json
import math
import os
import platform
import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from outages import outages
from results import Settings, Table
from rig import rig, say, user
from scale import churn, connections, containers
from speed import RACES
from start import start

PARTS: dict[str, Callable[[Settings], list[Table]]] = {
    **RACES,
    "start": start,
    "connections": connections,
    "containers": containers,
    "churn": churn,
    "outages": outages,
}


def parse_arguments() -> tuple[list[str], Settings, Path]:
    parser = argparse.ArgumentParser(prog="make bench ARGS=...", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5, help="how often each figure is taken (default: 5)")
    parser.add_argument("--seconds", type=float, default=1, help="how long each load runs (default: 1)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the counts of connections and containers")
    parser.add_argument("--json", type=Path, default=Path("target/bench.json"), help="default: %(default)s")
    given = parser.parse_intermixed_args()
    if unknown := [part for part in given.parts if part not in PARTS]:
        parser.error(f'part "{unknown[0]}" is not one of {", ".join(PARTS)}')
    settings = Settings(given.rounds, given.seconds, given.scale)
    for name, value in asdict(settings).items():
        if not 0 < value < math.inf:
            parser.error(f"--{name} must be above 0")
    if given.json.is_dir() or not given.json.parent.is_dir():
        parser.error(f"--json must name a file in a directory that exists, and {given.json} does not")
    return given.parts or list(PARTS), settings, given.json


def machine() -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "podman": user.run("podman", "version", "--format={{.Version}}"),
        "profile": os.environ.get("PROFILE", "release"),
    }


def main() -> None:
    parts, settings, output = parse_arguments()
    with rig("bench"):
        results: dict[str, object] = {}
        about = machine()
        print(", ".join(f"{name}: {value}" for name, value in about.items()), flush=True)
        for part in parts:
            tables = PARTS[part](settings)
            print("".join(f"\n{table}\n" for table in tables), flush=True)
            # After each part, so that a later failure loses nothing.
            results[part] = [table.as_json() for table in tables]
            output.write_text(json.dumps({"machine": about, "settings": asdict(settings), "parts": results}, indent=1))
    say(f"Every sample is in {output}")


if __name__ == "__main__":
    main()
