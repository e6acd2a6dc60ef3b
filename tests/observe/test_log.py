"""The connection log, in the real journal."""

import ctypes
import json
import time

import pytest

from harness.control import ROOT, bus, declared_fields, following, log, refusal, until, varlink
from harness.host import IMAGE, unique
from harness.net import ECHO, FAR, HOST, WEB, new_port, own_addresses, visit
from harness.scope import defer
from harness.wait import poll, wait_for
from observe.traffic import echoing_in_turn, exchanges, holding
from ports.clients import exchange, udp_reporting
from stress import outages

PR_SET_NAME = 15
NAME = b"\x1b[2J\nA=<b>\xff"


@pytest.fixture(scope="module")
def logged(host):
    return host.network("-olog=all")


def records(host, box, count, **wanted):
    def read():
        return [record for record in log(host, box.name) if wanted.items() <= record.items()]

    found = poll(read, lambda found: len(found) >= count, 20)
    assert len(found) == count, log(host, box.name)
    return found


def test_each_path_has_its_record(host, far, logged):
    tcp, udp = new_port(), new_port()
    box = host.container(f"-p{tcp}:8000", f"-p{udp}:8000/udp", network=logged)
    neighbour = host.container(network=logged)
    box.serve(echoing_in_turn, 8000)
    box.serve(udp_reporting, 8000)
    [own], [other] = box(own_addresses), neighbour(own_addresses)
    box(exchanges, 1, 1000)
    far(exchanges, 1, 2000, HOST, tcp)
    neighbour(exchanges, 1, 3000, own, 8000)
    far(exchange, HOST, udp, b"ping")

    [outward] = records(host, box, 1, direction="out", event="close")
    assert (outward["peer"], outward["path"], outward["verdict"]) == (f"{FAR}:{ECHO}", "host", "allowed")
    assert outward["local"].startswith(f"{own}:") and outward["program"] == "python3"
    assert outward["bytes_sent"] == 1000 and outward["bytes_received"] in (999, 1000) and outward["duration_usec"] > 0
    [inward] = records(host, box, 1, direction="in", event="close")
    assert inward["local"] == f"{own}:8000" and inward["peer"].startswith(f"{FAR}:") and inward["bytes_sent"] == 2000
    [bridged] = records(host, neighbour, 1, event="close")
    assert (bridged["path"], bridged["reason"], bridged["bytes_sent"]) == ("bridge", "podman-network", 3000)
    assert bridged["local"].startswith(f"{other}:") and bridged["peer"] == f"{own}:8000"
    [relayed] = records(host, box, 1, protocol="udp")
    assert (relayed["event"], relayed["path"]) == ("open", "relay") and relayed["peer"].startswith(f"{FAR}:")

    assert set(outward) == declared_fields(host)["LogRecord"]
    assert outward in varlink(host, "ReadLog", container=box.name)["records"]
    [[newest]] = bus(host, ROOT, "Manager.ReadLog", neighbour.name, "1h", 1)
    assert newest["bytes_sent"] == "3000"
    assert f"{FAR}:{ECHO}" in host.user.out("journalctl", "--user", f"BYPASSD_CONTAINER={box.name}")


def test_a_relayed_client_has_its_bytes(host, far):
    box = host.container(f"-p{(port := new_port())}:8000", network=host.network("-olog=all", "-omode=egress"))
    box.serve(echoing_in_turn, 8000)
    far(exchanges, 1, 2000, HOST, port)
    [record] = records(host, box, 1, event="close")
    assert [record[key] for key in ("path", "reason", "bytes_sent", "bytes_received")] == ["relay", "mode", 2000, 2000]


def test_a_long_connection_has_a_start_and_an_end_across_a_crash(host, logged):
    box = host.container(network=logged)
    held = box.serve(holding, 1, 1000)
    [start] = records(host, box, 1, event="open")
    outages.kill(host)
    held.send(True)
    [end] = records(host, box, 1, event="close")
    assert [end[key] for key in ("local", "program", "bytes_sent")] == [start["local"], "python3", 2000]
    assert end["duration_usec"] == end["time_usec"] - start["time_usec"]


def test_a_container_that_has_gone_is_found_by_name_and_time(host, logged):
    name = unique("brief")
    host.podman("run", "--rm", f"--name={name}", f"--network={logged}", IMAGE, "curl", "-s", f"{FAR}:{WEB}")
    wait_for(lambda: [record for record in log(host, name, "--since=1h") if record["bytes_received"]])
    assert f"{name} (curl): tcp " in host.user.out("bypassctl", "log", name)
    assert log(host, name, f"--since=@{time.time() + 5:.0f}") == []
    assert "write 1h" in refusal(host, "bypassctl", "log", "--since=whenever")


@pytest.mark.parametrize(("level", "events"), [("off", []), ("denied", ["refused"]), ("all", ["close", "refused"])])
def test_the_level_chooses_the_records(host, far, logged, level, events):
    box = host.container(f"-p{(port := new_port())}:8000", network=host.network(f"-olog={level}"))
    box(exchanges, 1, 1000)
    assert far(visit, HOST, port) == "dropped"
    # Records are written in order, so the others are there once this one is.
    last = host.container(network=logged)
    last(exchanges, 1, 1000)
    records(host, last, 1, event="close")
    found = [record for record in log(host, box.name) if record["event"] != "open"]
    assert sorted(record["event"] for record in found) == events
    assert all(record["reason"] == "no-listener" for record in found if record["verdict"] == "refused")


def test_a_flood_is_bounded_and_counted(host, logged):
    box = host.container(network=logged)
    defer(outages.restart, host)
    box(exchanges, 5000, 1)

    def tally():
        found = log(host, box.name)
        return sum(record["event"] == "close" for record in found), sum(record["left_out"] or 0 for record in found)

    written, left_out = poll(tally, lambda got: sum(got) == 5000, 20)
    assert written + left_out == 5000 and 1000 <= written < left_out


def exchange_as(name):
    ctypes.CDLL(None).prctl(PR_SET_NAME, name)
    exchanges(1, 1)


def test_a_programs_name_stays_text_while_the_log_is_followed(host, logged):
    box = host.container(network=logged)
    stream = host.user.serve(following, "bypassctl", "log", box.name, "--follow", "--json")
    box(exchange_as, NAME)
    assert until(stream, lambda record: record["event"] == "close")[-1]["program"] == "\\u{1b}[2J\\nA=<b>\ufffd"
    raw = host.user.out("journalctl", "--user", "-n1", "-ojson", f"BYPASSD_CONTAINER={box.name}")
    assert "A" not in json.loads(raw) and "\x1b" not in host.user.out("bypassctl", "log", box.name)
