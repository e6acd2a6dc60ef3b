"""Connections between two containers on one host, under `local=bridge`, `local=pair` and `local=sockmap`.

`rig` (conftest.py) is a network of each kind with a client and a server on it. `rig.connect()` gives both ends of a new
connection (ends.py), after checking which way it took.
"""
