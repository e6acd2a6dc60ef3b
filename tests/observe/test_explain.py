"""`bypassctl explain` with names, and for clients. Each answer is compared with a real connection."""

import pytest

from harness.control import ctl, refusal, shown
from harness.net import ECHO, FAR, HOST, new_port, own_addresses, resolve, switches, visit
from harness.servers import reporting
from harness.wait import wait_for


def test_a_name_is_looked_up_as_the_container_would(host):
    box, database = host.container(f"--add-host=far.test:{FAR}"), host.container("--network-alias=db")
    wait_for(box, resolve, "db")
    found = ctl(host, "explain", box.name, "db:5432")
    assert (found["address"], found["reason"]) == (f"{database(own_addresses)[0]}:5432", "podman-network")
    found = ctl(host, "explain", box.name, f"Far.Test:{ECHO}")
    assert (found["address"], found["switched"], box(switches)) == (f"{FAR}:{ECHO}", True, True)
    assert '"nobody.dns.podman" does not resolve' in refusal(
        host, "bypassctl", "explain", box.name, "nobody.dns.podman:1"
    )
    assert "is not HOST:PORT" in refusal(host, "bypassctl", "explain", box.name, "db")


@pytest.mark.parametrize(
    ("option", "client", "reason", "reply"),
    [
        ("mode=full", FAR, None, f"switched {FAR}"),
        ("accept=direct", FAR, None, f"switched {FAR}"),
        ("mode=egress", FAR, "mode", f"unswitched {FAR}"),
        ("mode=full", "127.0.0.1", None, "switched container"),
        ("loopback=relay", "127.0.0.1", "local-client", "unswitched container"),
    ],
)
def test_a_client_is_explained(host, far, option, client, reason, reply):
    box = host.container(f"-p{(port := new_port())}:8000", network=host.network(f"-o{option}"))
    box.serve(reporting, 8000)
    assert (far(visit, HOST, port) if client == FAR else host.user(visit, client, port)) == reply
    for named in [], [port], [8000]:
        found = ctl(host, "explain", box.name, *named, "--from", client)
        assert (found["switched"], found["reason"]) == (reason is None, reason)
        assert found["text"].endswith(f"it sees {FAR}" if client == FAR else "the container's own address")
    assert "publishes no port 9" in refusal(host, "bypassctl", "explain", box.name, "9", "--from", client)


def test_a_mistyped_annotation_is_quoted(host):
    box = host.container("--annotation=io.bypassd.mode=Egres")
    assert '"Egres" is not one of off, egress' in shown(host, "containers", box.name)["reason_text"]
    assert '"Egres"' in host.user.out("bypassctl", "status", box.name)
