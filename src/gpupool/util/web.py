"""HTTP requests with the standard library alone."""

from __future__ import annotations

import ssl
import urllib.request

from gpupool.util.proxy import exempt_loopback


def bundled_certificates() -> str | None:
    """The file of certifi's authorities. An agent has none, and runs on Linux whenever it needs the web."""
    try:
        import certifi
    except ImportError:
        return None
    return certifi.where()


def opener() -> urllib.request.OpenerDirector:
    """An opener that trusts certifi's authorities beside the system's. python.org's Python for macOS has none."""
    context = ssl.create_default_context()
    if certificates := bundled_certificates():
        context.load_verify_locations(certificates)
    exempt_loopback()
    return urllib.request.build_opener(urllib.request.HTTPSHandler(context=context))
