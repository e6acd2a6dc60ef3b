"""How long `podman run --detach` takes: on a bypass network, and on others with and without the drop-in."""

import shlex
from dataclasses import replace

from results import Settings, Table, turns
from rig import BYPASS, STOCK, Network, container, podman_run, root, say, user

DROP_IN = "/etc/containers/containers.conf.d/50-bypass.conf"
# One start varies by more than the difference to be found.
STARTS_A_ROUND = 4
PORTS = {"no port, ms": range(0), "a published port, ms": range(7300, 7301)}


def milliseconds(network: Network, ports: range, drop_in: bool) -> float:
    # The settings that keep pasta from stalling would count against one side.
    command = shlex.join([*podman_run(replace(network, arguments=network.arguments[:1]), ports), "sleep", "infinity"])
    if not drop_in:
        root.run("mv", DROP_IN, f"{DROP_IN}.off")
    times = user.sh(f"echo $EPOCHREALTIME; id=$({command}); echo $EPOCHREALTIME; podman rm -ft0 $id >/dev/null")
    if not drop_in:
        root.run("mv", f"{DROP_IN}.off", DROP_IN)
    start, end = map(float, times.split())
    return (end - start) * 1000


def start(settings: Settings) -> list[Table]:
    contestants = [("stock", STOCK, False), ("stock, installed", STOCK, True), ("bypass", BYPASS, True)]
    table = Table("Container start", [name for name, _, _ in contestants], "stock")
    added = Table("Added to a start on another network", ["by installing"])
    # With a container on each network, no start has to make a bridge or Podman's rootless namespace.
    with container(STOCK), container(BYPASS):
        for number in range(settings.rounds * STARTS_A_ROUND):
            if number % STARTS_A_ROUND == 0:
                say(f"{table.title}: round {number // STARTS_A_ROUND + 1} of {settings.rounds}")
            for figure, ports in PORTS.items():
                took = {name: milliseconds(net, ports, drop_in) for name, net, drop_in in turns(contestants, number)}
                for name, sample in took.items():
                    table.add(figure, name, sample)
                added.add(figure, "by installing", took["stock, installed"] - took["stock"])
    return [table, added]
