"""Real servers and clients, unmodified, and set up as people set them up."""

import re
from pathlib import Path

import pytest

from compliance.cases import case, on_bypass, outside, publish, switched_case
from compliance.differences import CLIENT_ADDRESS, INTERRUPTED
from compliance.peers import published_visit
from harness.commands import config, daemon, execute, output, sh
from harness.net import CLOSED, ECHO, FAR, FAR6, HOST, SPARE, WEB, mask_own_address
from harness.place import RUN, on_far, on_host
from harness.wait import eventually, wait_for

CONTAINER = publish(8000, 8005, 8006, 8007, 8008, 8009, 8010)
UPSTREAM = f"{FAR}:{WEB}"


def curl(*args):
    return output("curl", "-sS", "--max-time", "20", *args)


def fetch(port, *options, path="/page"):
    """Ask from far, through the published port."""
    return on_far(curl, *options, f"http://{HOST}:{outside(port)}{path}")


def client_address(text):
    """What a case wants, with {} for far's address as the server sees it."""
    return CLIENT_ADDRESS(stock=text.format("container"), bypass=text.format(FAR))


def named(text):
    return " ".join(mask_own_address(word) if word.count(".") == 3 else word for word in text.split())


def agreed(results):
    """The one result that all gave."""
    return " or ".join(map(named, set(results)))


@switched_case(client_address("far /page {}"))
def test_nginx_as_a_reverse_proxy():
    location = f"location / {{ proxy_pass http://{UPSTREAM}; proxy_set_header X-Client $remote_addr; }}"
    text = f"""
        daemon off; worker_processes 2; pid /tmp/nginx.pid; events {{}}
        http {{ access_log off; server {{ listen 8000; {location} }} }}"""
    daemon(8000, "nginx", "-e", "stderr", "-c", config("nginx.conf", text))
    return agreed(fetch(8000) for _ in range(10))


@pytest.mark.parametrize("mpm", ["event", "prefork"])
@case(client_address("shop {0} first {0}"))
def test_apache_virtual_hosts(mpm):
    """Apache picks among them by the local port of the connection, then by name."""

    def site(name):
        return f'ServerName {name}\nErrorDocument 404 "{name} %{{REMOTE_ADDR}}"\n'

    modules = [f"mpm_{mpm}", "authz_core"]
    lines = [f"LoadModule {name}_module /usr/lib/apache2/modules/mod_{name}.so\n" for name in modules]
    lines += [f"Listen 0.0.0.0:8005\nUser www-data\nGroup www-data\nPidFile /tmp/{mpm}.pid\nErrorLog /dev/stderr\n"]
    lines += ["DocumentRoot /var/www\n", site("main")]
    lines += [f"<VirtualHost *:8005>\n{site(name)}</VirtualHost>\n" for name in ("first", "shop")]
    daemon(8005, "apache2", "-DFOREGROUND", "-f", config("apache.conf", "".join(lines)))
    return named(f"{fetch(8005, '-H', 'Host: shop')} {fetch(8005)}")


@switched_case(client_address("far /page 8006 {}"))
def test_haproxy():
    text = f"""
        global
            maxconn 100
        listen web
            mode http
            bind :8006
            timeout connect 20s
            timeout client 20s
            timeout server 20s
            http-request set-header X-Client %[dst_port]/%[src]
            server far {UPSTREAM} check\n"""
    daemon(8006, "haproxy", "-q", "-db", "-f", config("haproxy.cfg", text))
    return agreed(" ".join(fetch(8006).rsplit("/", 1)) for _ in range(10))


def redis(address, port, *command):
    return output("redis-cli", "-h", address, "-p", port, *command)


@case(client_address("PONG DENIED DENIED OK {}"))
def test_redis_protected_mode():
    daemon(8007, "redis-server", "--port", 8007, "--save", "", "--logfile", "/dev/null")
    port = outside(8007)
    said = [redis("127.0.0.1", 8007, "ping"), on_far(redis, HOST, port, "ping")]
    said += [
        on_host(redis, "127.0.0.1", port, "ping"),
        redis("127.0.0.1", 8007, "config", "set", "protected-mode", "no"),
    ]
    address = re.search(r" addr=(.*?):\d+ ", on_far(redis, HOST, port, "client", "info"))[1]
    return " ".join([*(words.split()[0] for words in said), mask_own_address(address)])


def query(address, port, database, sql):
    text = output("psql", "-wAtc", sql, f"host={address} port={port} dbname={database} user=postgres")
    return "denied" if "no pg_hba.conf entry" in text else text


@case(CLIENT_ADDRESS(stock=("1 denied denied 8008", "denied"), bypass=("1 denied denied 8008", FAR)))
def test_postgres_trusts_localhost_only():
    rules = ["postgres all 127.0.0.1/32", "template1 all all", f"office all {FAR}/32"]
    hba, data = config("pg_hba.conf", "".join(f"host {rule} trust\n" for rule in rules)), "/tmp/postgres"
    sh(f"cp -a /var/lib/postgresql/*/main {data}; touch {data}/postgresql.conf {data}/pg_ident.conf")
    [server], user = Path("/usr/lib/postgresql").glob("*/bin/postgres"), ["--reuid=postgres", "--regid=postgres"]
    options = "-D", data, "-p", 8008, "-h", "*", "-k", "", "--fsync=off", f"--hba_file={hba}"
    daemon(8008, "setpriv", *user, "--clear-groups", server, *options)
    assert (
        eventually("CREATE DATABASE", query, "127.0.0.1", 8008, "postgres", "create database office")
        == "CREATE DATABASE"
    )
    port = outside(8008)
    results = [
        query("127.0.0.1", 8008, "postgres", "select 1"),
        on_far(query, HOST, port, "postgres", "select 1"),
        on_host(query, "127.0.0.1", port, "postgres", "select 1"),
        on_far(query, HOST, port, "template1", "select inet_server_port()"),
    ]
    return " ".join(results), on_far(query, HOST, port, "office", "select inet_client_addr()")


def bounce(port):
    """Far lacks most clients, so ours goes out to far, and is sent back in through the published port."""
    return on_far.spawn("socat", f"TCP-LISTEN:{SPARE},reuseaddr,fork", f"TCP:{HOST}:{outside(port)}", port=SPARE)


@switched_case(client_address("app {} 8010"))
def test_mariadb():
    setup = config("setup.sql", "create or replace user app identified by 'secret';\n")
    options = "--user=mysql", "--skip-name-resolve", "--socket=/tmp/mariadb.sock", "--pid-file=/tmp/mariadb.pid"
    daemon(
        8010, "mariadbd", "--no-defaults", "--datadir=/var/lib/mysql", "--port=8010", f"--init-file={setup}", *options
    )
    with bounce(8010):
        sql = "select replace(user(), '@', ' '), @@port"
        return named(output("mariadb", "-h", FAR, "-P", SPARE, "-uapp", "-psecret", "--skip-ssl", "-Ne", sql))


@switched_case(client_address("{} container 8009"))
def test_ssh_login():
    sh("mkdir -p /run/sshd; ssh-keygen -q -t ed25519 -N '' -f /tmp/key")
    settings = config("sshd.conf", "AuthorizedKeysFile /tmp/key.pub\nStrictModes no\nPermitRootLogin yes\n")
    daemon(8009, "/usr/sbin/sshd", "-D", "-p", 8009, "-h", "/tmp/key", "-f", settings)
    with bounce(8009):
        options = "-i", "/tmp/key", "-p", SPARE, "-oStrictHostKeyChecking=no", "-oLogLevel=error"
        return named(output("ssh", *options, FAR, "set -- $SSH_CONNECTION; echo $1 $3 $4"))


@switched_case(["far /page container", "far /page container", 20, "curl: (7)"])
def test_curl():
    results = [named(curl("-w", " %{local_ip}", f"http://{UPSTREAM}/page"))]
    body, address = curl("-w", " %{local_ip}", f"http://[{FAR6}]:{WEB}/page").rsplit(" ", 1)
    parallel = curl("--parallel", "--parallel-immediate", "--no-progress-meter", f"http://{UPSTREAM}/[1-20]")
    return [
        *results,
        f"{body} {mask_own_address(address)}",
        parallel.count("far /"),
        curl(f"http://{FAR}:{CLOSED}")[:9],
    ]


@switched_case(client_address("8000 {} far /page"))
def test_node_as_server_and_client():
    script = f"""
        require('http').createServer(async ({{url, socket}}, response) => {{
            const upstream = await fetch('http://{UPSTREAM}' + url);
            response.end([socket.localPort, socket.remoteAddress, await upstream.text()].join(' '));
        }}).listen(8000, '0.0.0.0')"""
    daemon(8000, "node", "-e", script)
    return named(fetch(8000))


@switched_case(f"8000 {FAR} ping")
def test_java_nio():
    daemon(8000, "java", "-XX:TieredStopAtLevel=1", Path(__file__).parent / "apps/Relay.java", 8000, FAR, ECHO)
    return on_far(published_visit)


@switched_case(("far /page", "static"))
def test_static_busybox():
    config("index.html", "static")
    daemon(8000, "busybox", "httpd", "-f", "-p", 8000, "-h", "/tmp")
    return output("busybox", "wget", "-qO-", f"http://{UPSTREAM}/page"), fetch(8000, path="/")


@case("300")
def test_shell_pipelines():
    """dash takes SIGCHLD without SA_RESTART, and does not repeat a call that it interrupts."""
    return output("dash", "-c", "for i in $(seq 300); do echo x | cat | cat; done | wc -l")


@pytest.mark.usefixtures("go_programs")
@pytest.mark.parametrize("architecture", ["amd64", "386"])
@switched_case("2000 good, 0 bad")
def test_static_go_with_many_goroutines(architecture):
    """For 386, Go uses socketcall."""
    return output(RUN / f"client-{architecture}", f"{FAR}:{ECHO}")


def interrupted_calls(*options):
    rows = execute([RUN / "eintr", FAR, CLOSED, 0.15, *options]).check().stdout.splitlines()[1:]
    return sum(int(row.split()[3]) for row in rows)


@pytest.mark.usefixtures("c_programs")
@switched_case(0)
def test_no_eintr_with_sa_restart():
    return interrupted_calls("restart")


@pytest.mark.usefixtures("c_programs")
@case(INTERRUPTED(stock=False, bypass=True))
def test_eintr_without_sa_restart():
    """Any one run may be lucky."""
    return (wait_for(interrupted_calls) if on_bypass() else interrupted_calls()) > 0
