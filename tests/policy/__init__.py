"""Allow and deny lists, on real Podman. `servers.py` has what runs on far, and `ways.py` a container's ways out."""
