"""The compliance suite: a program gets the same results on a bypass network as on a stock bridge network.

A case (cases.py) is a test whose body runs inside a container, once on each network, and must return the wanted value
on both. differences.py lists all that may differ. Tests that take `pair` compare the two networks with each other.
"""
