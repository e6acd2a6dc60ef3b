"""Clean-up. What a test starts ends with that test; what a module's fixture starts ends with that module."""

import contextlib

STACKS = []


@contextlib.contextmanager
def scope():
    with contextlib.ExitStack() as stack:
        STACKS.append(stack)
        stack.callback(STACKS.remove, stack)
        yield


def defer(function, *args, **kwargs):
    """Call the function when the current test ends, pass or fail. In an agent, ending the job is the clean-up."""
    if STACKS:
        STACKS[-1].callback(function, *args, **kwargs)


@contextlib.contextmanager
def until_session_ends():
    """For a session fixture that is first asked for in mid-run: what it starts here lasts as long as it does."""
    STACKS.append(STACKS[0])
    try:
        yield
    finally:
        STACKS.pop()
