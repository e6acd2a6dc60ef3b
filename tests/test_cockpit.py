"""The panel, in real Cockpit under headless Chromium. TESTBED_SCREENSHOTS=DIRECTORY saves a picture of each state."""

import contextlib
import os
import re
import shlex
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from cluster.consul import Consul
from cluster.mesh import Mesh, reaches
from cluster.programs import conversation, listening_on_many
from cluster.test_credentials import token_by_the_manual
from harness.commands import execute
from harness.control import temporary_file
from harness.host import UNIT
from harness.net import CLOSED, ECHO, FAR, FAR6, new_port, switches, visit
from harness.scope import defer
from harness.servers import answering, echoing
from harness.testbed import CHECKOUT
from harness.wait import eventually, wait_for
from observe.test_log import exchange_as
from stress import outages
from test_install import keeping_a_connection
from test_ports import holding

PORT = 9090
WIDE = {"width": 1280, "height": 1100}
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
TIMEOUT_MS = 60_000
SLOW_PODMAN = """#!/bin/sh
for _ in $(seq 600); do [ -e /tmp/go-on ] || sleep 0.1; done
/usr/bin/podman "$@" && echo "$2" >>/tmp/podman-verbs
"""
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def server(testbed):
    """A host of its own, since these tests need one without networks, and stop its daemon."""
    host = testbed.boot("b")
    execute(["make", "-C", CHECKOUT, "panel"], timeout=900).check()
    execute(testbed.command("install", host.name, CHECKOUT), env={"PANEL": "yes"}, timeout=900).check()
    options = "--no-tls", "--address=127.0.0.1", f"--port={PORT}", "--local-session=cockpit-bridge"
    defer(host.user.spawn("/usr/lib/cockpit/cockpit-ws", *options, port=PORT).close)
    return host


@pytest.fixture(scope="module")
def page(testbed, server, tmp_path_factory):
    """One page for all tests, which only the last one reloads: whatever it shows has arrived live."""
    launcher = tmp_path_factory.mktemp("browser") / "chromium"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(testbed.command("browser", server.name))} "$@"\n')
    launcher.chmod(0o755)
    # The first run builds the browser's image.
    execute([launcher, "--version"], timeout=900).check()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=launcher, args=["--disable-gpu"])
        page = browser.new_page(viewport=WIDE, locale="en-US", reduced_motion="reduce")
        page.set_default_timeout(TIMEOUT_MS)
        page.goto(f"http://127.0.0.1:{PORT}/bypassd")
        yield page
        browser.close()


@pytest.fixture
def panel(page):
    """The panel's frame. A test fails if a script in the page does."""
    errors = []

    def note(error):
        errors.append(error)

    page.on("pageerror", note)
    yield page.frame_locator('iframe[name$="/bypassd"]')
    page.remove_listener("pageerror", note)
    assert not errors


def screenshot(page, name):
    if directory := os.environ.get("TESTBED_SCREENSHOTS"):
        page.screenshot(path=Path(directory, f"{name}.png"))


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def entry(panel, section, name):
    """The row of a network, or the rows of a container."""
    return panel.get_by_role("region", name=section).locator(f'[aria-label="{name}"]')


def cell(row, column):
    return row.locator(f'td[data-label="{column}"]')


def expand(row):
    row.get_by_role("button", name=f"{row.get_attribute('aria-label')} Details", exact=True).click()


def choose(scope, mode):
    button(scope, mode).click()
    expect(button(scope, mode)).to_have_attribute("aria-pressed", "true")


def test_the_first_network_is_made_in_the_dialog(server, page, panel):
    defer(server.podman, "network", "prune", "--force")
    expect(panel.get_by_text("No bypass networks")).to_be_visible()
    screenshot(page, "empty")
    button(panel, "Create network").click()
    dialog = panel.get_by_role("dialog")
    expect(button(dialog, "Create")).to_be_disabled()
    dialog.get_by_label("Name").fill("office")
    dialog.get_by_label("Subnet").fill("10.90.0.0/24")
    choose(dialog, "Egress")

    dialog.get_by_label("Exclude").fill("<b>nowhere</b>")
    button(dialog, "Create").click()
    expect(dialog.locator(".pf-m-danger")).to_contain_text("<b>nowhere</b>")
    screenshot(page, "dialog")
    assert "office" not in server.podman("network", "ls")

    dialog.get_by_label("Exclude").fill("192.0.2.0/24")
    dialog.get_by_label("Exclude").press("Enter")
    expect(dialog).to_be_hidden()
    row = entry(panel, "Networks", "office")
    expect(cell(row, "Subnets")).to_have_text("10.90.0.0/24")
    expect(cell(row, "Options")).to_contain_text("exclude=192.0.2.0/24")
    expect(button(row, "Egress")).to_have_attribute("aria-pressed", "true")
    expect(panel.get_by_text("No running containers")).to_be_visible()
    expect(panel.get_by_text("No switched or relayed connections")).to_be_visible()
    screenshot(page, "idle")
    assert server.podman("network", "inspect", "--format={{.Driver}}", "office") == "bypass"

    with server.container(network="office"):
        button(row, "Remove office").click()
        button(dialog, "Remove").click()
        expect(dialog.locator(".pf-v6-c-alert")).to_contain_text("containers")
    button(dialog, "Remove").click()
    expect(panel.get_by_text("No bypass networks")).to_be_visible()


def test_cancel_while_podman_is_busy_leaves_no_network(server, panel):
    dialog = panel.get_by_role("dialog")
    server.root.write(slow := "/usr/local/bin/podman", SLOW_PODMAN, 0o755)
    defer(server.root.run, "rm", slow)
    button(panel, "Create network").click()
    dialog.get_by_label("Name").fill("regretted")
    button(dialog, "Create").click()
    button(dialog, "Cancel").click()
    button(panel, "Create network").click()
    dialog.get_by_label("Name").fill("second thoughts")
    server.user.run("touch", "/tmp/go-on")
    assert (
        eventually("create\nrm", lambda: server.user.run("cat", "/tmp/podman-verbs", check=False).stdout)
        == "create\nrm"
    )
    assert "regretted" not in server.podman("network", "ls")
    expect(dialog.get_by_label("Name")).to_have_value("second thoughts")
    button(dialog, "Cancel").click()


def test_a_containers_own_rule_shows_with_its_cure_until_it_is_gone(server, panel):
    box = server.container("--cap-add=NET_ADMIN", network=server.network())
    row = entry(panel, "Containers", box.name)
    box.run("nft", "table inet own { chain own { type filter hook output priority 0; tcp dport 9 reject; }; }")
    wait_for(lambda: not box(switches))
    expect(cell(row, "State")).to_contain_text(re.compile("^Not switching.*rules of its own.*Cure: remove the rules"))
    box.sh("nft delete table inet own")
    wait_for(box, switches)
    expect(cell(row, "State")).to_have_text("Switching")


def test_a_long_name_and_open_details_fit_a_phone_and_a_desktop(server, page, panel):
    server.podman("network", "create", "--driver=bypass", network := "n" * 59)
    defer(server.podman, "network", "rm", "--force", "--time=0", network)
    expand(row := entry(panel, "Containers", server.container(network=network).name))
    defer(page.set_viewport_size, WIDE)
    for width in 1280, 360:
        page.set_viewport_size({"width": width, "height": 2400})
        wait_for(panel.get_by_role("main").evaluate, "main => main.scrollWidth <= main.clientWidth", what=str(width))
        wait_for(lambda: row.get_by_label("Destination").bounding_box()["width"] >= 150)


def test_the_page_is_current_soon_after_a_stall(server, panel):
    box = server.container(network=server.network())
    connections = panel.get_by_role("region", name="Connections")
    with outages.frozen(server):
        expect(connections).to_contain_text("This list is not current")
    box.serve(keeping_a_connection)
    expect(connections).to_contain_text(f"{FAR}:{ECHO}", timeout=30_000)


def test_the_mode_switches_change_the_verdict(server, panel):
    network = server.network()
    box = server.container(network=network)
    switch, row = entry(panel, "Networks", network), entry(panel, "Containers", box.name)
    assert box(switches)
    expect(cell(row, "State")).to_have_text("Switching")
    expect(cell(row, "Switched out")).to_have_text("1")

    choose(switch, "Off")
    assert not box(switches)
    expect(cell(row, "State")).to_have_text("Off")
    expand(row)
    expect(row).to_contain_text("1 because the mode does not switch")

    choose(switch, "Full")
    assert box(switches)
    expect(cell(row, "Switched out")).to_have_text("2")

    choose(row, "Off")
    assert not box(switches)
    choose(row, "Egress")
    expect(cell(row, "State")).to_contain_text(re.compile("^Switching outbound.*limited to egress.*Cure: raise"))

    for destination, answer in (
        (f"{FAR}:80", f"{FAR}:80: Switched (host)"),
        ("127.0.0.1:80", "Not switched: the destination is"),
    ):
        row.get_by_label("Destination").fill(destination)
        button(row, "Explain").click()
        expect(row).to_contain_text(answer)
    choose(row, "Off")
    expect(row).not_to_contain_text("Not switched: the")
    button(row, "Explain").click()
    expect(row).to_contain_text("127.0.0.1:80: Not switched")
    row.get_by_label("Destination").fill("nowhere")
    expect(row).not_to_contain_text(": Not switched")
    button(row, "Explain").click()
    expect(row.locator(".pf-m-error")).to_contain_text("nowhere")

    box.remove()
    expect(row).to_be_hidden()


def test_ports_are_published_and_unpublished(server, far, panel):
    box, port = server.container(network=server.network()), new_port()
    box.serve(echoing, 8000, "0.0.0.0")
    row = entry(panel, "Containers", box.name)
    expand(row)
    row.get_by_label("Ports to publish").fill(f"{port}:<b>web</b>")
    button(row, "Publish").click()
    expect(row.locator(".pf-m-error")).to_contain_text("<b>web</b>")
    row.get_by_label("Ports to publish").fill(f" {port}:8000  {port}:53/udp ")
    button(row, "Publish").click()
    expect(row).to_contain_text(f"{port} → 53/udp")
    assert far.serve(holding, server.address6, port).first == "ping"
    expect(panel.get_by_role("region", name="Connections")).to_contain_text(
        re.compile(rf"Relay, in.*{FAR6}.*seen as 2")
    )
    button(row, f"Unpublish 0.0.0.0:{port} → 8000/tcp").click()
    expect(row).not_to_contain_text("8000/tcp")
    assert far(visit, server.address, port) == "ECONNREFUSED"


def stream(box, far, address, port, *options):
    far.spawn("iperf3", "--server", f"--port={port}", port=port)
    return box.spawn("iperf3", "--client", address, f"--port={port}", "--bitrate=20M", "--time=900", *options)


def check_the_looks(page, panel, prefix=""):
    for style, dark in ("dark", 1), ("light", 0):
        button(page, "Session").click()
        button(page, style.title()).click()
        page.keyboard.press("Escape")
        expect(panel.locator("html.pf-v6-theme-dark")).to_have_count(dark)
        screenshot(page, prefix + style)

    defer(page.set_viewport_size, WIDE)
    for width in 1030, 400:
        page.set_viewport_size({"width": width, "height": 2400})
        fits = f"main => main.scrollWidth <= Math.min(main.clientWidth, {width})"
        wait_for(panel.get_by_role("main").evaluate, fits, what=f"the page to fit in {width} pixels")
        screenshot(page, f"{prefix}width-{width}")
    page.set_viewport_size(WIDE)


def test_reasons_and_traffic_show_live_in_each_style_and_width(server, far, page, panel):
    network, sink = server.network("--ipv6", "--opt=loopback=relay"), new_port()
    web = server.container("-p8080:8000", network=network, name="web")
    legacy = server.container("--annotation=io.bypassd.mode=off", network=network, name="legacy")
    expect(cell(entry(panel, "Containers", "legacy"), "State")).to_contain_text(
        re.compile("Unsupervised.*Cure: run it")
    )

    web.serve(answering, 8000)
    assert far(visit, server.address, 8080) == server.user(visit, "127.0.0.1", 8080) == "pong"
    assert web(visit, "127.0.0.1", CLOSED) == "ECONNREFUSED"
    row = entry(panel, "Containers", "web")
    expect(cell(row, "Switched in")).to_have_text("1")
    expand(row)
    expect(row).to_contain_text("1 because the client runs on the host itself")
    expect(row).to_contain_text("8080 → 8000/tcp")
    expect(row).to_contain_text("Seal: its host sockets follow the host's routing")

    connections = panel.get_by_role("region", name="Connections")
    sent, received = (panel.get_by_role("figure", name=name) for name in ("Transmitting", "Receiving"))
    upload = stream(web, far, FAR6, sink)
    stream(legacy, far, FAR, new_port(), "--reverse")
    expect(sent).to_contain_text(re.compile(r"Switched [\d.]+ Mbps"))
    expect(received).to_contain_text(re.compile(r"Switched [\d.]+ K?bps.*Bridge [\d.]+ Mbps"))
    busiest = connections.get_by_role("row").nth(1)
    expect(busiest).to_contain_text(re.compile(rf"webHost, out.*{FAR6}\]:{sink}Established[\d.]+ MB"))
    connections.get_by_label("Filter").fill("nothing like it")
    expect(connections).to_contain_text("No matching connections")
    connections.get_by_label("Filter").clear()

    check_the_looks(page, panel)
    upload.close()
    expect(connections).to_contain_text("No switched or relayed connections")


def test_a_host_joins_a_cluster_in_the_dialog_and_shows_its_nodes_and_endpoints(testbed, host, server, page, panel):
    consul = Consul(testbed)
    mesh = Mesh(consul).of(host)
    defer(mesh.leave, server)
    button(panel, "Create network").click()
    dialog = panel.get_by_role("dialog")
    dialog.get_by_label("Name").fill(mesh.name)
    choose(dialog, "Multinode")
    choose(dialog, "Sockmap")
    expect(button(dialog, "Create")).to_be_disabled()
    dialog.get_by_label("Cluster subnet").fill(mesh.subnets[0])
    dialog.get_by_label("Consul").fill(f"http://{FAR}:{CLOSED}")
    page.set_viewport_size({"width": 390, "height": 700})
    dialog.get_by_label("Exclude").press("Enter")
    expect(dialog.locator(":focus .pf-m-danger")).to_contain_text(f"{FAR}:{CLOSED}")
    expect(dialog.locator(".pf-m-danger")).to_be_in_viewport()
    page.set_viewport_size(WIDE)
    screenshot(page, "cluster-dialog")
    dialog.get_by_label("Consul").fill(consul.url)
    dialog.get_by_label("Token file").fill("~/no-token")
    button(dialog, "Create").click()
    expect(dialog.locator(".pf-m-danger")).to_contain_text("/home/dev/no-token")
    expect(dialog.locator(".pf-m-danger")).not_to_contain_text("CONSUL_HTTP")
    dialog.get_by_label("Token file").clear()
    button(dialog, "Create").click()
    expect(dialog).to_be_hidden()

    expect(panel.get_by_role("region", name="Networks")).to_contain_text("falls back to pair")
    nodes, endpoints = (panel.get_by_role("region", name=name) for name in ("Nodes", "Endpoints"))
    other = entry(panel, "Nodes", host.name)
    expect(cell(entry(panel, "Nodes", server.name), "State")).to_have_text("This host")
    expect(cell(other, "State")).to_have_text("Alive")
    expect(endpoints).to_contain_text("No endpoints")

    remote, client = mesh.server(host, "--network-alias=database"), mesh.container(server)
    expect(endpoints.get_by_role("row").nth(1)).to_contain_text(re.compile(f"{remote.address}:8000.*database"))
    assert reaches(client, remote)
    remote.serve(echoing, 7)
    client.serve(conversation, remote.address, 7)
    expect(panel.get_by_role("region", name="Connections")).to_contain_text(
        re.compile(f"Remote, out.*{remote.address}:7")
    )
    row = entry(panel, "Containers", client.name)
    expand(row)
    expect(row).to_contain_text("2 with containers on other nodes")
    check_the_looks(page, panel, "cluster-")
    button(entry(panel, "Networks", mesh.name), "Full").click()
    expect(dialog).to_contain_text("other nodes will fail")
    button(dialog, "Cancel").click()
    assert reaches(client, remote)

    with remote.serve(listening_on_many, range(10_000, 10_500)):
        expect(endpoints).to_contain_text("These are 50 of 502 endpoints")
        endpoints.get_by_label("Filter").fill(":10499")
        expect(endpoints.get_by_role("row")).to_have_count(2)
    expect(endpoints).to_contain_text("No matching endpoints")
    endpoints.get_by_label("Filter").clear()

    consul.stop()
    expect(nodes).to_contain_text(f"No contact with Consul for {mesh.name}")
    expect(cell(other, "State")).to_have_text("Last seen alive")
    expect(endpoints).to_contain_text(remote.name)
    screenshot(page, "cluster-without-consul")
    consul.start()
    expect(cell(other, "State")).to_have_text("Alive")
    mesh.leave(host)
    expect(other).to_be_hidden()


@contextlib.contextmanager
def change_in(host, path, old, new):
    text = host.user.out("cat", path)
    host.user.write(path, text.replace(old, new), 0o600)
    try:
        yield
    finally:
        host.user.write(path, text, 0o600)


def test_the_log_is_shown_as_text_and_filtered(server, page, panel):
    box = server.container(network=server.network("-olog=all"))
    box(exchange_as, b"<b>bold</b>")
    assert box(visit, FAR, CLOSED) == "ECONNREFUSED"
    log = panel.get_by_role("region", name="Log", exact=True)
    expect(log).to_contain_text(f"{FAR}:{CLOSED}")
    log.get_by_label("Filter log").fill("BOLD")
    expect(cell(log, "Container")).to_have_text(f"{box.name} (<b>bold</b>)")
    expect(cell(log, "Peer")).to_have_text(f"{FAR}:{ECHO}")
    log.get_by_label("Filter log").clear()
    screenshot(page, "log")


def test_a_policy_is_edited_and_a_refusal_is_allowed_with_one_click(server, page, panel):
    box = server.container(network=(network := server.network()))
    button(panel, f"Policy of {network}").click()
    dialog = panel.get_by_role("dialog")
    expect(dialog).to_contain_text("all is allowed")
    choose(dialog, "Allow")
    field = dialog.get_by_label("Rules to add")
    field.fill("<b>bold</b>")
    field.press("Enter")
    expect(dialog.locator(".pf-m-danger")).to_contain_text('"<b>bold</b>"')
    field.fill("https://PyPI.org/simple, 192.0.2.0/24")
    field.press("Enter")
    expect(cell(dialog, "Rule")).to_have_text(["192.0.2.0/24", "pypi.org:443"])
    expect(dialog).to_contain_text("all that is not on it is refused")
    screenshot(page, "policy")
    button(dialog, "Remove 192.0.2.0/24 from allow").click()
    expect(cell(dialog, "Rule")).to_have_text(["pypi.org:443"])
    choose(dialog, "Audit")
    assert box(visit, FAR, CLOSED) == "ECONNREFUSED"
    choose(dialog, "Enforce")
    button(dialog, "Done").click()

    assert box(visit, FAR, ECHO) == "EACCES"
    button(panel, f"Allow {FAR}:{ECHO}").click()
    expect(cell(entry(panel, "Networks", network), "Options")).to_contain_text(f"allow={FAR}:{ECHO},pypi.org:443")
    assert box(switches)
    screenshot(page, "allowed")


def test_a_user_logs_in_and_joins_a_cluster_whose_consul_has_acls(testbed, server, page):
    mesh = Mesh(Consul(testbed, secure=True))
    defer(mesh.leave, server)
    temporary_file(server, "/home/dev/token", token_by_the_manual(mesh.consul, mesh) + "\n")
    server.root.run("chpasswd", stdin="dev:correct horse\n")
    server.root.write(
        "/etc/systemd/system/cockpit.socket.d/port.conf", f"[Socket]\nListenStream=\nListenStream={PORT + 1}\n"
    )
    server.root.sh("systemctl unmask cockpit.socket; systemctl daemon-reload; systemctl start cockpit.socket")
    defer(server.root.run, "systemctl", "stop", "cockpit.socket", "cockpit.service")
    with page.context.browser.new_page(viewport=WIDE, locale="en-US") as own:
        own.goto(f"http://127.0.0.1:{PORT + 1}/")
        own.get_by_label("User name").fill("dev")
        own.get_by_label("Password", exact=True).fill("correct horse")
        button(own, "Log in").click()
        own.get_by_role("link", name="Bypass networks").click()
        panel = own.frame_locator('iframe[name$="/bypassd"]')
        button(panel, "Create network").click()
        dialog = panel.get_by_role("dialog")
        dialog.get_by_label("Name").fill(mesh.name)
        choose(dialog, "Multinode")
        dialog.get_by_label("Cluster subnet").fill(mesh.subnets[0])
        dialog.get_by_label("Consul").fill(mesh.consul.url)
        button(dialog, "Create").click()
        expect(dialog.locator(".pf-m-danger")).to_contain_text("no token")
        expect(dialog.locator(".pf-m-danger")).not_to_contain_text("CONSUL_HTTP")
        dialog.get_by_label("Token file").fill("~/token")
        dialog.get_by_label("Encrypt").check()
        button(dialog, "Create").click()
        expect(cell(entry(panel, "Nodes", server.name), "State")).to_have_text("This host")
        expect(entry(panel, "Networks", mesh.name)).to_contain_text("encrypt")


def test_a_name_with_markup_stays_text(server, panel):
    """Podman refuses such a name, so it goes straight into the list in which bypassd looks for new names."""
    box = server.container(network=server.network())
    names = "/home/dev/.local/share/containers/storage/overlay-containers/containers.json"
    with change_in(server, names, f'"{box.name}"', f'"{MARKUP}"'), box.serve(keeping_a_connection):
        expect(cell(entry(panel, "Containers", MARKUP), "Name")).to_have_text(MARKUP)
        connection = panel.get_by_role("region", name="Connections")
        expect(cell(connection, "Container")).to_have_text(MARKUP)
        expect(panel.locator("img, td b")).to_have_count(0)


def test_the_page_follows_the_daemon_down_and_up(server, page, panel):
    network = server.network()
    row, down = entry(panel, "Networks", network), panel.get_by_text("bypassd is not running")
    expect(row).to_be_visible()

    server.systemctl("stop", UNIT)
    expect(down).to_be_visible()
    assert server.daemon_pid() == 0
    server.systemctl("start", UNIT)
    choose(row, "Egress")

    server.systemctl("mask", "--now", UNIT)
    defer(server.systemctl, "unmask", UNIT)
    button(panel, "Start bypassd").click()
    expect(panel.locator(".pf-v6-c-alert")).to_contain_text("masked")
    screenshot(page, "down")
    server.systemctl("unmask", UNIT)
    button(panel, "Start bypassd").click()
    expect(row).to_be_visible()


def test_a_daemon_that_does_not_answer_yet_shows_as_loading(server, page, panel):
    expect(panel.get_by_text("No bypass networks")).to_be_visible()
    pid = server.daemon_pid()
    assert pid
    server.user.run("kill", "-STOP", pid)
    defer(server.user.run, "kill", "-CONT", pid)
    panel.locator("body").evaluate("() => setTimeout(() => location.reload())")
    expect(panel.get_by_text("Connecting to bypassd")).to_be_visible()
    screenshot(page, "loading")
    server.user.run("kill", "-CONT", pid)
    expect(panel.get_by_text("No bypass networks")).to_be_visible()
