"""A record that cannot be saved changes nothing for its container, and the log and the status tell the truth."""

import os
import signal
import time

from harness.control import refusal, shown
from harness.host import IMAGE, unique
from harness.net import new_port, switches
from harness.scope import defer
from harness.wait import eventually, wait_for
from stress import outages, watch

RECORDS = watch.RUNTIME / "namespaces"


def reason(host, box):
    return (shown(host, "containers", box.name) or {}).get("reason")


def test_a_mode_that_cannot_be_saved_holds_and_is_saved_by_the_next_try(host):
    network = host.network()
    box = host.container(network=network)
    record = RECORDS / f"{box.inspect()['Id']}.json"
    assert box(switches)
    defer(host.user.run, "chmod", "u+w", RECORDS)
    host.user.run("chmod", "u-w", RECORDS)
    assert f"cannot write {record}" in refusal(host, "bypassctl", "set-mode", network, "off")
    assert eventually(False, box, switches) is False
    host.user.run("chmod", "u+w", RECORDS)
    assert '"mode":"off"' not in host.user.out("cat", record)
    host.user.run("bypassctl", "set-mode", network, "off")
    assert '"mode":"off"' in host.user.out("cat", record)
    assert not box(switches)


def test_a_container_that_ends_while_the_records_file_system_is_full_leaves_no_file(fresh_host):
    host = fresh_host
    host.user.run("mkdir", "-p", RECORDS)
    host.root.run("mount", "-t", "tmpfs", "-o", "size=64k,uid=1000", "records", RECORDS)
    box, since = host.container(), time.time()
    assert host.user.run("sh", "-c", f"head -c 1M /dev/zero >{RECORDS}/filler", check=False).returncode
    host.user(outages.send, box.inspect()["State"]["Pid"], signal.SIGKILL)
    wait_for(lambda: "No space left" in watch.log(host, since))
    box.remove()
    assert eventually(["filler"], host.user, os.listdir, str(RECORDS)) == ["filler"]


def test_the_log_calls_only_a_container_that_joined_later_unswitched(host):
    """The port helper steps into the namespace of a container that is starting, and must not pass for it."""
    name, since = unique("brief"), time.time()
    run = f"podman run --rm --name={name} --network=fast -p{new_port()}:80 {IMAGE} true"
    host.user.sh(f"for _ in $(seq 20); do {run}; done")
    connected_later = host.container(network="stock")
    host.podman("network", "connect", "fast", connected_later.name)
    wait_for(lambda: f"{connected_later.name} runs unswitched: it joined" in watch.log(host, since))
    assert f"{name} runs unswitched" not in watch.log(host, since)


def test_a_container_that_started_while_the_daemon_hung_says_so(host):
    """With a user namespace of its own the hook asks first, and otherwise the plugin."""
    host.systemctl("start", "bypassd")
    host.slim_image()
    with outages.frozen(host):
        boxes = [host.container(), host.container("--userns=keep-id")]
    for box in boxes:
        assert eventually("no-answer", reason, host, box) == "no-answer"
        assert not box(switches)
    host.podman("restart", "--time=0", boxes[0].name)
    assert boxes[0].wait()(switches)
