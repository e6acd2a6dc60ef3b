"""The loads, and the figures that each gives."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from hosts import LOAD, Failure, far
from shell import Shell

IPERF_PROBE = "iperf3 -c {ip} -p {port} --bytes=1K --length=1K --interval=0.1"
# For each service, a command that succeeds once it is up. Its port is the server's first port plus its index here.
SERVICES = {
    "echo": LOAD + " ready {ip} {port}",
    "upload": IPERF_PROBE,
    "download": IPERF_PROBE,
    "sockperf": ": </dev/tcp/{ip}/{port}",
    "redis": "redis-cli -h {ip} -p {port} ping",
    "nginx": "curl --silent --fail --output /dev/null http://{ip}:{port}",
    "mariadb": "mariadb-admin --no-defaults --skip-ssl -h {ip} -P {port} status",
    "https": "curl --silent --fail --insecure --output /dev/null https://{ip}:{port}",
}
# A load that runs this many seconds over its time has stalled.
STALL_TIMEOUT = 8
# The seconds between iperf3's readings.
INTERVAL = 0.1

UPLOAD, DOWNLOAD = "iperf3 upload, Gbit/s", "iperf3 download, Gbit/s"
UPLOAD_CPU, DOWNLOAD_CPU = "CPU time, upload, ms/GB ↓", "CPU time, download, ms/GB ↓"
ROUND_TRIPS, LATENCY = "Round trips/s", "sockperf round trip, µs ↓"
ONE_CLIENT, FOUR_CLIENTS = "Connections/s, one client", "Connections/s, four clients"
REDIS, MARIADB = "Redis, requests/s", "MariaDB, transactions/s"
KEEP_ALIVE, NO_KEEP_ALIVE = "nginx with keep-alive, requests/s", "nginx without keep-alive, requests/s"
FILES, CURL = "File operations/s", "curl download, Gbit/s"


def less_is_better(figure: str) -> bool:
    return figure.endswith("↓")


@cache
def make_tables() -> None:
    far.run("bash", "/share/serve.sh", "tables")


def serve(shell: Shell, first_port: int, services: Iterable[str]) -> None:
    for service in services:
        if service == "mariadb":
            make_tables()
        shell.start("bash", "/share/serve.sh", service, first_port + list(SERVICES).index(service))


@dataclass(frozen=True)
class ClientServer:
    """One contender on one path: where its loads run, and where they find its servers."""

    client: Shell
    server: Shell
    ip: str
    first_port: int
    wrapper: tuple[str, ...] = ()
    # The operations a second that each service reached in its last run.
    last_rates: dict[str, float] = field(default_factory=dict)

    def port(self, service: str) -> int:
        return self.first_port + list(SERVICES).index(service)

    def url(self, service: str) -> str:
        return f"{'https' if service == 'https' else 'http'}://{self.ip}:{self.port(service)}/"

    def wait_for(self, service: str) -> None:
        probe = SERVICES[service].format(ip=self.ip, port=self.port(service))
        self.client.sh(f"until {probe}; do sleep 0.1; done", timeout=30)

    def load(self, verb: str, *arguments: object, timeout: float) -> float:
        return float(self.client.run(*self.wrapper, LOAD, verb, self.ip, self.first_port, *arguments, timeout=timeout))

    def iperf(self, service: str, seconds: float, *options: str, retry: bool = True) -> Any:
        """Runs iperf3 for at most `seconds`. Returns its JSON report, with the machine's CPU time added as `busy`."""
        target = ["-c", self.ip, "-p", self.port(service), *["--reverse"] * (service == "download")]
        command = shlex.join(map(str, [*interrupt_after(seconds), "iperf3", "--json", *target, *options]))
        before = busy_milliseconds()
        report = json.loads(self.client.sh(f"{command} 2>/dev/null || true", timeout=seconds + STALL_TIMEOUT))
        report["busy"] = busy_milliseconds() - before
        # On any network, iperf3's server now and then misses that the last client was interrupted.
        if retry and "server is busy" in report.get("error", ""):
            self.server.sh(f"kill -KILL $(cat /tmp/{service}-{self.port(service)}/pid)")
            self.wait_for(service)
            return self.iperf(service, seconds, *options, retry=False)
        if not report.get("error", "interrupt").startswith("interrupt"):
            raise Failure(f"iperf3: {report['error']}")
        return report


def interrupt_after(seconds: float) -> list[object]:
    """A command prefix, for a tool that takes only whole seconds but prints its results when interrupted."""
    return ["timeout", "--foreground", "--preserve-status", "--signal=INT", seconds]


def find(pattern: str, output: str) -> float:
    if not (found := re.search(pattern, output)):
        raise Failure(f"no figure in: {' '.join(output.split())[-200:]}")
    return float(found[1])


def busy_milliseconds() -> float:
    """The CPU time of the whole machine, so that the kernel's work and every helper process count."""
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) * 1000 / os.sysconf("SC_CLK_TCK")


def transfer(service: str, setup: ClientServer, seconds: float) -> list[float]:
    report = setup.iperf(service, seconds + INTERVAL, "--time=0", f"--interval={INTERVAL}")
    # The interrupt can land while iperf3 writes an interval down.
    intervals = [interval["sum"] for interval in report["intervals"] if "sum" in interval]
    moved = [interval["bytes"] for interval in intervals]
    if len(moved) < 2 or moved.count(0) > len(moved) / 2:
        raise Failure("stalled: iperf3 moved nothing for most of its time")
    # The first interval also fills the buffers.
    rate = sum(moved[1:]) / sum(interval["seconds"] for interval in intervals[1:])
    return [8 * rate / 1e9, report["busy"] / (sum(moved) / 1e9)]


def latency(setup: ClientServer, seconds: float) -> list[float]:
    target = ["--tcp", "--ip", setup.ip, "--port", setup.port("sockperf")]
    whole = max(1, round(seconds))
    output = setup.client.run(
        "sockperf", "ping-pong", *target, "--full-rtt", "--time", whole, timeout=whole + STALL_TIMEOUT
    )
    return [find(r"percentile 50\.000 = *([\d.]+)", output)]


def fixed_count(
    service: str, min_count: int, command: str, pattern: str
) -> Callable[[ClientServer, float], list[float]]:
    """A tool that does `{count}` operations, and prints their rate. Its last rate tells how many fill the time."""

    def measure(setup: ClientServer, seconds: float) -> list[float]:
        def run(count: int) -> float:
            words = command.format(ip=setup.ip, port=setup.port(service), count=count).split()
            setup.last_rates[service] = find(pattern, setup.client.run(*words, timeout=3 * seconds + STALL_TIMEOUT))
            return setup.last_rates[service]

        return [run(max(min_count, round(seconds * (setup.last_rates.get(service) or run(min_count)))))]

    return measure


def wrk(setup: ClientServer, seconds: float, *options: str, service: str = "nginx") -> list[float]:
    load = ["wrk", "--threads=1", "--connections=16", "--duration=1h", *options]
    output = setup.client.run(*interrupt_after(seconds), *load, setup.url(service), timeout=seconds + STALL_TIMEOUT)
    if errors := re.search(r"(Socket errors|Non-2xx).*", output):
        raise Failure(f"wrk: {errors[0]}")
    return [find(r"Requests/sec: *([\d.]+)", output)]


def download(setup: ClientServer, seconds: float, service: str = "nginx") -> list[float]:
    """Gets a file of 256 MiB again and again."""
    url, total, took = f"{setup.url(service)}large", 0.0, 0.0
    while took < seconds:
        command = (
            "curl",
            "--silent",
            "--fail",
            "--insecure",
            "--output",
            "/dev/null",
            "-w%{size_download} %{time_total}",
            url,
        )
        size, time = map(float, setup.client.run(*command, timeout=60).split())
        total, took = total + size, took + time
    return [8 * total / took / 1e9]


def small_messages(verb: str, *arguments: int) -> Callable[[ClientServer, float], list[float]]:
    return lambda setup, seconds: [setup.load(verb, seconds, *arguments, timeout=seconds + STALL_TIMEOUT)]


@dataclass(frozen=True)
class Workload:
    # For `--workloads`. Workloads that share a name are chosen together.
    name: str
    service: str
    figures: list[str]
    measure: Callable[[ClientServer, float], list[float]]
    # The workload runs in every n-th round only.
    every: int = 1


REDIS_BENCHMARK = "redis-benchmark -h {ip} -p {port} -n {count} -c 50 -t get --csv"
SYSBENCH = (
    "sysbench oltp_read_write --mysql-host={ip} --mysql-port={port} --rand-type=uniform --time=0 --events={count} run"
)
STREAMS = [
    Workload("iperf3", "upload", [UPLOAD, UPLOAD_CPU], lambda setup, seconds: transfer("upload", setup, seconds)),
    Workload(
        "iperf3", "download", [DOWNLOAD, DOWNLOAD_CPU], lambda setup, seconds: transfer("download", setup, seconds)
    ),
    Workload("rr", "echo", [ROUND_TRIPS], small_messages("rr")),
]
CONNECTIONS = [
    Workload("connect", "echo", [ONE_CLIENT], small_messages("crr", 1)),
    Workload("connect", "echo", [FOUR_CLIENTS], small_messages("crr", 4)),
]
TCP = [
    *STREAMS,
    # sockperf sleeps for seconds before each run.
    Workload("sockperf", "sockperf", [LATENCY], latency, every=2),
    *CONNECTIONS,
    Workload("redis", "redis", [REDIS], fixed_count("redis", 2000, REDIS_BENCHMARK, r'"GET","([\d.]+)"')),
    Workload("nginx", "nginx", [KEEP_ALIVE], wrk),
    Workload(
        "nginx", "nginx", [NO_KEEP_ALIVE], lambda setup, seconds: wrk(setup, seconds, "--header=Connection: close")
    ),
    Workload(
        "mariadb", "mariadb", [MARIADB], fixed_count("mariadb", 20, SYSBENCH, r"transactions:.*\(([\d.]+) per sec")
    ),
]
CURL_DOWNLOAD = Workload("curl", "nginx", [CURL], download)
FILE_WORK = Workload("files", "echo", [FILES], lambda setup, seconds: [float(setup.client.run(LOAD, "files", seconds))])
DATAGRAM_LOADS = {
    "Datagrams of 64 bytes/s, 32 in flight": (32, 64),
    "Datagrams of 1,200 bytes/s, 32 in flight": (32, 1200),
    "Datagrams of 32,000 bytes/s, 2 in flight": (2, 32000),
}
UDP = [
    Workload("rr", "echo", [ROUND_TRIPS], small_messages("udp", 1, 1200)),
    *(Workload("datagrams", "echo", [name], small_messages("udp", *load)) for name, load in DATAGRAM_LOADS.items()),
]
