"""Ways to start containers, and the checks that the tests of Podman's features make on each."""

import json

from harness.host import unique
from harness.net import FAR, dial, new_port, ping, switched, switches, visit
from harness.place import from_caller
from harness.scope import defer
from harness.servers import reporting
from harness.wait import wait_for

RECORDS = "/run/user/1000/bypassd/namespaces"
# Results of `traffic`.
SWITCHED = {"out": True, "in": f"switched {FAR}"}
UNSWITCHED = {"out": False, "in": f"unswitched {FAR}"}
# With Podman's own port helper.
STOCK = {"out": False, "in": "unswitched container"}
# With a user namespace, Podman runs the hook before the plugin. Without, after it.
CRUN, RUNC, KEEP_ID = "--runtime=crun", "--runtime=runc", "--userns=keep-id"


def traffic(box, port, inner=8000):
    """Whether a connection to far is switched, and how a client from far arrives through the host's `port`."""
    with box.serve(reporting, inner):
        return {"out": box(switches), "in": box.host.testbed.far(visit, box.host.address, port)}


def probe(host):
    """A shell command for a container, which prints whether a connection to far is switched."""
    code = "from harness.net import switches; print(f'switched={switches()}')"
    return f'HARNESS_HOST={host.name} PYTHONPATH={host.testbed.inside}/tests python3 -Sc "{code}"'


def published(host, *args, **options):
    """A container, and the host's port that leads to its port 8000."""
    port = new_port()
    return host.container(f"-p{port}:8000", *args, **options), port


def slim_container(host, *args):
    """A container that needs no copy of the large image, whatever its user namespace."""
    box = host.planned_container()
    host.podman("run", "-d", f"--name={box.name}", "-v/share:/share", *args, *host.slim_image(), *box.command)
    return box.wait()


def pod(host, *args):
    """Make a pod, until the test ends, and give its name."""
    name = unique("pod")
    host.podman("pod", "create", "--network=fast", *args, name)
    defer(host.podman, "pod", "rm", "--force", "--ignore", "--time=0", name)
    return name


def configure(host, text):
    """Add to the user's containers.conf, until the test ends."""
    defer(host.user.run, "rm", host.user.write("/home/dev/.config/containers/containers.conf.d/test.conf", text))


def holding(address, port):
    """Keep one connection to an echo server. Yields whether it is switched, and then its state whenever told to."""
    with dial(address, port) as sock:
        assert ping(sock) == "ping"
        yield switched(sock)
        while True:
            from_caller()
            try:
                yield {"ping": "open", "nothing": "silent", "": "closed"}[ping(sock)]
            except ConnectionError:
                yield "reset"


def state_of(held):
    held.send(None)
    return held.result()


def records(host):
    """The daemon's records, by the name of the container that owns the namespace."""
    lines = host.user.sh(f"for file in {RECORDS}/*.json; do cat $file || true; echo; done").splitlines()
    return {record["name"]: record for record in map(json.loads, filter(None, lines))}


def reason(box):
    """Why the daemon says that the whole container is unswitched. None if it is supervised."""
    members = (member for record in records(box.host).values() for member in record["containers"])
    return {member["name"]: member["unsupervised"] for member in members}.get(box.name, "not recorded")


def await_log(box, text):
    """Wait for a line about the container in the daemon's journal."""

    def logged():
        return any(box.name in line and text in line for line in box.host.journal().splitlines())

    wait_for(logged, what=f'"{text}" in the journal')
