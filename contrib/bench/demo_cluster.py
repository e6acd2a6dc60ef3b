"""Joins three throwaway hosts into one network, and reaches Redis on one of them by name from the others."""

import shlex

from hosts import A, B, C, Host, boot, say, testbed, throwaway_hosts
from mesh import CONSUL, consul, node

HOSTS = A, B, C


def show(host: Host, *words: str) -> str:
    print(f"\n{host.name}$ {shlex.join(words)}", flush=True)
    print(output := host.user.run(*words), flush=True)
    return output


def main() -> None:
    with throwaway_hosts("demo-cluster"):
        for host in HOSTS:
            boot(host)
        say(f"Starting Consul at {CONSUL}")
        consul()
        for host in HOSTS:
            show(host, "podman", "network", "create", *node(host).creation or (), "mesh")
        run = "podman", "run", "--network=mesh"
        show(A, *run, "--detach", "--name=redis", "apps", "redis-server", "--protected-mode", "no")
        consul().sh(f"until curl --silent {CONSUL}/v1/catalog/services | grep -q redis; do sleep 0.1; done", timeout=60)
        show(B, *run, "--rm", "apps", "redis-cli", "-h", "redis", "set", "greeting", "hello from b")
        show(C, *run, "--rm", "apps", "redis-cli", "-h", "redis", "get", "greeting")
        show(
            C,
            *run,
            "--rm",
            "apps",
            "sh",
            "-c",
            "hostname -i; redis-cli -h redis client info | grep -oP l?addr=[0-9.:]+",
        )
        show(B, "bypassctl", "nodes")
        show(B, testbed.run("consul"), "catalog", "services", f"-http-addr={CONSUL}")
    print(
        "\nRedis published no port, and saw its client's container address. `make bench ARGS=across` gives the speed."
    )


if __name__ == "__main__":
    main()
