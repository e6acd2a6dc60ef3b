"""`Rig` is a network with a given `local=` option, a client and a server. Also starts and stops the root helper."""

import itertools

from compliance.cases import SUBJECT, on_neighbour
from harness.scope import defer
from local.ends import End, accepting, dialling, is_paired, warm

WAYS = ["bridge", "pair", "sockmap"]
SOCKET, SERVICE = "bypassd-sockmap.socket", "bypassd-sockmap.service"
NUMBERS = itertools.count(1)


def start_helper(host):
    """Until the scope ends. The service is started too, since a busy machine may take longer than a join waits."""
    defer(stop_helper, host)
    host.root.run("systemctl", "start", SOCKET, SERVICE)


def stop_helper(host):
    host.root.run("systemctl", "stop", SOCKET, SERVICE)


def helper_pid(host):
    return int(host.root.out("systemctl", "show", "--property=MainPID", "--value", SERVICE))


class Rig:
    """To the compliance suite's code in these containers, the server is both far and the subject."""

    def __init__(self, host, way, *options):
        number = next(NUMBERS)
        self.host, self.way, self.prefixes = host, way, (f"10.201.{number}.", f"fd00:201:{number}::")
        subnets = f"--subnet={self.prefixes[0]}0/24", f"--subnet={self.prefixes[1]}/64"
        self.network = host.network(*subnets, f"--opt=local={way}", *options)
        self.numbers, self.address, self.address6 = itertools.count(2), *(f"{prefix}2" for prefix in self.prefixes)
        self.server, self.client = self.container(name=SUBJECT), self.container(name=on_neighbour.name)

    def container(self, *args, name=None):
        number = next(self.numbers)
        ip, ip6 = (f"{prefix}{number}" for prefix in self.prefixes)
        far = f"--env=HARNESS_FAR={self.address} {self.address6}", f"--env=HARNESS_FAR_PLACE={SUBJECT}"
        network = f"{self.network}:ip={ip},ip6={ip6}"
        box = self.host.container("--cap-add=NET_ADMIN", *far, *args, network=network, name=name)
        box.address, box.address6 = ip, ip6
        return box

    def open(self, client=None, server=None, to=None, listening="0.0.0.0", options=()):
        """The client's end and the server's, whichever path the connection took."""
        server = server or self.server
        waiting = server.serve(accepting, listening, options)
        dialled = (client or self.client).serve(dialling, to or server.address, waiting.first)
        waiting.result()
        return End(dialled), End(waiting)

    def connect(self, way=None, cold=False, **options):
        """A connection that has taken this path. Unless `cold`, a joined one is already being redirected.

        A busy machine can make the daemon give up on its bridge check or on the helper, so this tries more than once.
        """
        way = way or self.way
        for _ in range(5 if way != "bridge" else 1):
            ends = self.open(**options)
            if cold:
                found, wanted = {end(is_paired) for end in ends}, way != "bridge"
            else:
                found, wanted = warm(*ends), way
            if found == {wanted}:
                return ends
        raise AssertionError(f"wanted {way}, and the ends found {found}")
