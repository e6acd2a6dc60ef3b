"""Options of `podman run` that change who the program is, or which filter it gets."""

import pytest

from harness.net import switches
from podman.checks import SWITCHED, published, traffic

OPTIONS = {
    "locked-down": "--user=nobody --read-only --init --cap-drop=all --security-opt=no-new-privileges",
    "auto": "--userns=auto",
    "privileged": "--privileged --userns=keep-id",
    "unconfined": "--security-opt=seccomp=unconfined --user=1234",
}


@pytest.mark.parametrize("runtime", ["crun", "runc"])
@pytest.mark.parametrize("name", OPTIONS)
def test_container_and_exec_are_switched(host, name, runtime):
    box, port = published(host, f"--runtime={runtime}", *OPTIONS[name].split())
    assert traffic(box, port) == SWITCHED
    assert box.exec()(switches)
