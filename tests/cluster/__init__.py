"""Multinode networks, on three hosts, with real Consul on far.

consul.py    a Consul server, plain or with ACLs and TLS
mesh.py      one multinode network, and the hosts that have joined it
programs.py  clients and servers for containers
wire.py      what root can do to a host's wire: watch it, and cut it
"""
