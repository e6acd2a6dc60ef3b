"""Real tshark and Suricata, on a capture and in line."""

import re
import socket

from harness.control import diagnosis, refusal
from harness.host import unique
from harness.net import ECHO, FAR, FAR6, new_port, visit
from harness.scope import defer
from harness.wait import eventually, wait_for
from intercept.sites import ask, connect_tls, conversing, signer
from intercept.test_inspect import last_refusal
from stress import outages

RULE = '{} http any any -> any any (msg:"a secret"; http.uri; content:"forbidden"; sid:1;)\n'
INLINE = """%YAML 1.1
---
af-packet:
  - {interface: inspect0, copy-iface: inspect1, copy-mode: ips, cluster-id: 1, threads: 1}
  - {interface: inspect1, copy-iface: inspect0, copy-mode: ips, cluster-id: 2, threads: 1}
stream: {inline: auto}
"""
BRIDGE = """ip link add both type bridge; ip link set both up
    ip link set inspect0 master both; ip link set inspect1 master both"""
# It upgrades to a WebSocket, and sends back each message. mitmproxy has brought the library.
WEBSOCKETS = """import socket, ssl, sys, wsproto
from wsproto.events import AcceptConnection, Message, Request
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[2])
with socket.create_server(("", int(sys.argv[1]))) as server:
    tls = context.wrap_socket(server.accept()[0], server_side=True)
    peer = wsproto.WSConnection(wsproto.ConnectionType.SERVER)
    while data := tls.recv(4096):
        peer.receive_data(data)
        for event in peer.events():
            tls.sendall(peer.send(AcceptConnection() if isinstance(event, Request) else Message(event.data)))
"""


class Capture:
    """`bypassctl capture` into a file, by a pipe whose reader may stall until the end."""

    def __init__(self, host, box, stalls=False):
        self.host, self.name = host, f"/tmp/{unique('capture')}"
        defer(host.user.sh, f"rm -rf {self.name} {self.name}.*")
        command = f"(echo $BASHPID >{self.name}.pid; exec bypassctl capture {box.name} -w - 2>{self.name}.said)"
        reader = f"until [ -e {self.name}.go ]; do sleep 0.1; done; cat" if stalls else "cat"
        self.job = host.user.spawn("bash", "-c", f"{command} | ({reader}) >{self.name}")
        wait_for(lambda: "Capturing" in self.said())

    def said(self):
        return self.host.user.run("cat", f"{self.name}.said", check=False).stdout

    def stop(self):
        self.host.user.sh(f"kill -TERM $(cat {self.name}.pid); touch {self.name}.go")
        self.job.result()

    def tshark(self, *arguments):
        return self.host.user.out("tshark", "-r", self.name, *arguments)


def websocket(port):
    with connect_tls(port, address=FAR) as tls:
        headers = "Upgrade: websocket", "Connection: Upgrade", "Sec-WebSocket-Version: 13", "Host: far.test"
        tls.sendall("\r\n".join(["GET / HTTP/1.1", *headers, f"Sec-WebSocket-Key: {'A' * 22}==\r\n\r\n"]).encode())
        assert b" 101 " in (reply := tls.recv(1000)), reply
        tls.sendall(b"\x81\x85\0\0\0\0hello")
        return tls.recv(100)


def test_tshark_and_suricata_read_a_capture(host, far, sites, inspected):
    box, other = host.container(network=(network := inspected())), host.container(network=network)
    python = host.testbed.call("mitmproxy").strip().replace("mitmdump", "python")
    far.spawn(python, "-c", WEBSOCKETS, port := new_port(), f"{sites.directory}/good.pem", port=port)
    capture = Capture(host, box)
    assert box.out("curl", "-4s", sites.url) == box.out("curl", "-6s", sites.url) == "the page"
    box.run("curl", "-4", "--http1.1", f"{sites.url}forbidden")
    other.run("curl", f"{sites.url}unseen")
    assert box(visit, FAR, ECHO) == "ping" and box(websocket, port) == b"\x81\5hello"
    capture.stop()

    assert capture.tshark("-Yhttp2.headers.path", "-Tfields", "-ehttp2.headers.path").split() == ["/", "/"]
    assert "the page" in capture.tshark("-qzfollow,http2,ascii,0,1")
    assert capture.tshark("-otcp.check_checksum:TRUE", "-Y_ws.expert.severity >= warning") == ""
    own = box.inspect()["NetworkSettings"]["Networks"][network]["IPAddress"]
    assert capture.tshark('-Yframe contains "ping"', "-Tfields", "-eip.src").split() == [own, FAR]
    assert capture.tshark("-Ywebsocket").count("\n") == 1 and capture.tshark('-Yframe contains "unseen"') == ""
    host.user.write(f"{capture.name}.rules", RULE.format("alert"))
    host.user.sh(f"mkdir {capture.name}.d; suricata -r {capture.name} -S {capture.name}.rules -l {capture.name}.d")
    assert f"-> {FAR}:{sites.web}" in host.user.out("grep", "a secret", f"{capture.name}.d/fast.log")


def echoes_much(port, size):
    with connect_tls(port) as tls, tls.makefile("rb") as replies:
        for number in range(size >> 16):
            tls.sendall(block := number.to_bytes(4) * (1 << 14))
            assert replies.read(len(block)) == block


def test_a_reader_that_stalls_holds_nothing_up_and_what_it_misses_is_counted(host, sites, inspected):
    box, size = host.container(network=inspected()), 32 << 20
    capture = Capture(host, box, stalls=True)
    box(echoes_much, sites.echoing().port, size)
    capture.stop()
    missed = int(re.search(r"(\d+) bytes missed", capture.said())[1])
    assert missed > 0 and missed + sum(map(int, capture.tshark("-Tfields", "-etcp.len").split())) == 2 * size
    assert "-o inspect=RULES" in refusal(host, "bypassctl", "capture", host.container().name, "-w/tmp/none")


def test_suricata_in_line_stops_one_request_and_passes_others(host, sites, inspected):
    box = host.container(network=inspected(f"inspect_through={(name := unique('ids'))}"))
    get = "curl", "-s", "--http1.1", "--max-time"
    assert box.run(*get, 20, sites.url, check=False).returncode == 35
    assert last_refusal(host, box, "is not running") and name in diagnosis(host)["monitor"]

    # The host's programs include Suricata.
    monitor = host.container("-v/usr:/usr:ro", "--cap-add=NET_ADMIN,NET_RAW", network="none", name=name)
    monitor.write("/tmp/inline.yaml", INLINE)
    monitor.write("/tmp/rules", RULE.format("drop"))
    assert box.run(*get, 20, sites.url, check=False).returncode == 35 and last_refusal(host, box, "pass frames")
    monitor.spawn("suricata", "--af-packet", "-c/tmp/inline.yaml", "-S/tmp/rules", "-l/tmp")
    assert eventually("the page", lambda: box.run(*get, 20, sites.url, check=False).stdout) == "the page"
    assert box.run(*get, 2, f"{sites.url}forbidden-in-line", check=False).returncode == 28
    assert box.out(*get, 20, "-6", f"{sites.url}?harmless") == "the page"
    requests = sites.far.out("cat", f"{sites.directory}/access.log")
    assert "harmless" in requests and "forbidden-in-line" not in requests


def sniffing():
    """Yields the addresses of the first frame with the marker."""
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as wire:
        wire.bind(("inspect0", 3))
        yield
        while b"marker" not in (frame := wire.recv(2000)):
            pass
        yield socket.inet_ntop(socket.AF_INET6, frame[24:40]) if frame[0] >> 4 == 6 else socket.inet_ntoa(frame[16:20])


def test_a_monitor_may_start_first_and_nothing_passes_once_it_stops(host, sites, inspected):
    monitor, server = host.container("--cap-add=NET_ADMIN,NET_RAW"), sites.echoing()
    box = host.container(network=inspected(f"inspect_through={monitor.name}"))
    wait_for(lambda: "inspect1" in monitor.out("ip", "link"))
    monitor.sh(BRIDGE)
    sniffer, talk = monitor.serve(sniffing), box.serve(conversing, server.port)
    outages.kill(host)
    assert ask(talk, b"marker") == b"marker" and sniffer.result() in (FAR, FAR6)
    box(echoes_much, server.port, 4 << 20)
    monitor.remove()
    heard = len(ask(server))
    assert box(signer, server.port) == "failed" and len(ask(server)) == heard
