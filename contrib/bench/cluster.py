"""What a network that spans hosts costs: the delay of a new endpoint, a large catalog, and the load on Consul."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext

from contenders import NAMES, Box
from mesh import CONSUL, CONSUL_PORT, consul, node
from paths import ECHO, lane
from results import Settings, Table, turns
from rig import FAR_IP, A, B, C, D, Failure, say, share
from workloads import FOUR_CLIENTS, ONE_CLIENT, PATIENCE

DELAY, CATALOG, TRAFFIC = (
    "Until a new endpoint is usable",
    "More entries in the catalog",
    "What one node asks of Consul",
)
NEW_PORT, NEW_CONTAINER = "A new port, by address, ms", "A new container's port, by name, ms"
ELSEWHERE, NO_MORE = "on another host", "none"
ENDPOINT = "python3", "/share/endpoint.py"
FIRST_PORT = 10_000
STAMPS = (f"stamp{number}" for number in itertools.count())
METER_PORT = 8700
# Five of the daemon's blocking queries, each 25 s long.
REST = 125
SAMPLES_A_ROUND = 3


@contextmanager
def listening(box: Box, count: int = 1, stamp: str = "") -> Iterator[None]:
    stamp = stamp or next(STAMPS)
    box.shell.start(*ENDPOINT, "open", FIRST_PORT, count, f"/share/{stamp}")
    try:
        box.shell.sh(f"until [[ -e /share/{stamp} ]]; do sleep 0.2; done")
        yield
    finally:
        (share() / stamp).unlink(missing_ok=True)
    box.shell.send("wait $!", 60)


def delay(client: Box, server: Box | None) -> float:
    """To a port that `server` opens. Without one, a new container opens it as its first deed."""
    name, stamp = next(NAMES), next(STAMPS)
    reach = [*ENDPOINT, "reach", server.ip if server else name, FIRST_PORT, f"/share/{stamp}"]
    with ThreadPoolExecutor() as pool:
        waited = pool.submit(client.shell.run, *reach, timeout=30)
        # The client's own start is no part of the delay.
        time.sleep(0.3)
        if server:
            with listening(server, stamp=stamp):
                return float(waited.result())
        C.user.run(
            *node(C).podman_run("--detach", f"--name={name}"), *ENDPOINT, "open", FIRST_PORT, 1, f"/share/{stamp}"
        )
        try:
            return float(waited.result())
        finally:
            C.user.run("podman", "rm", "--force", "--time=0", name)


def delays(settings: Settings) -> list[Table]:
    table = Table(DELAY, [ELSEWHERE])
    with node(A).container() as client, node(C).container() as server:
        say(DELAY)
        for _ in range(settings.rounds * SAMPLES_A_ROUND):
            table.add(NEW_PORT, ELSEWHERE, delay(client, server))
            table.add(NEW_CONTAINER, ELSEWHERE, delay(client, None))
    return [table]


def await_entries(box_name: str, count: int) -> None:
    """Until the catalog, which the daemons fill last, has that many for the container."""
    ask = f"curl --silent {CONSUL}/v1/catalog/service/mesh-{box_name} | jq length"
    try:
        consul().sh(f"until [[ $({ask}) == {count} ]]; do sleep 0.5; done", timeout=300)
    except Failure:
        raise Failure(f"the catalog has {consul().sh(ask)} entries for {box_name}, not {count}") from None


@contextmanager
def listed(box: Box, name: str, count: int) -> Iterator[None]:
    """Real ports, since a daemon soon marks a made-up node as dead."""
    with listening(box, count) if count else nullcontext():
        await_entries(name, count)
        yield
    await_entries(name, 0)


def catalog(settings: Settings) -> list[Table]:
    counts = {NO_MORE: 0, f"{settings.scaled(10_000):,}": settings.scaled(10_000)}
    table = Table(CATALOG, list(counts), [NO_MORE])
    with node(A).container() as client, node(C).container() as server, node(B).container(name="crowd") as crowd:
        way = lane(client.shell, server, ECHO)
        way.wait_for("echo")
        for number in range(settings.rounds):
            say(f"{CATALOG}: round {number + 1} of {settings.rounds}")
            for column in turns(table.columns, number):
                with listed(crowd, "crowd", counts[column]):
                    # Consul collects its garbage.
                    time.sleep(1)
                    for figure, clients in [(ONE_CLIENT, 1), (FOUR_CLIENTS, 4)] * SAMPLES_A_ROUND:
                        rate = way.load("crr", settings.seconds, clients, timeout=settings.seconds + PATIENCE)
                        table.add(figure, column, rate)
    return [table]


def meter() -> list[float]:
    return [float(word) for word in consul().sh(f"cat </dev/tcp/{FAR_IP}/{METER_PORT + 1}").split()]


def await_quiet() -> None:
    for _ in range(60):
        before = meter()
        time.sleep(1)
        if meter() == before:
            return
    raise Failure("the node kept talking to Consul for a minute with nothing changing")


@contextmanager
def metered(table: Table, figure: str, divisor: float = 1) -> Iterator[None]:
    before = meter()
    yield
    await_quiet()
    for column, first, last in zip(table.columns, before, meter(), strict=True):
        table.add(figure, column, (last - first) / divisor)


def traffic(settings: Settings) -> list[Table]:
    table = Table(TRAFFIC, ["Requests", "Bytes sent", "Bytes received"])
    consul().start("python3", "/share/meter.py", FAR_IP, METER_PORT, CONSUL_PORT)
    consul().sh(f"until : </dev/tcp/{FAR_IP}/{METER_PORT + 1}; do sleep 0.1; done")
    watched, many = node(D, f"http://{FAR_IP}:{METER_PORT}"), settings.scaled(10_000)
    with ExitStack() as stack:
        near, remote, crowd = (
            stack.enter_context(contender.container(name=name))
            for contender, name in [(watched, "near"), (node(C), "remote"), (node(B), "crowd")]
        )
        await_quiet()
        rest = REST * min(1, settings.scale)
        say(f"{TRAFFIC}: {rest:.0f} s at rest")
        with metered(table, "At rest, each minute", (rest + 1) / 60):
            time.sleep(rest)
        for more, suffix in (0, ""), (many, f", beside {many:,} on a third"):
            say(f"{TRAFFIC}: changes{suffix}")
            with listed(crowd, "crowd", more):
                await_quiet()
                for box, name, where in [(near, "near", "this"), (remote, "remote", "another")] * SAMPLES_A_ROUND:
                    with metered(table, f"A port opens or closes on {where} node{suffix}", 2), listed(box, name, 1):
                        await_quiet()
    return [table]
