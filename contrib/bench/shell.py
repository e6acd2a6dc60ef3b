"""A shell that stays open where loads run, so that a short load does not wait for Podman each time."""

import os
import re
import select
import shlex
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from hosts import Executor, Failure, far

END = re.compile(rb"\n== exit (\d+)\n")
# The statuses of `timeout` when it has ended a command.
TIMED_OUT = 124, 137
LOG = "/tmp/background.log"


@dataclass(frozen=True)
class Shell(Executor):
    """`run` sends a command to the open shell. `command` still builds the command line for a separate process."""

    process: "subprocess.Popen[bytes]"

    def send(self, line: str, timeout: float) -> tuple[int, str]:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            self.process.stdin.write(f"{line}\nprintf '\\n== exit %d\\n' $?\n".encode())
        output, deadline = b"", time.monotonic() + timeout
        while not (end := END.search(output)):
            if not select.select([self.process.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
                # A late answer would be taken for the next command's.
                self.process.kill()
                raise Failure("stalled, so its shell was killed")
            if not (more := os.read(self.process.stdout.fileno(), 1 << 16)):
                raise Failure(f"the shell ended: {output.decode(errors='replace').strip()[-400:]}")
            output += more
        return int(end[1]), output[: end.start()].decode(errors="replace").strip()

    def run(self, *words: object, timeout: float = 120) -> str:
        command = shlex.join(map(str, words))
        status, output = self.send(f"timeout --kill-after=1 {timeout:.1f} {command} </dev/null 2>&1", timeout + 10)
        if status in TIMED_OUT:
            raise Failure(f"stalled: `{command}` took over {timeout:.0f} s")
        if status:
            raise Failure(f"`{command}` failed: {' '.join(output.split())[-200:]}")
        return output

    def start(self, *words: object) -> None:
        """Leaves a command running until the shell ends, with its output in LOG."""
        self.send(f"{shlex.join(map(str, words))} </dev/null &>>{LOG} &", 60)


@contextmanager
def shell(launcher: list[str], executor: Executor) -> Iterator[Shell]:
    """Runs bash behind `launcher`. `executor` starts separate processes in the same container or machine."""
    pipe = subprocess.PIPE
    # In a session of its own the shell survives a Ctrl-C, so that it can be closed in order.
    process = subprocess.Popen(
        [*launcher, "bash"], bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
    )
    try:
        opened = Shell(executor.prefix, process)
        opened.send("true", 120)
        yield opened
    finally:
        try:
            process.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            process.kill()


@contextmanager
def far_shell() -> Iterator[Shell]:
    # In a PID namespace, so that all it has started ends with it.
    with shell(far.command("unshare", "--pid", "--kill-child"), far) as opened:
        yield opened
