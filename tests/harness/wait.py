"""Waiting for conditions."""

import time

# Seconds for something that must happen. Only a failing test waits this long, so it allows for a very busy machine.
TIMEOUT = 45


def poll(function, good, seconds):
    deadline, pause = time.monotonic() + seconds, 0.005
    while not good(got := function()) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return got


def eventually(want, function, *args, seconds=TIMEOUT):
    """Call until the result is `want` or time is up, and give the last result: `assert eventually(1, f) == 1`."""
    return poll(lambda: function(*args), lambda got: got == want, seconds)


def wait_for(function, *args, seconds=TIMEOUT, what=None):
    """Call until the result is true, and give it. Fails when time is up."""
    if not (got := poll(lambda: function(*args), bool, seconds)):
        raise TimeoutError(f"waited {seconds} s in vain for {what or function.__qualname__}; last result: {got!r}")
    return got
