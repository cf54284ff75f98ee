"""podman with a store of its own, a local base image, and a server for packages."""

import contextlib
import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from tests.provision.debian import ROOTFS
from tests.support.commands import run

BASE = "localhost/base"


def use_podman(folder, monkeypatch, volumes=(), with_devices=True):
    """An emulated cloud's host may make no device files, so it can unpack only a base without them.

    That one is also slimmer, and has no apt.
    """
    mounted = ", ".join(f'"{path}:{path}:ro"' for path in volumes)
    (folder / "containers.conf").write_text(
        f'[containers]\nvolumes = [{mounted}]\ndefault_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]\n'
        '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n'
        f'tmp_dir = "{folder}/libpod"\n'
    )
    (folder / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/store"\nrunroot = "{folder}/run"\n'
        '[storage.options.overlay]\nskip_mount_home = "true"\n'
    )
    monkeypatch.setenv("CONTAINERS_CONF", str(folder / "containers.conf"))
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(folder / "storage.conf"))
    monkeypatch.setenv("BUILDAH_LAYERS", "false")
    if with_devices:
        run("podman", "import", ROOTFS, BASE)
    else:
        run("sh", "-c", 'tar --delete ./dev ./usr/share ./var <"$0" | podman import - "$1"', ROOTFS, BASE)


def inside(image, *command):
    """Through buildah, since `podman run` can wait 20 s for a container that has already ended."""
    container = run("buildah", "from", "--pull-never", image).stdout.strip()
    try:
        return run("buildah", "run", "--network=host", container, "--", *command).stdout
    finally:
        run("buildah", "rm", container)


@contextlib.contextmanager
def serving(folder, authorization=None, host="127.0.0.1", port=0):
    """The URL of a folder, and the paths that are asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            asked.append(self.path)
            if authorization and self.headers.get("Authorization") != authorization:
                return self.send_error(401)
            return super().send_head()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((host, port), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://{host}:{server.server_port}", asked
        server.shutdown()
