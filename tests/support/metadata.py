"""A cloud's instance metadata service, for either cloud."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def serve_metadata(host, answer):
    """Start a server on `host`, and return it. `answer` takes the caller's address and a path to a text, or to None."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            text = answer(self.client_address[0], self.path)
            self.send_response(404 if text is None else 200)
            self.end_headers()
            self.wfile.write((text or "").encode())

        do_PUT = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer((host, 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    return server
