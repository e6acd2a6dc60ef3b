"""A real Consul server on the machine `far`. It ends with the test, or the module, that made it."""

import json
import shutil
import ssl
import urllib.request
import uuid

from harness.host import unique
from harness.net import FAR, new_port
from harness.scope import defer, until_session_ends
from harness.wait import wait_for


def request(url, method, body, token):
    """The parsed reply, or None if Consul refuses or is not there."""
    data = None if body is None else json.dumps(body).encode()
    call = urllib.request.Request(url, data, {"X-Consul-Token": token}, method=method)
    try:
        with urllib.request.urlopen(call, timeout=10, context=ssl.create_default_context()) as reply:
            return json.loads(reply.read() or "true")
    except OSError:
        return None


class Consul:
    """`url` is its plain address. With `secure`, ACLs deny all by default, and `tls_url` wants a client certificate."""

    def __init__(self, testbed, secure=False):
        self.far, self.program, name = testbed.far, testbed.call("consul").strip(), unique("consul")
        self.files, self.directory = testbed.directory / name, f"{testbed.inside}/{name}"
        self.files.mkdir()
        self.port, self.token, self.job = new_port(), str(uuid.uuid4()) if secure else "", None
        self.url = f"http://{FAR}:{self.port}"
        ports = {"http": self.port, "server": new_port(), "serf_lan": new_port(), "serf_wan": -1, "dns": -1}
        settings = {
            "server": True,
            "bootstrap": True,
            "node_name": name,
            "node_id": str(uuid.uuid4()),
            "data_dir": f"{self.directory}/data",
            "bind_addr": FAR,
            "client_addr": FAR,
            "ports": ports,
            "disable_update_check": True,
            "performance": {"raft_multiplier": 1},
        }
        if secure:
            ports["https"] = new_port()
            self.tls_url = f"https://{FAR}:{ports['https']}"
            settings |= self.make_certificates()
            settings["acl"] = {"enabled": True, "default_policy": "deny", "tokens": {"master": self.token}}
        (self.files / "settings.json").write_text(json.dumps(settings))
        defer(self.stop)
        self.start()

    def make_certificates(self):
        create = f"{self.program} tls cert create"
        self.far.sh(
            f"cd {self.directory}; {self.program} tls ca create; {create} -server -additional-ipaddress={FAR}; "
            f"{create} -client; chmod 644 *.pem"
        )
        self.ca = f"{self.directory}/consul-agent-ca.pem"
        self.certificate, self.key = (f"{self.directory}/dc1-client-consul-0{end}.pem" for end in ("", "-key"))
        server = f"{self.directory}/dc1-server-consul-0"
        files = {"ca_file": self.ca, "cert_file": f"{server}.pem", "key_file": f"{server}-key.pem"}
        return files | {"verify_incoming_https": True}

    def start(self):
        # A test that starts it again must not take it along at its end.
        with until_session_ends():
            self.job = self.far.spawn(
                self.program, "agent", f"-config-file={self.directory}/settings.json", port=self.port
            )
        wait_for(self.api, "kv/ready", "PUT", seconds=60, what="Consul to take writes")

    def stop(self):
        if self.job:
            self.job.close()
            self.job = None

    def wipe(self):
        shutil.rmtree(self.files / "data")

    def api(self, path, method="GET", body=None):
        return self.far(request, f"{self.url}/v1/{path}", method, body, self.token)

    def cli(self, *args):
        return self.far.out(self.program, *args, env={"CONSUL_HTTP_ADDR": self.url, "CONSUL_HTTP_TOKEN": self.token})

    def instances(self, service):
        """Each has its Node, its Service and its Checks."""
        return self.api(f"health/service/{service}") or []

    def endpoints(self, address):
        """The instances of any service at a container's address, by port."""
        instances = (found for service in self.api("catalog/services") or {} for found in self.instances(service))
        return {found["Service"]["Port"]: found for found in instances if found["Service"]["Address"] == address}

    def token_for(self, rules):
        policy = self.api("acl/policy", "PUT", {"Name": unique("policy"), "Rules": rules})
        return self.api("acl/token", "PUT", {"Policies": [{"ID": policy["ID"]}]})["SecretID"]
