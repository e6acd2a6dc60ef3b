"""Changing a policy: through bypassctl, D-Bus and varlink, with a time, and from files."""

import json

import pytest

from harness.control import ROOT, bus, ctl, refusal, shown, temporary_file, varlink
from harness.net import ECHO, FAR, HOST, attempt, dial, new_port, ping, ready, switches, visit
from harness.place import from_caller
from harness.servers import echoing
from harness.wait import eventually
from policy.servers import OTHER
from ports.clients import udp

OFF = "--annotation=io.bypassd.mode=off"


def idling(address, port):
    """Use a connection. When told, wait for its end without sending, and yield how it has ended."""
    with dial(address, port) as sock:
        assert ping(sock) == "ping"
        yield
        yield attempt(sock.recv, 1) if from_caller() and ready(sock, seconds=20) else ping(sock)


def end(job, is_expected=True):
    job.send(is_expected)
    return job.result()


@pytest.mark.parametrize("arguments", [[], [OFF], ["--privileged"]])
def test_a_change_resets_just_the_connections_that_it_forbids(host, far, guarded, arguments):
    network, port = guarded("deny=192.0.2.1"), new_port()
    box, neighbour = host.container(f"-p{port}:8000", *arguments, network=network), host.container(network=network)
    for each in box, neighbour:
        each.serve(echoing, 8000)
    kept = box.serve(idling, FAR, ECHO)
    changes = [
        (box.serve(idling, "edge.cdn.test", ECHO), "deny", "*.cdn.test"),
        (box.serve(idling, neighbour.name, 8000), "deny", neighbour.name),
        (far.serve(idling, HOST, port), "deny-from", FAR),
    ]
    for job, *change in changes:
        ctl(host, "policy", network, *change)
        assert end(job) == "ECONNRESET"
    assert end(kept, False) == "ping"


def flowing():
    """Yield, each time that it is asked, whether the same UDP flow still gets an answer."""
    with udp(FAR) as sock:
        sock.connect((FAR, ECHO))
        sock.settimeout(2)
        while True:
            yield attempt(lambda: sock.send(b"ping") and sock.recv(4)) == "ok"
            from_caller()


def test_a_first_rule_stops_a_flow_from_before_and_its_removal_lifts_all(host):
    box = host.container(network=(network := host.network()))
    flow = box.serve(flowing)
    ctl(host, "policy", network, "deny", FAR)
    assert (flow.first, end(flow), box(attempt, dial)) == (True, False, "EACCES")
    ctl(host, "policy", network, "remove", FAR)
    assert box(switches) and box.serve(flowing).first
    assert "policy_" not in host.user.sh("podman unshare --rootless-netns /usr/sbin/nft list tables")


def test_a_ban_ends_by_itself(host, far):
    box = host.container(f"-p{(port := new_port())}:8000", network=(network := host.network()))
    box.serve(echoing, 8000)
    ctl(host, "policy", network, "deny-from", FAR, "--for", "3s")
    assert far(visit, HOST, port) == "dropped" and ctl(host, "policy", network)["rules"][0]["until"]
    assert eventually("ping", far, visit, HOST, port) == "ping" and ctl(host, "policy", network)["lists"] == {}


def test_a_change_outlives_a_reboot(fresh_host):
    host = fresh_host
    assert "starts the list allow" in host.user.out("bypassctl", "policy", "fast", "allow", f"{FAR}:{ECHO}")
    host.reboot()
    box = host.container()
    assert box(switches) and box(attempt, dial, OTHER) == "EACCES"
    assert "allows nothing" in host.user.out("bypassctl", "policy", "fast", "remove", f"{FAR}:{ECHO}")
    assert box(attempt, dial) == "EACCES"


def test_a_file_is_taken_as_it_was_saved_and_a_bad_one_changes_nothing(host):
    temporary_file(host, "/home/dev/my rules", "\ufeff# Ours\r\n\r\nPyPI.org.  # first\rhttps://Bücher.example/a\r\n")
    network = host.network("-oallow=@~/my rules")
    before = ctl(host, "policy", network)
    assert [rule["rule"] for rule in before["rules"]] == ["pypi.org", "xn--bcher-kva.example:443"]
    host.user.write("/home/dev/my rules", "good.example\n.bad.example\n")
    for command in (
        ("bypassctl", "policy", network, "allow", "@/home/dev/my rules"),
        ("podman", "network", "create", "-dbypass", "-odeny=@~/my rules"),
    ):
        assert 'my rules, line 2: rule ".bad.example": write *.bad.example' in refusal(host, *command)
    assert "no such rule" in refusal(host, "bypassctl", "policy", network, "remove", "good.example")
    assert ctl(host, "policy", network) == before


def test_a_long_list_works_up_to_the_limit(host):
    def write(count):
        temporary_file(host, "/home/dev/long", "".join(f"host{number}.example\n" for number in range(count)) + OTHER)

    write(100_000)
    box = host.container(network=(network := host.network("-odeny=@~/long")))
    assert box(switches) and box(attempt, dial, OTHER) == "EACCES"
    assert shown(host, "networks", network)["options"]["deny"] == "(100001 rules)"
    write(200_000)
    assert "at most 200000 rules" in refusal(host, "bypassctl", "policy", network, "deny", "@~/long")


def test_dbus_and_varlink_show_and_edit_it(host):
    network = host.network()
    [path] = bus(host, ROOT, "Manager.GetNetwork", network)
    call = "busctl", "--user", "-j", "call", "io.bypassd.Bypass1", path, "io.bypassd.Bypass1.Network"
    host.user.run(*call, "AddRules", "sast", "deny", 2, "A.example", "private", 0)
    varlink(host, "AddRules", network=network, list="allow_from", rules=["192.0.2.0/24"])
    varlink(host, "RemoveRules", network=network, rules=["private"])
    host.user.run(*call, "SetPolicyMode", "s", "audit")
    rules = [["deny", "a.example", 0], ["allow_from", "192.0.2.0/24", 0]]
    assert json.loads(host.user.out(*call, "GetPolicy", "u", 0))["data"] == [
        "audit",
        {"allow_from": 1, "deny": 1},
        rules,
    ]
    assert [list(rule.values()) for rule in varlink(host, "GetPolicy", network=network)["rules"]] == rules
