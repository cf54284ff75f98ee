"""Copies a folder to a bucket's URL, or back, with obstore alone: 64 files at once, and its defaults otherwise."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from obstore.store import from_url

source, target = sys.argv[1:]
is_upload = target.startswith("s3://")
folder = Path(source if is_upload else target)
store = from_url(target if is_upload else source, unsigned_payload=True, client_options={"allow_http": True})


def upload(path):
    store.put(str(path.relative_to(folder)), path)


def download(key):
    (folder / key).parent.mkdir(parents=True, exist_ok=True)
    with open(folder / key, "wb") as file:
        file.writelines(store.get(key))


with ThreadPoolExecutor(64) as threads:
    if is_upload:
        list(threads.map(upload, filter(Path.is_file, folder.rglob("*"))))
    else:
        list(threads.map(download, (each["path"] for page in store.list() for each in page)))
