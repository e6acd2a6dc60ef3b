"""Containers do not notice a crash, an upgrade, a flood or a noisy neighbour. docs/limits.md has the promises.

load.py     clients and servers that count what is lost, doubled or crossed
stalls.py   calls and clients that are made to wait
storm.py    signals at the worst moments
watch.py    the daemon's resources, counters and queues
outages.py  the ways in which the daemon goes away
"""
