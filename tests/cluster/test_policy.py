"""A policy holds between hosts, by containers' names."""

from cluster.mesh import PORT, Mesh, await_reach, knows, reaches
from harness.control import ctl, log
from harness.net import visit
from harness.wait import wait_for


def test_only_app_reaches_the_database_on_another_host(consul, nodes):
    here, there = nodes[:2]
    mesh = Mesh(consul).of(here, there, allow="")
    app, other, open_to_all = mesh.server(here, "--network-alias=app"), mesh.server(here), mesh.server(there)
    database = mesh.server(there, f"--annotation=io.bypassd.allow_from=app:{PORT}")
    await_reach(app, other, open_to_all)
    assert knows(app, database) and knows(database, app) and wait_for(reaches, app, database)
    assert other(visit, database.address, PORT) == "dropped"
    assert wait_for(log, there, database.name)[0]["name"] == other.name
    ctl(here, "policy", mesh.name, "deny", open_to_all.name)
    assert app(visit, open_to_all.name, PORT) == "EACCES" and reaches(app, database)
