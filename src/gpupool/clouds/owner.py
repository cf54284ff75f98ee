"""Whose a stack is, as its tag says."""

import getpass
import hashlib
import socket


def owner() -> str:
    return hashlib.sha256(f"{getpass.getuser()}@{socket.gethostname()}".encode()).hexdigest()[:12]
