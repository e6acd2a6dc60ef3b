"""Connections between two containers on one host, under `local=bridge`, `local=pair` and `local=sockmap`.

`rig` (conftest.py) is a network of each kind with a client and a server on it. `rig.connect()` gives both ends of a new
connection (ends.py), after checking which path it took: the bridge, a pair, or a pair that the root helper has joined
in a sockmap. `bypassctl --json` calls the path `way`, and so do these tests.
"""
