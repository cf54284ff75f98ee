"""Proxies and certificates."""

import http.server
import ssl
import threading

import certifi
import pytest

from gpupool.node.bucket import open_bucket
from gpupool.proxy import exempt_loopback
from tests.support.commands import run

LOOPBACK = "localhost,127.0.0.1,::1"


@pytest.mark.parametrize(
    ("before", "added"),
    [
        ({"no_proxy": "a"}, {}),
        ({"HTTPS_PROXY": "p"}, {"no_proxy": LOOPBACK, "NO_PROXY": LOOPBACK}),
        ({"http_proxy": "p", "NO_PROXY": "a, localhost"}, {"no_proxy": f"a,{LOOPBACK}", "NO_PROXY": f"a,{LOOPBACK}"}),
        ({"http_proxy": "p", "no_proxy": "*"}, {"NO_PROXY": "*", "no_grpc_proxy": LOOPBACK}),
        (
            {"grpc_proxy": "p", "no_grpc_proxy": "b"},
            {"no_proxy": LOOPBACK, "NO_PROXY": LOOPBACK, "no_grpc_proxy": f"b,{LOOPBACK}"},
        ),
    ],
)
def test_loopback_is_added_to_the_users_own_exceptions(before, added):
    env = dict(before)
    exempt_loopback(env)
    assert env == before | added


def test_a_bucket_is_read_by_a_python_that_has_only_certifis_certificates(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test"]
    run("openssl", *request, "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate)

    class Storage(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 3\r\n\r\n[7]")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with http.server.HTTPServer(("127.0.0.1", 0), Storage) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"https://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(certifi, "where", lambda: str(certificate))
        assert open_bucket({"url": "gs://results"}, lambda: {"Token": "t"}).read_json("record") == [7]
