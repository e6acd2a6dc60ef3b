"""Clients' addresses, ports that change while a container runs, and the host's services."""
