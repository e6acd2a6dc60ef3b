"""Multinode networks, on three hosts, with a real Consul on the machine `far`.

consul.py    a Consul server, plain or with ACLs and TLS
mesh.py      one multinode network, and the hosts that have joined it
programs.py  clients and servers for containers
wire.py      capturing and dropping a host's packets
"""
