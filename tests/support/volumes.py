"""What a cloud node's role may do with volumes and with the stack's bucket."""

import pytest
from obstore.exceptions import PermissionDeniedError

from gpupool.spec.volumes import split_bucket_url
from tests.support.buckets import object_store


def bucket_of(volume):
    return split_bucket_url(volume.url)[0]


def check_reach(cloud, instance, volume):
    """A node writes, reads, lists and deletes in a volume, and is denied the folder beside it."""
    bucket, prefix = split_bucket_url(volume.url)
    store = object_store(cloud, bucket, instance)
    store.put(f"{prefix}/new", b"12")
    assert store.head(f"{prefix}/new")["size"] == 2
    assert f"{prefix}/new" in [each["path"] for each in store.list(prefix).collect()]
    store.delete(f"{prefix}/new")
    with pytest.raises(PermissionDeniedError):
        store.put(f"{prefix}-2/new", b"12")


def check_denied(cloud, instance, bucket):
    with pytest.raises(PermissionDeniedError):
        object_store(cloud, bucket, instance).get("anything")


def check_pyarrow(cloud, instance, url):
    """A node may do what pyarrow does with a job's folder for Ray Train."""
    bucket, folder = split_bucket_url(f"{url}jobs/a")
    if cloud.name == "gcp":
        # The emulator takes none of pyarrow's uploads. This is the one permission that it needs beside the objects'.
        email = instance.raw["serviceAccounts"][0]["email"]
        assert cloud.iam.allows(email, "storage.buckets.get", f"buckets/{bucket}")
        return
    from pyarrow.fs import S3FileSystem

    keys = {"access_key": instance.id, "secret_key": "test", "region": "us-east-1"}
    files = S3FileSystem(endpoint_override=f"http://127.0.0.1:{cloud.port}", **keys)
    files.create_dir(f"{bucket}/{folder}/storage")
    with files.open_output_stream(f"{bucket}/{folder}/storage/state") as stream:
        stream.write(b"1")
    files.delete_dir(f"{bucket}/{folder}")
