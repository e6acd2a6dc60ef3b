"""The ways in which people use Podman. Each container must work and be switched, or the daemon must say why not."""
