"""hold_tls.py IP PORT COUNT: makes a request on each of COUNT connections, and keeps them until its input ends."""

import resource
import socket
import ssl
import sys


def main() -> None:
    address, port, count = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    context, held = ssl.create_default_context(cafile="/etc/bypassd/ca.pem"), []
    for _ in range(int(count)):
        held.append(tls := context.wrap_socket(socket.create_connection((address, int(port))), server_hostname=address))
        tls.sendall(b"GET / HTTP/1.1\r\nHost: far\r\n\r\n")
        tls.recv(4096)
    print(len(held), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
