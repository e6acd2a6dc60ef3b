"""A program's own Landlock rules hold, though the daemon makes its `connect` and its `bind`."""

import os
import socket
import struct
import tempfile
import threading

from compliance.calls import finish_connect, in_child, libc, start_connect
from compliance.cases import bridged_case, case, on_bypass, switched_case
from compliance.peers import arrivals, counting_server
from harness.net import ECHO, FAR, attempt, dial, ping, switched, switches, tcp
from harness.place import on_far

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
PATH_BENEATH, NET_PORT = 1, 2
MAKE_SOCK, BIND_TCP, CONNECT_TCP = 1 << 9, 1, 2
PR_SET_NO_NEW_PRIVS, RLIMIT_LOCKS = 38, 10


def restrict(connect=(), bind=(), directory=None):
    """From now on this thread may use these ports alone, and make socket files only in that directory."""
    handled = struct.pack("QQ", MAKE_SOCK, BIND_TCP | CONNECT_TCP)
    rules = [
        (NET_PORT, struct.pack("QQ", right, port))
        for right, ports in ((CONNECT_TCP, connect), (BIND_TCP, bind))
        for port in ports
    ]
    rules += [(PATH_BENEATH, struct.pack("=Qi", MAKE_SOCK, os.open(directory, os.O_PATH)))] if directory else []
    rule_set = libc("syscall", CREATE_RULESET, handled, len(handled), 0)
    assert all(libc("syscall", ADD_RULE, rule_set, *rule, 0) == 0 for rule in rules), rule_set
    assert (libc("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), libc("syscall", RESTRICT_SELF, rule_set, 0)) == (0, 0)
    os.close(rule_set)


@case((["EACCES"] * 2, 0, 0))
def test_a_forbidden_connect_sends_nothing():
    with on_far.serve(counting_server) as server:
        restrict(connect=[ECHO])
        results = [attempt(dial, FAR, server.first), start_connect(server.first)[1]]

        def child():
            assert start_connect(server.first)[1] == "EACCES"

        return results, os.waitpid(in_child(child), 0)[1], arrivals(server)


@switched_case(("ping", "ok"))
def test_an_allowed_connect_is_switched():
    restrict(connect=[ECHO])
    return ping(dial()), finish_connect(start_connect(ECHO)[0])


@bridged_case(("EACCES", "ping", False))
def test_lowering_its_limits_frees_no_process():
    restrict(connect=[ECHO])
    assert libc("setrlimit", RLIMIT_LOCKS, bytes(16)) == 0
    return start_connect(ECHO + 1)[1], ping(sock := dial()), switched(sock)


@case(["ok", "EACCES", "ok", "EACCES"])
def test_bind():
    allowed, other = tempfile.mkdtemp(), tempfile.mkdtemp()
    restrict(bind=[8000, 8001], directory=allowed)
    restrict(bind=[8000, 8002], directory="/")
    results = [attempt(tcp().bind, ("0.0.0.0", port)) for port in (8000, 8001)]
    return results + [attempt(socket.socket(socket.AF_UNIX).bind, f"{directory}/a") for directory in (allowed, other)]


@case((["EACCES"], "ok", True))
def test_one_threads_rules_leave_the_others_free():
    results = []
    thread = threading.Thread(target=lambda: (restrict(), results.append(start_connect(ECHO)[1])))
    thread.start()
    thread.join()
    return results, attempt(tcp().bind, ("0.0.0.0", 8003)), switches() == on_bypass()
