"""One instance of contrib/testbed, with a copy of the tests where all its machines see them."""

import os
import shutil
import subprocess
from pathlib import Path

from harness import commands, gateway, servers
from harness.host import Host
from harness.place import Place
from harness.scope import defer
from harness.wait import wait_for

TESTS = Path(__file__).resolve().parent.parent
CHECKOUT = TESTS.parent
SCRIPT = CHECKOUT / "contrib/testbed/testbed"
DEV = 1000
KEEP = os.environ.get("TESTBED_KEEP") == "1"
# Unless it is empty, the hosts are virtual machines with this kernel.
KERNEL = os.environ.get("TESTBED_KERNEL", "")
# Every host that is up, for the report of a failed test.
HOSTS = []


class Testbed:
    """`directory` is the run's directory on this machine, and `inside` the same one on the testbed's machines."""

    __test__ = False
    inside = "/share/run"

    def __init__(self, suffix=""):
        parts = os.environ.get("TESTBED_NAME", "test"), os.environ.get("PYTEST_XDIST_WORKER"), suffix
        self.name, self.checkout, self.kernel = "-".join(filter(None, parts)), CHECKOUT, KERNEL
        self.share = Path(self.call("share"))
        self.directory, self.far = self.share / "run", None
        if not KEEP:
            self.call("down")
            defer(self.call, "down")

    def command(self, *args):
        return commands.words(["env", f"TESTBED_NAME={self.name}", SCRIPT, *args])

    def call(self, *args, timeout=1500):
        """Run a verb of the testbed script."""
        return commands.execute(self.command(*args), timeout=timeout, detach=True).check().stdout

    def stage(self):
        shutil.rmtree(self.directory, ignore_errors=True)
        shutil.copytree(TESTS, self.directory / "tests", ignore=shutil.ignore_patterns("__pycache__", "node_modules"))
        (self.directory / "agents").mkdir()
        # Containers' users write here too, whatever their ids: agents' sockets, compiled modules, results.
        for directory, _, files in os.walk(self.directory):
            os.chmod(directory, 0o777)
            for file in files:
                os.chown(Path(directory, file), DEV, DEV)
        (self.directory / "agents" / gateway.GATEWAYS).symlink_to("../../gateways")

    def place(self, name, host):
        """A place whose agent is yet to be started, with its `command`."""
        place = Place(name, self.directory)
        place.command = ["python3", f"{self.inside}/tests/harness/agent.py", f"{self.inside}/agents/{name}", host]
        return place

    def launch(self, place, launcher):
        """Start the place's agent behind a command. Gives a function that stops it."""
        return self.keep_running([*launcher, *place.command, "--until-eof"], place.alive, f"the agent in {place.name}")

    def launch_gateway(self, host):
        """For a virtual machine, before its agents. Gives a function that stops it."""
        program = "python3", f"{self.inside}/tests/harness/gateway.py", f"{self.inside}/agents"
        path = self.share / "gateways" / host
        return self.keep_running(self.command("root", host, *program), lambda: gateway.answers(path), "the gateway")

    def keep_running(self, command, ready, what):
        """Start a command that ends with its input, and wait until it is ready."""
        log, command = commands.memory_file(), commands.words(command)
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)

        def stop():
            with log:
                process.stdin.close()
                if process.poll() is None and not commands.ends(process, 10):
                    process.kill()
                process.wait()

        wait_for(lambda: ready() or process.poll() is not None, seconds=60, what=what)
        assert ready(), f"{what} did not start: {commands.contents(log)}"
        return stop

    def boot(self, name, keep=False):
        """A host with nothing installed, deleted when the scope ends."""
        if not keep:
            self.call("down", name)
            defer(self.call, "down", name)
        self.call("up", name)
        if not self.far:
            self.stage()
            self.far = self.place("far", name)
            defer(self.launch(self.far, self.command("far")))
            self.far.serve(servers.default_servers)
            if KERNEL:
                self.far.serve(gateway.serve, "/share/gateway", f"{self.inside}/agents")
                # An emulated processor would take seconds over each file.
                self.far.run("python3", "-m", "compileall", "-q", f"{self.inside}/tests")
        host = Host(self, name)
        HOSTS.append(host)
        defer(HOSTS.remove, host)
        defer(host.check_health)
        return host

    def main_host(self, newer_podman=False):
        """Host `a`, ready for use."""
        host = self.boot("a", keep=KEEP)
        if newer_podman:
            host.use_newer_podman()
        if KEEP:
            host.tidy()
        if os.environ.get("TESTBED_INSTALL") != "0":
            host.install()
        return host
