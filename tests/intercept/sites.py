"""TLS servers on far, under an authority of the tests' own, and clients for them."""

import socket
import ssl

from harness.host import unique
from harness.net import FAR, TIMEOUT, background, listener, new_port
from harness.place import from_caller
from harness.servers import handle_all

NEW_KEY = "openssl req -x509 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256"
NGINX = """daemon off; user root; pid {0}/pid; events {{}}
http {{ client_body_temp_path {0}; proxy_temp_path {0}; fastcgi_temp_path {0}; uwsgi_temp_path {0}; scgi_temp_path {0};
    access_log {0}/access.log; server {{ listen [::]:{1} ssl ipv6only=off; http2 on; root {0};
    ssl_certificate {0}/good.pem; ssl_certificate_key {0}/good.pem; }} }}"""


def make_certificates(place, directory, names):
    """Writes ca.pem, and for each kind of server a file with its key and its certificate."""
    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    own = "-addext subjectAltName=" + ",".join([*(f"DNS:{name}" for name in names), f"IP:{FAR}"])
    kinds = {
        "good": f"{signed} {own}",
        "expired": f"{signed} {own} -not_before 20200101000000Z -not_after 20200201000000Z",
        "misnamed": f"{signed} -addext subjectAltName=DNS:elsewhere.test",
        "self-signed": own,
    }
    place.sh(f"""mkdir -p {directory}; cd {directory}
        {NEW_KEY} -subj /CN=tests -addext keyUsage=keyCertSign -keyout ca.key -out ca.pem""")
    for kind, options in kinds.items():
        place.sh(f"cd {directory}; {NEW_KEY} -subj /CN={kind} {options} -keyout - -out - >{kind}.pem")
    place.sh(f"chmod a+r {directory}/*")


def tls_echoing(port, certificate, wants_client=None, newest=ssl.TLSVersion.TLSv1_3):
    """Echoes. When asked, yields all that clients have said."""
    context, heard = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain(certificate)
    context.maximum_version, context.verify_mode = newest, wants_client or ssl.CERT_NONE

    def serve(sock):
        with context.wrap_socket(sock, server_side=True) as tls:
            while data := tls.recv(1 << 16):
                heard.append(data[:100])
                tls.sendall(data)

    background(handle_all, listener(port, "::"), serve)
    yield
    while from_caller():
        yield heard


class Sites:
    def __init__(self, testbed, far, names=("far.test", "shared.test"), web=None):
        self.far, self.directory, self.web = far, f"{testbed.inside}/{unique('sites')}", web or new_port()
        self.authority = f"{self.directory}/ca.pem"
        make_certificates(far, self.directory, names)
        far.write(f"{self.directory}/index.html", "the page\n")
        far.write(f"{self.directory}/nginx.conf", NGINX.format(self.directory, self.web))
        far.spawn("nginx", "-e", "stderr", "-c", f"{self.directory}/nginx.conf", port=self.web)
        self.url = f"https://{names[0]}:{self.web}/"

    def echoing(self, kind="good", **options):
        job = self.far.serve(tls_echoing, port := new_port(), f"{self.directory}/{kind}.pem", **options)
        job.port = port
        return job


def connect_tls(port, name="far.test", authority=None, address=None, newest=ssl.TLSVersion.TLSv1_3):
    context = ssl.create_default_context(cafile=authority)
    context.maximum_version = newest
    return context.wrap_socket(socket.create_connection((address or name, port), TIMEOUT), server_hostname=name)


def signer(*args, **options):
    """The issuer of the certificate with which a ping was echoed, or "failed"."""
    try:
        with connect_tls(*args, **options) as tls:
            tls.sendall(b"ping")
            return tls.getpeercert()["issuer"][0][0][1].split()[0] if tls.recv(4) == b"ping" else "failed"
    except OSError:
        return "failed"


def conversing(port):
    """Yields what comes back, for each message that it is sent."""
    with connect_tls(port) as tls:
        yield
        while message := from_caller():
            tls.sendall(message)
            yield tls.recv(100)


def ask(job, message=True):
    job.send(message)
    return job.result()
