"""How long `podman run --detach` takes: on a bypass network, and on others with and without the drop-in."""

import shlex

from contenders import BYPASSD, NO_PORTS, STOCK, Contender, publish_options
from hosts import root, say, user
from results import Settings, Table, rotated

DROP_IN = "/etc/containers/containers.conf.d/50-bypass.conf"
# One start varies by more than the difference that is being measured.
STARTS_A_ROUND = 4
PORTS = {"No port, ms": NO_PORTS, "A published port, ms": range(7300, 7301)}
START, ADDED = "Container start", "Added to a start on another network"


def milliseconds(contender: Contender, ports: range, drop_in: bool) -> float:
    command = shlex.join([*contender.untuned().podman_run("--detach", *publish_options(ports)), "sleep", "infinity"])
    if not drop_in:
        root.run("mv", DROP_IN, f"{DROP_IN}.off")
    times = user.sh(f"echo $EPOCHREALTIME; id=$({command}); echo $EPOCHREALTIME; podman rm -ft0 $id >/dev/null")
    if not drop_in:
        root.run("mv", f"{DROP_IN}.off", DROP_IN)
    start, end = map(float, times.split())
    return (end - start) * 1000


def start(settings: Settings) -> list[Table]:
    contenders = [("stock", STOCK, False), ("stock, installed", STOCK, True), ("bypassd", BYPASSD, True)]
    table = Table(START, [name for name, _, _ in contenders], ["stock"])
    added = Table(ADDED, ["by installing"])
    # With a container on each network, no start has to make a bridge or Podman's rootless namespace.
    with STOCK.container(), BYPASSD.container():
        for number in range(settings.rounds * STARTS_A_ROUND):
            if number % STARTS_A_ROUND == 0:
                say(f"{table.title}: round {number // STARTS_A_ROUND + 1} of {settings.rounds}")
            for figure, ports in PORTS.items():
                took = {name: milliseconds(net, ports, drop_in) for name, net, drop_in in rotated(contenders, number)}
                for name, sample in took.items():
                    table.add(figure, name, sample)
                added.add(figure, "by installing", took["stock, installed"] - took["stock"])
    return [table, added]
