"""Proxies and TLS inspection, on real Podman. `sites.py` has the TLS servers on far."""
