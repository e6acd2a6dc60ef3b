"""A network that spans hosts, and the Consul behind it."""

from functools import cache

from contenders import BYPASSD, Contender
from rig import FAR_IP, UNTIL_THE_END, Host, testbed
from shell import Shell, far_shell

CONSUL_PORT = 8500
CONSUL = f"http://{FAR_IP}:{CONSUL_PORT}"


@cache
def consul() -> Shell:
    """Starts the server on `far`, and gives a shell beside it."""
    beside = UNTIL_THE_END.enter_context(far_shell())
    addresses = ["-bind", FAR_IP, "-client", FAR_IP, "-http-port", CONSUL_PORT]
    quiet = ["-log-level=warn", "-disable-host-node-id", "-hcl", "disable_update_check=true"]
    beside.start(testbed.run("consul", timeout=600), "agent", "-dev", *addresses, *quiet)
    beside.sh(f"until curl --silent {CONSUL}/v1/catalog/nodes | grep -q {FAR_IP}; do sleep 0.1; done", timeout=60)
    return beside


def node(host: Host, url: str = CONSUL) -> Contender:
    options = "--opt=mode=multinode", f"--opt=consul={url}", "--opt=cluster_subnet=10.90.0.0/16"
    return Contender(BYPASSD.name, "mesh", ("--driver=bypass", *options), host=host, needs=consul)
