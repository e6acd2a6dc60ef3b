"""Asking the daemon, through busctl, varlinkctl and bypassctl."""

import json
import re
import subprocess
from xml.etree import ElementTree

from harness.net import ECHO, FAR, dial, ping, switched
from harness.place import from_caller
from harness.scope import defer

NAME, ROOT = "io.bypassd.Bypass1", "/io/bypassd/Bypass1"
INTERFACE, SOCKET = "io.bypassd.Bypass", "/run/user/1000/bypassd/io.bypassd.Bypass"


def ctl(host, *args, **options):
    return json.loads(host.user.out("bypassctl", "--json", *args, **options))


def refusal(host, *command, **options):
    result = host.user.run(*command, check=False, **options)
    assert result.returncode, result
    return result.stderr


def shown(host, kind, name):
    return next((item for item in ctl(host, "status")[kind] if item["name"] == name), None)


def bus(host, path, member, *args):
    signature = ["".join("u" if isinstance(arg, int) else "s" for arg in args)] if args else []
    interface, method = f"{NAME}.{member}".rsplit(".", 1)
    reply = host.user.out("busctl", "--user", "-j", "call", NAME, path, interface, method, *signature, *args)
    return json.loads(reply)["data"]


def properties(host, path, kind):
    call = ["call", NAME, path, "org.freedesktop.DBus.Properties", "GetAll", "s", f"{NAME}.{kind}"]
    return unwrap(json.loads(host.user.out("busctl", "--user", "-j", *call))["data"][0])


def unwrap(variants):
    return {name: variant["data"] for name, variant in variants.items()}


def varlink(host, method, **parameters):
    return json.loads(host.user.out("varlinkctl", "call", SOCKET, f"{INTERFACE}.{method}", json.dumps(parameters)))


def following(*command):
    """Yield each line of JSON that the command prints."""
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    yield
    for line in process.stdout:
        yield json.loads(line.lstrip("\x1e"))


def until(stream, matches):
    """All that a job yields, up to the first that matches."""
    seen = [stream.result()]
    while not matches(seen[-1]):
        seen.append(stream.result())
    return seen


def talking(address=FAR, port=ECHO):
    """Yield the ends of a connection that has carried 4 bytes each way, and then whether it carries 4 more."""
    with dial(address, port) as sock:
        assert ping(sock) == "ping"
        yield switched(sock), "{}:{}".format(*sock.getsockname())
        while from_caller():
            yield ping(sock) == "ping"


def talks(job):
    job.send(True)
    return job.result()


def temporary_file(host, path, text):
    host.user.write(path, text)
    defer(host.user.run, "rm", "-f", path)


def members(xml):
    """Our interfaces, without comments and in a fixed order of members."""

    def shape(node):
        return node.tag, sorted(node.attrib.items()), [shape(child) for child in node]

    ours = (node for node in ElementTree.fromstring(xml).findall("interface") if node.get("name").startswith(NAME))
    return {node.get("name"): sorted(map(shape, node)) for node in ours}


def served_interfaces(host, path):
    return members(host.user.out("busctl", "--user", "introspect", "--xml-interface", NAME, path))


def committed_interfaces(host):
    return members((host.testbed.checkout / f"dbus/{NAME}.xml").read_text())


def declared_fields(host):
    """Those of each type of the varlink interface, and of each method's reply."""
    description = host.user.out("varlinkctl", "introspect", SOCKET, INTERFACE)
    description = re.sub(r"#.*|(?<=: )\([^)]*\)", "", description)
    blocks = re.findall(r"(?:type (\w+)|method (\w+)\([^)]*\) ->) ?\(([^)]*)\)", description)
    return {kind or method: set(re.findall(r"(\w+):", fields)) for kind, method, fields in blocks}


def diagnosis(host, **options):
    """What is not in order, by check."""
    result = host.user.run("bypassctl", "doctor", "--json", check=False, **options)
    report = json.loads(result.stdout)
    assert result.returncode == (not report["healthy"])
    found = [check for check in report["checks"] if check["result"] != "ok"]
    assert all(check["cure"] for check in found)
    return {check["name"]: f"{check['result']}: {check['detail']}; {check['cure']}" for check in found}


def metrics(host, box):
    """A container's samples, by the metric's name without its prefix, followed by the values of its further labels."""
    pattern = rf'^bypassd_(\w+){{container="{box.name}",id="\w+"(.*)}} (\d+)$'
    samples = re.findall(pattern, host.user.out("bypassctl", "metrics"), re.M)
    return {" ".join([name, *re.findall(r'"(.+?)"', labels)]): int(value) for name, labels, value in samples}


def log(host, *args):
    return [json.loads(line) for line in host.user.out("bypassctl", "log", "--json", *args).splitlines()]
