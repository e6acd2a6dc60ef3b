"""One container's start costs the daemon nothing for the others, and hides no change from them."""

from harness.control import talking, talks
from harness.net import ECHO, new_port, switches
from harness.wait import wait_for
from stress import watch

ROOTLESS = "podman unshare --rootless-netns"
BAN = f"insert rule inet netavark FORWARD tcp dport {ECHO} reject"


def is_reset(job):
    try:
        return not talks(job)
    except AssertionError as error:
        return "ConnectionResetError" in str(error)


def test_starts_wake_no_other_supervisor_but_a_users_rule_does(fresh_host):
    host = fresh_host
    box = host.container(network=(network := host.network()))
    job, thread = box.serve(talking), (host.daemon_pid(), box.inspect()["Id"][:12])
    assert job.first[0]
    [before] = host.root(watch.sleeps, *thread)
    for _ in range(8):
        last = host.container(f"-p{new_port()}:80", network=network)
    # Each of its event sockets reports once.
    assert host.root(watch.sleeps, *thread)[0] - before <= 6
    assert last(switches) and talks(job)
    host.user.sh(f"{ROOTLESS} nft {BAN}")
    assert wait_for(is_reset, job)
