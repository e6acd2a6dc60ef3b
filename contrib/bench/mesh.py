"""A network that spans hosts, and the Consul behind it."""

from functools import cache

from contenders import BYPASSD, Contender
from hosts import CLEANUP, FAR_IP, Host, testbed
from shell import Shell, far_shell

CONSUL_PORT = 8500
CONSUL = f"http://{FAR_IP}:{CONSUL_PORT}"


@cache
def consul() -> Shell:
    """Starts Consul on the testbed's machine `far`, and returns a shell there."""
    shell = CLEANUP.enter_context(far_shell())
    addresses = ["-bind", FAR_IP, "-client", FAR_IP, "-http-port", CONSUL_PORT]
    quiet = ["-log-level=warn", "-disable-host-node-id", "-hcl", "disable_update_check=true"]
    shell.start(testbed.run("consul", timeout=600), "agent", "-dev", *addresses, *quiet)
    shell.sh(f"until curl --silent {CONSUL}/v1/catalog/nodes | grep -q {FAR_IP}; do sleep 0.1; done", timeout=60)
    return shell


def node(host: Host, url: str = CONSUL) -> Contender:
    options = "--opt=mode=multinode", f"--opt=consul={url}", "--opt=cluster_subnet=10.90.0.0/16"
    return Contender(BYPASSD.name, "mesh", ("--driver=bypass", *options), host=host, needs=consul)


def encrypted_node(host: Host) -> Contender:
    options = "mode=multinode", f"consul={CONSUL}", "cluster_subnet=10.93.0.0/16", "encrypt=on"
    creation = "--driver=bypass", *(f"--opt={option}" for option in options)
    return Contender("encrypted", "encrypted", creation, host=host, needs=consul)
