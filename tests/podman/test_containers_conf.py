"""bypassd reads the files and the keys of containers.conf that Podman reads. Its bridge driver is the reference."""

from harness.scope import defer
from podman.checks import KEEP_ID

VERSION_FILE = "/run/user/1000/bypassd/podman-version"


def configure_for_all(host, name, text):
    defer(host.root.run, "rm", host.root.write(f"/etc/containers/{name}", text))


def pool_in_use(host):
    """Of a pool in a drop-in and one in the file for rootless users, the one that both drivers take subnets from."""
    for name, pool in ("containers.conf.d/pools.conf", "172.28"), ("containers.rootless.conf", "172.29"):
        configure_for_all(host, name, f'[Network]\nDefault_Subnet_Pools = [{{BASE = "{pool}.0.0/16", Size = 26}}]\n')
    networks = host.network(driver="bridge"), host.network()
    stock, ours = host.podman("network", "inspect", "--format={{(index .Subnets 0).Subnet}}", *networks).split()
    assert ours == stock.replace(".0/26", ".64/26")
    return stock.removesuffix(".0.0/26")


def test_keys_count_in_any_case_and_podman_5_4_has_no_file_for_rootless_users(host):
    assert pool_in_use(host) == "172.28"


def test_podman_is_asked_for_its_version_once_and_only_if_that_matters(host):
    def start():
        """Only the hook runs, with its empty environment."""
        host.container(KEEP_ID, network="stock").remove()
        return host.user.run("sh", "-c", f"stat --format=%y {VERSION_FILE} && cat {VERSION_FILE}", check=False).stdout

    host.systemctl("start", "bypassd.socket")
    host.user.run("rm", "-f", VERSION_FILE)
    assert start() == ""
    configure_for_all(host, "containers.rootless.conf", "")
    first = start()
    assert first.endswith(host.podman("--version")) and start() == first
