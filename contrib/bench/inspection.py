"""TLS inspection beside mitmproxy, and what its process uses."""

import subprocess
from functools import cache, partial

from contenders import BYPASSD, Contender
from hosts import FAR_IP, Failure, far, root, testbed, user
from paths import outbound
from results import Settings, Table
from speed import Comparison
from workloads import CURL, ClientServer, Workload, download, wrk

MITMPROXY_PORT = 1080
HANDSHAKES, MEMORY_FOR_EACH = "Handshakes/s, 16 clients", "Memory for each idle connection, KiB"
USAGE, BUSIEST = "The interceptor", "Its busiest thread's share of its CPU time, under handshakes"


@cache
def make_certificate() -> None:
    new = "openssl req -x509 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    signed = f"-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{FAR_IP}"
    far.sh(f"""cd /share; {new} -subj /CN=bench -keyout ca.key -out ca.pem
        {new} -subj /CN=far {signed} -keyout - -out - >server.pem""")


def start_mitmproxy() -> None:
    """It logs nothing and streams bodies. Its clients get their sockets to it from bypassd, so no relay slows it."""
    make_certificate()
    settings = "stream_large_bodies=1", "ssl_verify_upstream_trusted_ca=/share/ca.pem"
    command = testbed.run("mitmproxy", timeout=900), "--quiet", f"--mode=socks5@127.0.0.1:{MITMPROXY_PORT}"
    user.run("systemd-run", "--user", "--collect", "--unit=mitmproxy", *command, *(f"--set={one}" for one in settings))


def handshakes(setup: ClientServer, seconds: float) -> list[float]:
    """Each has one small request. mitmproxy needs a while to get through a first few."""
    return wrk(setup, max(seconds, 2), "--header=Connection: close", service="https")


INSPECTION = "--driver=bypass", f"--opt=inspect={FAR_IP}", "--opt=inspect_trust=/share/ca.pem"
INSPECT = Contender("inspect", "inspect", INSPECTION, needs=make_certificate)
PROXIED = "--driver=bypass", f"--opt=proxy=socks5://127.0.0.1:{MITMPROXY_PORT}"
MITMPROXY = Contender("mitmproxy", "mitmproxy", PROXIED, needs=start_mitmproxy)
SPEED = Comparison(
    "HTTPS to another machine",
    outbound,
    (MITMPROXY, INSPECT, BYPASSD),
    [
        Workload("curl", "https", [CURL], partial(download, service="https")),
        Workload("nginx", "https", [HANDSHAKES], handshakes),
    ],
    charted=False,
)


def numbers(script: str) -> list[float]:
    """`script` finds the interceptor's directory of /proc in $proc."""
    return [float(word) for word in root.sh(f"proc=/proc/$(pgrep --oldest --exact bypassd-inspect); {script}").split()]


def usage(settings: Settings) -> Table:
    table, count = Table(USAGE, [column := f"{settings.scaled(5000):,} connections"]), settings.scaled(5000)
    memory, times = "awk '/^Rss:/ { print $2 }' $proc/smaps_rollup", "cut -d' ' -f1 $proc/task/*/schedstat"
    with outbound(INSPECT, ["https"]) as setup:
        setup.wait_for("https")
        [before] = numbers(memory)
        command = setup.client.command("python3", "/share/hold_tls.py", FAR_IP, setup.port("https"), count)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
            if not (holder.stdout and holder.stdout.readline()):
                raise Failure(f"could not open {count:,} connections")
            table.add(MEMORY_FOR_EACH, column, (numbers(memory)[0] - before) / count)
        earlier = numbers(times)
        handshakes(setup, settings.seconds)
        spent = [now - then for now, then in zip(numbers(times), earlier, strict=True)]
        table.add(BUSIEST, column, max(spent) / sum(spent))
    return table


def inspection(settings: Settings) -> list[Table]:
    tables = [usage(settings), *SPEED(settings)]
    user.run("systemctl", "--user", "stop", "mitmproxy")
    return tables[::-1]
