"""Runs the commands of the guides in docs/guides, and checks that they do what the guides say."""

import json
import os
import re
import shutil
import socket
import subprocess

import pytest

from harness.control import ctl, log, shown
from harness.host import IMAGE
from harness.net import FAR
from harness.scope import defer
from harness.wait import eventually, wait_for
from intercept.sites import Sites
from policy.repositories import make_repositories
from policy.servers import name_server

NGINX, PYTHON, SURICATA = "docker.io/library/nginx", "docker.io/library/python", "docker.io/jasonish/suricata"
# The hosts have no sudo, so root's agent runs what follows it.
SUDO = "/usr/local/bin/sudo"
ROOT_SHELL = "/run/root-shell"
SUDO_SCRIPT = f'''#!/usr/bin/python3
import json, socket, sys
with socket.socket(socket.AF_UNIX) as sock:
    sock.connect("{ROOT_SHELL}")
    socket.send_fds(sock, [json.dumps(sys.argv[1:]).encode()], [0, 1, 2])
    sys.exit(sock.recv(1)[0])
'''


def running_as_root():
    with socket.create_server(ROOT_SHELL, family=socket.AF_UNIX) as server:
        shutil.chown(ROOT_SHELL, "dev")
        yield
        while True:
            with server.accept()[0] as sock:
                command, streams, *_ = socket.recv_fds(sock, 4096, 3)
                code = subprocess.run(
                    ["systemd-run", "--quiet", "--pipe", *json.loads(command)],
                    stdin=streams[0],
                    stdout=streams[1],
                    stderr=streams[2],
                ).returncode
                for stream in streams:
                    os.close(stream)
                sock.send(bytes([code]))


@pytest.fixture(scope="module")
def machine(testbed):
    """A host with Debian's nginx under the name of the usual image."""
    host = testbed.boot("b")
    host.install()
    recipe = f'FROM {IMAGE}\nCMD ["nginx", "-g", "daemon off;"]\n'
    host.podman("build", f"--tag={NGINX}", "-", stdin=recipe)
    host.root.write(SUDO, SUDO_SCRIPT, 0o755)
    host.root.serve(running_as_root)
    host.root.run("systemctl", "unmask", "nginx", "fail2ban")
    # Debian's own jail and site, which would need sshd and port 80.
    host.root.run("rm", "/etc/fail2ban/jail.d/defaults-debian.conf", "/etc/nginx/sites-enabled/default")
    # Quadlet waits for network-online.target, which these hosts never reach.
    host.systemctl("mask", "podman-user-wait-network-online")
    return host


def follow(host, name):
    """Writes each file of the guide and runs each block of commands. Yields what each of those prints."""
    text = (host.testbed.checkout / f"docs/guides/{name}.md").read_text()
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if language == "sh":
            yield host.user.out("bash", "-ec", block, env={"PATH": "/usr/local/bin:/usr/bin:/usr/sbin", "USER": "dev"})
        elif (path := block.split()[1]).startswith("~"):
            host.user.write(path.replace("~", "/home/dev"), block)
        else:
            host.root.write(path, block)


def status(far, host, port, path="/"):
    return far.run("curl", "-sm3", "-o/dev/null", "-w%{http_code}", f"{host.address}:{port}{path}", check=False).stdout


def switched_in(host, name):
    return (shown(host, "containers", name) or {"counts": {"switched_in": 0}})["counts"]["switched_in"]


def test_home_server_and_troubleshooting(machine, far):
    list(follow(machine, "home-server"))
    defer(machine.root.run, "systemctl", "stop", "fail2ban")
    defer(machine.systemctl, "stop", "web")
    assert eventually("200", status, far, machine, 80) == "200" and switched_in(machine, "web")
    assert wait_for(machine.user.out, "cat", "/home/dev/web-logs/access.log").startswith(f"{FAR} ")
    assert {port["host_port"] for port in ctl(machine, "status", "web")["containers"][0]["ports"]} == {80, 443}

    _, outward, inward, *_ = follow(machine, "troubleshooting")
    assert outward.startswith("Switched") and "it sees 192.0.2.7" in inward
    assert eventually("000", status, far, machine, 80, "/wp-login.php") == "000"
    [ban] = ctl(machine, "policy", "home")["rules"]
    assert (ban["list"], ban["rule"]) == ("deny_from", FAR) and ban["until"]
    machine.root.run("fail2ban-client", "unban", FAR)
    assert status(far, machine, 80) == "200"


def test_compose(machine):
    steps = follow(machine, "compose")
    assert "</html>" in next(steps)
    assert switched_in(machine, "shop-web") and wait_for(log, machine, "shop-web")
    list(steps)
    assert "shop" not in machine.podman("network", "ls")


def test_host_proxy(machine, far):
    *_, explained = follow(machine, "host-proxy")
    assert explained.startswith("Switched")
    assert eventually("200", status, far, machine, 8443) == "200" and status(far, machine, 8081) == "000"
    [own] = shown(machine, "containers", "app")["addresses"]
    assert wait_for(machine.podman, "exec", "app", "cat", "/var/log/nginx/access.log").startswith(own.split("/")[0])


def test_moving(machine, far):
    def is_switched(_):
        assert eventually("200", status, far, machine, 8082) == "200"
        return bool(switched_in(machine, "site"))

    assert list(map(is_switched, follow(machine, "moving"))) == [False, True, False]


@pytest.fixture(scope="module")
def internet(testbed, machine, far):
    """Makes far PyPI and GitHub, which the machine and its image of Python trust."""
    far.serve(name_server)
    sites = Sites(testbed, far, ["pypi.org", "*.pythonhosted.org", "github.com"], 443)
    machine.root.write("/etc/resolv.conf", f"nameserver {FAR}\n")
    # Podman's namespace keeps the name servers that it has started with.
    machine.podman("rm", "--all", "--force", "--time=0")
    machine.root.run("cp", sites.authority, "/etc/ssl/certs/tests.pem")
    recipe = f"FROM {IMAGE}\nRUN cat /ca.pem >>/etc/ssl/certs/ca-certificates.crt\nENV PIP_BREAK_SYSTEM_PACKAGES=1"
    machine.podman("build", "--network=none", f"-v{sites.authority}:/ca.pem", f"--tag={PYTHON}", "-", stdin=recipe)
    return sites


def test_sandbox(machine, internet):
    machine.root.run("chmod", "777", internet.directory)
    machine.container(network="none")(make_repositories, internet.directory, "https://files.pythonhosted.org")
    machine.root.sh(f"cd {internet.directory}; mkdir psf; mv sample.git psf/requests.git")
    installed, refused, allowed = follow(machine, "sandbox")
    assert "Successfully installed requests" in installed and "HEAD" in allowed
    assert "HEAD" not in refused and "Refused (policy)" in refused


def test_inspect(machine, internet):
    machine.user.spawn(machine.testbed.call("mitmproxy").strip(), "-m", "socks5@1080", "--ignore-hosts=.*", port=1080)
    # The host has Suricata, and the image gets it from there.
    copy = "cp /host/bin/suricata /usr/bin; cp -an /host/lib/*-linux-gnu /usr/lib"
    recipe = f'FROM {IMAGE}\nENTRYPOINT ["suricata"]\nRUN {copy}'
    machine.podman("build", "--network=none", "-v/usr:/host:ro", f"--tag={SURICATA}", "-", stdin=recipe)
    proxied, captured, _, guarded = follow(machine, "inspect")
    assert proxied.endswith("the page") and "GET /" in captured and guarded.splitlines() == ["the page", "stopped"]
