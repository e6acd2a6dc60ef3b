"""Every intended difference between a bypass network and a stock bridge network. No case allows for any other."""

import dataclasses


@dataclasses.dataclass
class Differs:
    """What a case wants on each network."""

    why: str
    stock: object
    bypass: object


class OneOf:
    """For the stock side only, where the result depends on how its proxies are scheduled."""

    __hash__ = None

    def __init__(self, *results):
        self.results = results

    def __eq__(self, got):
        return got in self.results

    def __repr__(self):
        return " or ".join(map(repr, self.results))


def difference(why):
    return lambda *, stock, bypass: Differs(why, stock, bypass)


CLIENT_ADDRESS = difference("A server sees its clients' real addresses, not the container's own.")
ABORT = difference("A reset reaches the other end as a reset, where stock's proxies may make it an end of file.")
HIDDEN = difference("Switched connections are missing from the container's `ss`, captures and interface counters.")
LOCAL_PORT = difference("Unless the program binds first, a switched connection's local port is from the host's range.")
GUARDED = difference("A switched socket shows its guard, and the program cannot give it a device or a source route.")
RESET = difference("A switched connection that a new rule or route would block is reset, where stock would stall.")
ONE_LISTENER = difference("The kernel allows a process one seccomp listener, so a program cannot add its own.")
INTERRUPTED = difference("A trapped call can fail with EINTR under a signal handler that lacks SA_RESTART.")
RESTARTED = difference("Under SA_RESTART, a signal does not end an accept or connect that has a time limit.")
RECYCLED = difference("A switched socket that is used again after it has closed is a new one, for the caller alone.")
UNSEEN = difference("The switch misses a copy in flight, and epoll entries under a closed number or in a passed epoll.")
SHAPED = difference("Traffic control keeps new connections on the bridge, but does not touch those already switched.")
SOCKETCALL_NUMBER = difference("socketcall with a number that no call has fails with ENOSYS, not EINVAL.")
DIRECT_RELAYED = difference("With accept=direct, clients on the host and in its containers have the host's address.")
DIRECT_GUARDED = difference("With accept=direct, the listener shows its guards, and the program cannot change them.")
DIRECT_PEER = difference("With accept=direct, a local client's own end and the server's are two connections.")
DIRECT_CLOSED = difference("With accept=direct, the first local client after the listener has closed is not refused.")
DIRECT_BACKLOG = difference("With accept=direct, a full backlog keeps clients in their handshake, as on the host.")
