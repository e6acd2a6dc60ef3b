"""The virtual machine has the kernel that TESTBED_KERNEL names, and containers get the guard that it allows."""

from pathlib import Path

from harness.control import diagnosis, shown
from harness.net import switches
from harness.testbed import KERNEL

# The release, whether SELinux enforces, and a container's guard with the reason for it.
LANES = {
    "6.12": ((6, 12), False, ("seal", None)),
    # IP_LOCAL_PORT_RANGE came in 6.3, but Debian's 6.1 has it too.
    "6.1": ((6, 1), False, ("seal", None)),
    # See test_selinux.py for a daemon that can seal.
    "selinux": ((6, 12), True, ("pin", "selinux")),
}


def enforcing():
    switch = Path("/sys/fs/selinux/enforce")
    return switch.exists() and switch.read_text() == "1"


def test_the_host_has_the_lanes_kernel(host):
    assert (host.linux, host.root(enforcing)) == LANES[KERNEL][:2]


def test_a_container_is_switched_and_has_the_guard_that_the_kernel_allows(host):
    box = host.container()
    assert box(switches)
    status = shown(host, "containers", box.name)
    assert (status["guard"], status["guard_reason"]) == LANES[KERNEL][2]


def test_doctor_names_ptrace_scope_3_and_the_cure_works(fresh_host):
    fresh_host.root.run("sysctl", "kernel.yama.ptrace_scope=3")
    finding = diagnosis(fresh_host)["kernel"]
    assert "ptrace_scope to 2 or less" in finding and "reboot" in finding and "Linux 5" not in finding
    fresh_host.root.write("/etc/sysctl.d/yama.conf", "kernel.yama.ptrace_scope = 2\n")
    fresh_host.reboot()
    assert fresh_host.container()(switches)
