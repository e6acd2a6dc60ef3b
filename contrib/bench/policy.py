"""What a policy costs, beside an internal network with a proxy."""

import ipaddress
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from contenders import BYPASSD, HOST, STOCK, Contender, prepare, remove_networks
from hosts import FAR_IP, share
from paths import ECHO, outbound
from results import Settings, Table
from speed import Comparison
from usage import MEMORY, Daemon
from workloads import CONNECTIONS, CURL_DOWNLOAD, STREAMS, ClientServer

RULES = 100_000
PROXY_PORT = 8888


def write_rules() -> None:
    """Half are names and half are ranges of several lengths. Only the last one fits."""
    names = (f"host{number}.example.com:443" for number in range(RULES // 2))
    ranges = (f"{ipaddress.ip_address(0x64000000 + 256 * number)}/{24 + number % 9}" for number in range(1, RULES // 2))
    (share() / "rules").write_text("\n".join([*names, *ranges, FAR_IP]))


POLICY = Contender("policy", "policy", ("--driver=bypass", "--opt=allow=@/share/rules"), needs=write_rules)
TINYPROXY = Contender("tinyproxy", "closed", ("--internal", "--opt=mtu=65520"))


@contextmanager
def way_out(contender: Contender, services: Sequence[str]) -> Iterator[ClientServer]:
    with outbound(contender, services) as setup:
        if contender is not TINYPROXY:
            yield setup
            return
        prepare(STOCK)
        with replace(TINYPROXY, tuning=(*STOCK.tuning, f"--network={STOCK.network}")).container() as proxy:
            proxy.shell.start("bash", "/share/serve.sh", "tinyproxy", PROXY_PORT)
            client = setup.client.run("hostname", "-I").split()[0]
            address = json.loads(proxy.shell.run("ip", "-j", "route", "get", client))[0]["prefsrc"]
            setup.client.send(f"export PROXY_IP={address} http_proxy=http://{address}:{PROXY_PORT}", 30)
            yield setup


SPEED = Comparison(
    "Under a policy of 100,000 rules",
    way_out,
    (HOST, BYPASSD, POLICY, TINYPROXY),
    [CURL_DOWNLOAD, STREAMS[2], *CONNECTIONS],
    baselines=2,
    ways={"policy": "host"},
    charted=False,
)
SIZE, NO_RULES, GROWTH = "One container", "no policy", "The daemon's growth, MiB"


def policy(settings: Settings) -> list[Table]:
    table = Table(SIZE, [NO_RULES, f"{RULES:,} rules"])
    remove_networks()
    daemon, sizes = Daemon(), []
    for contender, column in zip((BYPASSD, POLICY), table.columns, strict=True):
        with outbound(contender, ECHO) as setup:
            setup.wait_for("echo")
            sizes.append(daemon.memory())
            table.add(MEMORY, column, sizes[-1])
            table.add(GROWTH, column, sizes[-1] - sizes[0])
    return [*SPEED(settings), table]
