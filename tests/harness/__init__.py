"""The harness of the end-to-end tests: real rootless Podman on throwaway hosts from contrib/testbed. Run as root.

    from harness.net import HOST, new_port, switches, visit
    from harness.servers import reporting

    def test_a_published_port(host, far):
        port = new_port()
        box = host.container(f"-p{port}:8000")            # on the network `fast`; removed when the test ends
        box.serve(reporting, 8000)                        # a generator, left running after its first `yield`
        assert far(visit, HOST, port) == "switched 198.18.0.2"
        assert box(switches)
        assert "ok" in host.podman("exec", box.name, "echo", "ok")

Fixtures (tests/conftest.py)
    host        host `a`, shared by all tests, with this checkout installed and the networks `stock` and `fast`
    fresh_host  the same on a new host `b`, for one test that breaks things
    bare_host   a new host `b` with nothing installed
    far         another machine on the hosts' LAN, which always runs the `default_servers` of servers.py
    network     runs the test twice, with "stock" and with "fast"
    testbed     the instance: `testbed.boot("c")` gives one more host, until the test (or module) ends

The network `stock` has Podman's bridge driver, and `fast` has the bypass driver. A `box` is a container. A `visit` is
one client that connects, sends "ping" and returns the reply.

`host.user`, `host.root`, `far` and each container are places (place.py). A place runs commands (`run`, `out`, `sh`,
`spawn`) and functions (`place(f, x)`, `start`, `serve`). A function must stand at the top level of a file under
tests/, and that file's top-level imports must be pytest, the standard library or other files under tests/. It runs in
a process of its own, called a job, and reaches other places as `on_far`, `on_host` and `on_host_as_root`. It waits for
the test's next `job.send(value)` with `from_caller()`; docstrings call that being told or asked.

    host.py     containers, networks, the daemon's pid and journal, reboot
    net.py      addresses, `new_port`, `dial`, `visit`, `switched`
    servers.py  ready-made servers
    commands.py programs, for use inside a place
    wait.py     `wait_for`, `eventually`
    scope.py    `defer`, for clean-up of your own

Environment
    PROFILE=dev        install the debug build
    TESTBED_NAME       the testbed instance; under `pytest -n 2` each worker adds its own suffix
    TESTBED_KERNEL     6.12, 6.1 or selinux: the hosts are virtual machines; far and pytest stay outside (gateway.py)
    TESTBED_KEEP=1     leave host `a` up for the next run (end it with `testbed down`)
    TESTBED_INSTALL=0  with a kept host: do not install again
"""
