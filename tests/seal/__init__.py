"""Host sockets obey the host's routing, and cannot be used twice. docs/security.md has the promises.

Every target is a server that these tests start on their throwaway hosts. SEAL_TRIES sets the tries of each race.
"""
