"""A kernel that lacks a feature. The daemon's own seccomp filter hides one from it."""

import time

from harness.host import UNIT
from harness.net import FAR, HOST, new_port, switches, visit
from harness.scope import defer
from harness.servers import reporting
from stress import watch

DROP_IN = watch.RUNTIME.parent / f"systemd/user/{UNIT}.d/without-kcmp.conf"


def test_containers_run_unswitched_and_the_log_names_the_feature(host, far):
    def apply(*command):
        host.user.run(*command)
        host.systemctl("daemon-reload")
        host.systemctl("restart", UNIT)

    since, port = time.time(), new_port()
    host.user.write(f"{DROP_IN}.new", "[Service]\nSystemCallFilter=~kcmp\nSystemCallErrorNumber=ENOSYS\n")
    defer(apply, "rm", "--force", DROP_IN)
    apply("mv", f"{DROP_IN}.new", DROP_IN)
    box = host.container(f"-p{port}:80")
    box.serve(reporting, 80)
    assert not box(switches)
    assert far(visit, HOST, port) == f"unswitched {FAR}"
    assert f"{box.name} runs unswitched: the kernel lacks kcmp" in watch.log(host, since)
