"""Running programs in the place where this code runs."""

import contextlib
import dataclasses
import os
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

from harness.wait import wait_for
from harness.wire import readable


@dataclasses.dataclass
class Result:
    command: str
    returncode: int
    stdout: str
    stderr: str

    def check(self):
        if self.returncode:
            raise AssertionError(f"`{self.command}` ended with {self.returncode}:\n{self.stdout}\n{self.stderr}")
        return self


def words(command):
    return [str(word) for word in command]


def memory_file(text=""):
    """Not a pipe, which a daemon that the command leaves behind would hold open."""
    file = open(os.memfd_create("harness"), "w+", errors="replace")  # noqa: SIM115
    file.write(text)
    file.seek(0)
    return file


def contents(file):
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace").strip()


def ends(process, seconds):
    """Popen.wait polls when it has a timeout, which would add up to 50 ms to every command."""
    handle = os.pidfd_open(process.pid)
    try:
        return readable(handle, seconds)
    finally:
        os.close(handle)


def execute(command, stdin="", env=None, timeout=120, detach=False):
    """With `detach`, what the command leaves running outlives the job."""
    command, env = words(command), os.environ | (env or {})
    with memory_file(stdin) as source, memory_file() as out, memory_file() as err:
        process = subprocess.Popen(command, stdin=source, stdout=out, stderr=err, env=env, start_new_session=detach)
        if ends(process, timeout):
            return Result(shlex.join(command), process.wait(), contents(out), contents(err))
        (os.killpg if detach else os.kill)(process.pid, signal.SIGKILL)
        process.wait()
        raise TimeoutError(f"`{shlex.join(command)}` took over {timeout} s:\n{contents(out)}\n{contents(err)}")


def output(*command, stdin="", timeout=120):
    """All that a command prints, whether it fails or not."""
    result = execute(command, stdin, timeout=timeout)
    return f"{result.stdout}\n{result.stderr}".strip()


def sh(script):
    return execute(["sh", "-ec", script]).check().stdout


@contextlib.contextmanager
def change(do, undo):
    sh(do)
    try:
        yield
    finally:
        sh(undo)


def write(path, text, mode=0o644):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    os.chmod(path, mode)
    return str(path)


def config(name, text):
    return write(f"{tempfile.gettempdir()}/{name}", text)


def listening(port):
    tables = (Path("/proc/thread-self/net", name).read_text() for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines())
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def daemon(port, *command):
    """Start a server, and wait until it listens. It ends with the job."""
    with memory_file() as log:
        process = subprocess.Popen(words(command), stdout=log, stderr=log)
        wait_for(lambda: listening(port) or process.poll() is not None, seconds=60, what=f"{command[0]} to listen")
        assert listening(port), f"{command[0]} does not listen: {contents(log)}"
    return process


def background_command(command, port):
    with memory_file() as log:
        process = daemon(port, *command) if port else subprocess.Popen(words(command), stdout=log, stderr=log)
        yield process.pid
        yield Result(shlex.join(words(command)), process.wait(), contents(log), "")
