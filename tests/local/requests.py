"""A client of the root helper, bypassd-sockmap, that sends requests as the daemon does."""

import json
import socket

from harness.wait import TIMEOUT

PATH = "/run/bypassd-sockmap.sock"


class Helper(socket.socket):
    def __init__(self):
        super().__init__(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.settimeout(TIMEOUT)
        self.connect(PATH)
        self.greeting = self.answer()

    def answer(self):
        return json.loads(self.recv(65536) or b'{"Err": "hung up"}')

    def ask(self, request, *ends):
        """Gives "ok", or the helper's complaint."""
        ours, carrier = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours, carrier:
            socket.send_fds(ours, [b"null"], [end.fileno() for end in ends])
            socket.send_fds(self, [json.dumps(request).encode()], [carrier.fileno()])
            return self.answer().get("Err", "ok")


def greeting():
    with Helper() as helper:
        return helper.greeting
