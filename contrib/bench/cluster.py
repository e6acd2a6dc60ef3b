"""What a network that spans hosts costs: the delay of a new endpoint, a large catalog, and the load on Consul."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext

from contenders import NAMES, Endpoint
from hosts import FAR_IP, A, B, C, D, Failure, say, share
from mesh import CONSUL, CONSUL_PORT, consul, node
from paths import ECHO, set_up
from results import Settings, Table, rotated
from workloads import FOUR_CLIENTS, ONE_CLIENT, STALL_TIMEOUT

DELAY, CATALOG, TRAFFIC = (
    "Until a new endpoint is usable",
    "More entries in the catalog",
    "What one node asks of Consul",
)
NEW_PORT, NEW_CONTAINER = "A new port, by address, ms", "A new container's port, by name, ms"
ELSEWHERE, NO_ENTRIES = "on another host", "none"
ENDPOINT = "python3", "/share/endpoint.py"
FIRST_PORT = 10_000
MARKERS = (f"marker{number}" for number in itertools.count())
METER_PORT = 8700
# Five of the daemon's blocking queries, each 25 s long.
IDLE_SECONDS = 125
SAMPLES_A_ROUND = 3


@contextmanager
def listening(container: Endpoint, count: int = 1, marker: str = "") -> Iterator[None]:
    marker = marker or next(MARKERS)
    container.shell.start(*ENDPOINT, "open", FIRST_PORT, count, f"/share/{marker}")
    try:
        container.shell.sh(f"until [[ -e /share/{marker} ]]; do sleep 0.2; done")
        yield
    finally:
        (share() / marker).unlink(missing_ok=True)
    container.shell.send("wait $!", 60)


def delay(client: Endpoint, server: Endpoint | None) -> float:
    """Milliseconds until `client` reaches a new port: of `server`, or else of a container that is started for it."""
    name, marker = next(NAMES), next(MARKERS)
    reach = [*ENDPOINT, "reach", server.ip if server else name, FIRST_PORT, f"/share/{marker}"]
    with ThreadPoolExecutor() as pool:
        waited = pool.submit(client.shell.run, *reach, timeout=30)
        # The client's own start is no part of the delay.
        time.sleep(0.3)
        if server:
            with listening(server, marker=marker):
                return float(waited.result())
        C.user.run(
            *node(C).podman_run("--detach", f"--name={name}"), *ENDPOINT, "open", FIRST_PORT, 1, f"/share/{marker}"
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


def await_entries(name: str, count: int) -> None:
    """Waits until Consul's catalog, which the daemons update last, has `count` entries for the container."""
    ask = f"curl --silent {CONSUL}/v1/catalog/service/mesh-{name} | jq length"
    try:
        consul().sh(f"until [[ $({ask}) == {count} ]]; do sleep 0.5; done", timeout=300)
    except Failure:
        raise Failure(f"the catalog has {consul().sh(ask)} entries for {name}, not {count}") from None


@contextmanager
def listed(container: Endpoint, name: str, count: int) -> Iterator[None]:
    """Adds `count` entries to the catalog by opening real ports: a daemon would soon mark a made-up node as dead."""
    with listening(container, count) if count else nullcontext():
        await_entries(name, count)
        yield
    await_entries(name, 0)


def catalog(settings: Settings) -> list[Table]:
    counts = {NO_ENTRIES: 0, f"{settings.scaled(10_000):,}": settings.scaled(10_000)}
    table = Table(CATALOG, list(counts), [NO_ENTRIES])
    with node(A).container() as client, node(C).container() as server, node(B).container(name="third") as third:
        setup = set_up(client.shell, server, ECHO)
        setup.wait_for("echo")
        for number in range(settings.rounds):
            say(f"{CATALOG}: round {number + 1} of {settings.rounds}")
            for column in rotated(table.columns, number):
                with listed(third, "third", counts[column]):
                    # Let Consul's garbage collection finish first.
                    time.sleep(1)
                    for figure, clients in [(ONE_CLIENT, 1), (FOUR_CLIENTS, 4)] * SAMPLES_A_ROUND:
                        rate = setup.load("crr", settings.seconds, clients, timeout=settings.seconds + STALL_TIMEOUT)
                        table.add(figure, column, rate)
    return [table]


def meter() -> list[float]:
    return [float(word) for word in consul().sh(f"cat </dev/tcp/{FAR_IP}/{METER_PORT + 1}").split()]


def await_idle() -> None:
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
    await_idle()
    for column, first, last in zip(table.columns, before, meter(), strict=True):
        table.add(figure, column, (last - first) / divisor)


def traffic(settings: Settings) -> list[Table]:
    table = Table(TRAFFIC, ["Requests", "Bytes sent", "Bytes received"])
    consul().start("python3", "/share/meter.py", FAR_IP, METER_PORT, CONSUL_PORT)
    consul().sh(f"until : </dev/tcp/{FAR_IP}/{METER_PORT + 1}; do sleep 0.1; done")
    metered_node, many = node(D, f"http://{FAR_IP}:{METER_PORT}"), settings.scaled(10_000)
    with ExitStack() as stack:
        near, remote, third = (
            stack.enter_context(contender.container(name=name))
            for contender, name in [(metered_node, "near"), (node(C), "remote"), (node(B), "third")]
        )
        await_idle()
        idle = IDLE_SECONDS * min(1, settings.scale)
        say(f"{TRAFFIC}: {idle:.0f} s at rest")
        with metered(table, "At rest, each minute", (idle + 1) / 60):
            time.sleep(idle)
        for more, suffix in (0, ""), (many, f", beside {many:,} on a third"):
            say(f"{TRAFFIC}: changes{suffix}")
            with listed(third, "third", more):
                await_idle()
                for container, name, where in [(near, "near", "this"), (remote, "remote", "another")] * SAMPLES_A_ROUND:
                    with (
                        metered(table, f"A port opens or closes on {where} node{suffix}", 2),
                        listed(container, name, 1),
                    ):
                        await_idle()
    return [table]
