"""HTTP requests with the standard library alone."""

from __future__ import annotations

import contextlib
import ssl
import urllib.request

from gpupool.proxy import exempt_loopback


def opener() -> urllib.request.OpenerDirector:
    """An opener that trusts certifi's authorities beside the system's. python.org's Python for macOS has none."""
    context = ssl.create_default_context()
    # A client has certifi. An agent has no packages, and runs on Linux whenever it needs the web.
    with contextlib.suppress(ImportError):
        import certifi

        context.load_verify_locations(certifi.where())
    exempt_loopback()
    return urllib.request.build_opener(urllib.request.HTTPSHandler(context=context))
