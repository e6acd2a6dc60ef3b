"""Running commands and Python functions elsewhere: as a host's user or root, on the machine `far`, or in a container.

Each of these is a `Place`, and runs an agent (agent.py). A function that the agent has started is a `Job`.
"""

import contextlib
import os
import socket
from pathlib import Path

from harness import commands, gateway, wire
from harness.scope import defer
from harness.wait import wait_for

# In an agent, the run's directory under /share, which holds the copy of the tests and every agent's socket.
RUN = Path(__file__).parent.parent.parent


class RemoteError(AssertionError):
    """A function failed in another place. The message holds its traceback."""


class Job(contextlib.AbstractContextManager):
    """A function at work in another place. Closing or dropping the job ends it, with all that it started."""

    def __init__(self, place, function, args, kwargs, timeout):
        self.label, self.timeout = f"{function.__name__} in {place.name}", timeout
        self.channel = place.call(function.__module__)
        wire.send(self.channel.fileno(), (function, args, kwargs))
        defer(self.close)

    def result(self, timeout=None):
        """What the function returns, or the next value that it yields."""
        timeout = timeout or self.timeout
        if not wire.readable(self.channel, timeout):
            raise TimeoutError(f"{self.label} gave no result in {timeout} s")
        try:
            kind, value = wire.receive(self.channel.fileno())
        except (EOFError, ConnectionError):
            kind, value = "error", "the agent has gone"
        if kind == "error":
            raise RemoteError(f"{self.label}: {value}")
        return value

    def send(self, value):
        """Give a value to the function, which waits for it with `from_caller()`."""
        wire.send(self.channel.fileno(), value)

    def close(self):
        with self.channel, contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_WR)
            while wire.readable(self.channel, 15) and self.channel.recv(65536):
                pass

    def __exit__(self, *_):
        self.close()


def from_caller():
    """In a job: wait for the caller's next `job.send(value)`, and give the value."""
    return wire.receive(wire.CALLER)


class Place:
    def __init__(self, name, directory=RUN):
        self.name, self.socket_path = name, directory / "agents" / name

    def __reduce__(self):
        """A place can be an argument: the receiver finds the agent's socket by its own path."""
        return Place, (self.name,)

    def __repr__(self):
        return f"<{self.name}>"

    def call(self, module=""):
        """A channel to a new process of the agent's, which has imported the module. With none, a dead channel."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                gateway.send_to_agent(self.socket_path, module, theirs)
                return ours
            except OSError:
                ours.close()
                for path in self.socket_path.with_name(gateway.GATEWAYS).glob("*"):
                    if channel := gateway.call_through(path, self.name, module):
                        return channel
                raise

    def alive(self):
        with contextlib.suppress(OSError), self.call():
            return True
        return False

    def wait(self, seconds=60):
        """Wait for the agent, as after a container's restart."""
        wait_for(self.alive, seconds=seconds, what=f"the agent in {self.name}")
        return self

    def start(self, function, *args, timeout=120, **kwargs):
        """Start a module-level function here. Arguments and results are pickled."""
        return Job(self, function, args, kwargs, timeout)

    def __call__(self, function, *args, **kwargs):
        """Run a module-level function here, and give its result."""
        with self.start(function, *args, **kwargs) as job:
            return job.result()

    def serve(self, generator, *args, **kwargs):
        """Start a generator function, and wait for its first `yield`, whose value becomes the job's `first`."""
        job = self.start(generator, *args, **kwargs)
        job.first = job.result()
        return job

    def run(self, *command, check=True, stdin="", env=None, timeout=120):
        """Run a command to its end, and give its returncode, stdout and stderr (stripped)."""
        result = self(commands.execute, commands.words(command), stdin, env, timeout, True, timeout=timeout + 10)
        return result.check() if check else result

    def out(self, *command, **options):
        """The output of a command that must succeed."""
        return self.run(*command, **options).stdout

    def sh(self, script, **options):
        return self.out("sh", "-ec", script, **options)

    def spawn(self, *command, port=None):
        """Start a command in the background, and wait until `port` listens. `result()` waits for the command's end."""
        return self.serve(commands.background_command, commands.words(command), port)

    def write(self, path, text, mode=0o644):
        return self(commands.write, str(path), text, mode)


# For code that runs in an agent. Tests get the same places from their fixtures.
HOST_NAME = os.environ.get("HARNESS_HOST", "a")
on_far = Place(os.environ.get("HARNESS_FAR_PLACE", "far"))
on_host, on_host_as_root = Place(f"{HOST_NAME}-user"), Place(f"{HOST_NAME}-root")
