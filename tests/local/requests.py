"""Talking to the root helper as the daemon does."""

import json
import socket

from harness.wait import PATIENCE

PATH = "/run/bypassd-sockmap.sock"


class Helper(socket.socket):
    def __init__(self):
        super().__init__(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.settimeout(PATIENCE)
        self.connect(PATH)
        self.greeting = self.answer()

    def answer(self):
        return json.loads(self.recv(65536) or b'{"Err": "hung up"}')

    def ask(self, request, *ends):
        """Gives "ok", or the helper's complaint."""
        ours, tray = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours, tray:
            socket.send_fds(ours, [b"null"], [end.fileno() for end in ends])
            socket.send_fds(self, [json.dumps(request).encode()], [tray.fileno()])
            return self.answer().get("Err", "ok")


def greeting():
    with Helper() as helper:
        return helper.greeting
