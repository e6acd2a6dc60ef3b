"""A multinode network works with Consul's ACLs and TLS, set by the variables that the `consul` command reads."""

import re

import pytest

from cluster.consul import Consul
from cluster.mesh import Mesh, await_reach, knows
from harness.control import NAME, ROOT, temporary_file
from harness.net import FAR
from harness.testbed import CHECKOUT
from stress import outages

EXPIRED = "-not_before 20200101000000Z -not_after 20210101000000Z"
WRONG = "0badc0de-0bad-c0de-0bad-c0de0badc0de"


@pytest.fixture(scope="module")
def consul(testbed, nodes):
    return Consul(testbed, secure=True)


def token_by_the_manual(consul, mesh):
    """A token with just the rights that the manual asks for."""
    [rules] = re.findall(r"```hcl\n(.*?)```", (CHECKOUT / "docs/multinode.md").read_text(), re.S)
    return consul.token_for(rules.replace("mesh", mesh.name))


def all_that_shows(mesh, host):
    return "\n".join(
        [
            host.podman("network", "inspect", mesh.name),
            host.user.sh("podman inspect $(podman ps -q); cat ~/.local/share/containers/storage/networks/*.json"),
            host.user.sh(
                "for command in status nodes endpoints; do bypassctl --json $command; done; bypassctl metrics"
            ),
            host.user.out(
                "busctl", "--user", "call", NAME, ROOT, "org.freedesktop.DBus.ObjectManager", "GetManagedObjects"
            ),
            host.systemctl("show", "bypassd.service"),
            host.journal(everything=True),
        ]
    )


def test_a_token_a_token_file_and_tls_each_let_a_node_in_and_no_token_shows(consul, nodes):
    mesh = Mesh(consul)
    token, file = token_by_the_manual(consul, mesh), "/home/dev/consul.token"
    temporary_file(nodes[1], file, f"{token}\n")
    tls = {"CONSUL_CACERT": consul.ca, "CONSUL_CLIENT_CERT": consul.certificate, "CONSUL_CLIENT_KEY": consul.key}
    by_address = {"CONSUL_HTTP_ADDR": consul.url.removeprefix("http://"), "CONSUL_HTTP_TOKEN_FILE": file}
    mesh.join(nodes[0], env={"CONSUL_HTTP_TOKEN": token})
    mesh.join(nodes[1], env=by_address, consul=None)
    mesh.join(nodes[2], env=tls | {"CONSUL_HTTP_TOKEN": token}, consul=consul.tls_url)
    # Neither a later `podman run` nor a new daemon has those variables.
    for node in nodes:
        outages.restart(node)
    boxes = [mesh.server(node) for node in nodes]
    await_reach(*boxes)
    for one, other in zip(boxes, boxes[1:] + boxes[:1], strict=True):
        assert knows(one, other)

    for node in nodes:
        assert token not in all_that_shows(mesh, node)
        exposed = f"find ~/.local/state/bypassd /run/user/1000/bypassd -type f -perm /077 | xargs -r grep -l {token}"
        assert node.user.run("sh", "-c", exposed, check=False).stdout == ""


def test_acls_keep_the_clusters_secret(consul, nodes):
    mesh = Mesh(consul)
    mesh.join(nodes[0], env={"CONSUL_HTTP_TOKEN": consul.token})
    reader = consul.token_for('node_prefix "" { policy = "read" } service_prefix "" { policy = "read" }')
    assert any(mesh.name in key for key in consul.api("kv/?keys"))
    assert "token" in mesh.refusal(nodes[1], env={"CONSUL_HTTP_TOKEN": reader}).lower()


def test_a_wrong_token_is_reported_at_create_and_not_repeated(consul, host):
    mesh = Mesh(consul)
    for env in {}, {"CONSUL_HTTP_TOKEN": WRONG}:
        complaint = mesh.refusal(host, env=env)
        assert "CONSUL_HTTP_TOKEN" in complaint and WRONG not in complaint
    assert "/no/such/file" in mesh.refusal(host, env={"CONSUL_HTTP_TOKEN_FILE": "/no/such/file"})
    for url in f"{consul.url}?token={WRONG}", consul.url.replace("//", f"//me:{WRONG}@"):
        assert WRONG not in mesh.refusal(host, consul=url)
    assert WRONG not in host.journal()


def test_a_token_in_the_url_is_taken_out_of_it(consul, host):
    mesh = Mesh(consul).of(host, consul=f"{consul.url}?token={consul.token}")
    mesh.container(host)
    assert consul.token not in all_that_shows(mesh, host)


def test_a_token_in_a_label_is_taken_out_of_it(consul, host):
    mesh = Mesh(consul)
    mesh.join(host, f"--label=io.bypassd.consul={consul.url}?token={consul.token}", consul=None)
    mesh.await_nodes(host)
    shown = host.podman("network", "inspect", mesh.name)
    assert f'"io.bypassd.consul": "{consul.url}"' in shown and consul.token not in shown


def test_a_server_that_fails_tls_verification_is_refused_unless_verification_is_off(consul, host):
    mesh = Mesh(consul)
    env = {"CONSUL_HTTP_TOKEN": consul.token, "CONSUL_CLIENT_CERT": consul.certificate, "CONSUL_CLIENT_KEY": consul.key}
    for more in {}, {"CONSUL_CACERT": consul.ca, "CONSUL_TLS_SERVER_NAME": "another.example"}:
        assert "certificate" in mesh.refusal(host, env=env | more, consul=consul.tls_url).lower()
    unchecked = {"CONSUL_HTTP_ADDR": consul.tls_url.removeprefix("https://"), "CONSUL_HTTP_SSL": "true"}
    mesh.join(host, env=env | unchecked | {"CONSUL_HTTP_SSL_VERIFY": "false"}, consul=None)
    mesh.await_nodes(host)


def test_an_authority_that_has_expired_is_refused(consul, host):
    mesh, expired = Mesh(consul), f"{consul.directory}/expired-ca.pem"
    key = consul.ca.replace(".pem", "-key.pem")
    host.root.sh(f"openssl x509 -in {consul.ca} -key {key} {EXPIRED} -out {expired}")
    env = {"CONSUL_HTTP_TOKEN": consul.token, "CONSUL_CLIENT_CERT": consul.certificate, "CONSUL_CLIENT_KEY": consul.key}
    complaint = mesh.refusal(host, env=env | {"CONSUL_CACERT": expired}, consul=consul.tls_url)
    assert "certificate expired" in complaint and "renew" in complaint
    # As while an authority is being replaced.
    both = f"{consul.directory}/both.pem"
    host.root.sh(f"cat {expired} {consul.ca} >{both}")
    mesh.join(host, env=env | {"CONSUL_CACERT": both}, consul=consul.tls_url)


class SelfSignedConsul(Consul):
    """`ca` is the server's own certificate. `dates` are options for openssl."""

    def __init__(self, host, dates):
        self.host, self.dates = host, dates
        super().__init__(host.testbed, secure=True)

    def make_certificates(self):
        self.ca, key = f"{self.directory}/server.pem", f"{self.directory}/server-key.pem"
        self.host.root.sh(
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=consul {self.dates} "
            f"-addext subjectAltName=IP:{FAR} -keyout {key} -out {self.ca}"
        )
        return {"cert_file": self.ca, "key_file": key}


@pytest.mark.parametrize("expired", [False, True])
def test_a_self_signed_server_is_trusted_until_it_expires(host, expired):
    consul = SelfSignedConsul(host, EXPIRED if expired else "-days 1")
    env = {"CONSUL_HTTP_TOKEN": consul.token, "CONSUL_CACERT": consul.ca}
    result = Mesh(consul).try_join(host, env=env, consul=consul.tls_url)
    assert (bool(result.returncode), "certificate expired" in result.stderr) == (expired, expired), result
