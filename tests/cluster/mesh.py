"""One multinode network, across the hosts that join it."""

import ipaddress
import itertools
import json

from cluster.programs import greeting, resolve
from harness.control import ctl
from harness.host import unique
from harness.net import visit
from harness.scope import defer
from harness.wait import poll, wait_for

PORT = 8000
# For whatever waits on Consul, or on a node's being given up. The benchmark has the real figures.
TIMEOUT = 90
NUMBERS = itertools.count()


class Mesh:
    def __init__(self, consul, ipv6=False, like=None):
        """`like` is another mesh, whose name and subnets this one takes."""
        number = 100 + next(NUMBERS) % 100
        self.consul, self.name = consul, like.name if like else unique("mesh")
        self.subnets = like.subnets if like else [f"10.{number}.0.0/16", f"fd00:{number}::/48"][: 1 + ipv6]

    def command(self, *args, **options):
        """An option whose value is None is left out."""
        options = {"mode": "multinode", "consul": self.consul.url, "cluster_subnet": ",".join(self.subnets)} | options
        flags = [f"--opt={name}={value}" for name, value in options.items() if value is not None]
        ipv6 = ["--ipv6"] if len(self.subnets) > 1 else []
        return ["podman", "network", "create", "--driver=bypass", *flags, *ipv6, *args, self.name]

    def try_join(self, host, *args, env=None, **options):
        defer(self.leave, host)
        return host.user.run(*self.command(*args, **options), check=False, env=env)

    def join(self, host, *args, **options):
        self.try_join(host, *args, **options).check()

    def refusal(self, host, *args, **options):
        """The complaint of a join that must fail, and leave no network behind."""
        result = self.try_join(host, *args, **options)
        assert result.returncode and self.name not in host.podman("network", "ls", "--quiet").split(), result
        return result.stderr

    def leave(self, host):
        host.user.run("podman", "network", "rm", "--force", "--time=0", self.name, check=False)

    def of(self, *hosts, **options):
        """Has the hosts join, and waits until each knows the others."""
        for host in hosts:
            self.join(host, **options)
        self.await_nodes(*hosts)
        return self

    def await_nodes(self, *hosts):
        """Until these hosts see each other alive, and no other."""
        want = sorted(host.address for host in hosts)
        for host in hosts:
            assert settles(want, self.alive, host) == want, f"as {host.name} sees it"

    def nodes(self, host):
        return ctl(host, "nodes", self.name)["nodes"]

    def alive(self, host):
        """The addresses of the hosts that this one takes for alive."""
        listed = [node for node in ctl(host, "nodes")["nodes"] if node["network"] == self.name]
        return sorted(node["address"].rsplit(":", 1)[0] for node in listed if node["alive"])

    def node_port(self, host):
        [node] = wait_for(lambda: [node for node in self.nodes(host) if node["this_host"]])
        return int(node["address"].rsplit(":", 1)[1])

    def lease(self, host):
        """The subnets of Podman's network on the host."""
        [network] = json.loads(host.podman("network", "inspect", self.name))
        return [ipaddress.ip_network(entry["subnet"]) for entry in network["subnets"]]

    def unleased_address(self, host):
        """An address of the cluster that no node has leased."""
        leases = {subnet for node in self.nodes(host) for subnet in node["subnets"]}
        parts = ipaddress.ip_network(self.subnets[0]).subnets(new_prefix=24)
        return next(str(part[9]) for part in parts if str(part) not in leases)

    def listed(self, host, box):
        """The ports of a container that the host's daemon has from the catalog."""
        found = (entry["address"].rsplit(":", 1) for entry in ctl(host, "endpoints", self.name)["endpoints"])
        return sorted(int(port) for address, port in found if address == box.address)

    def container(self, host, *args, **options):
        return self.locate(host.container(*args, network=self.name, **options))

    def locate(self, box):
        """Gives the container its `address` and `address6`."""
        settings = box.inspect()["NetworkSettings"]["Networks"][self.name]
        box.address, box.address6 = settings["IPAddress"], settings["GlobalIPv6Address"]
        return box

    def server(self, host, *args, **options):
        """A container that greets each visitor of PORT, in either family."""
        box = self.container(host, *args, **options)
        box.serve(greeting, box.name, PORT)
        return box


def settles(want, function, *args):
    """`eventually`, with the longer timeout that a cluster needs."""
    return poll(lambda: function(*args), lambda got: got == want, TIMEOUT)


def knows(client, server):
    """Whether the client comes to find the server by its name."""
    found = settles([server.address], client, resolve, server.name)
    if found != [server.address]:
        # This tells a name that the daemon lacks from one that Podman's resolver does not serve.
        script = "bypassctl endpoints; tail $XDG_RUNTIME_DIR/containers/networks/aardvark-dns/*; pgrep -a aardvark"
        print(found, client.host.user.run("sh", "-c", script, check=False).stdout, client.host.journal(everything=True))
    return found == [server.address]


def greeted(client, server, port=PORT):
    """What `greeting` tells this client over IPv4."""
    return f"{server.name} at {server.address}:{port} greets {client.address}"


def reaches(client, server, port=PORT):
    return client(visit, server.address, port) == greeted(client, server, port)


def await_reach(*boxes):
    """Until each of these servers reaches each other one."""
    for client, server in itertools.permutations(boxes, 2):
        want = greeted(client, server)
        assert settles(want, client, visit, server.address, PORT, 2) == want
