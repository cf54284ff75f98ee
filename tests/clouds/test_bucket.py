"""A job's folder in the bucket, on both clouds."""

import io
import os
import stat

import pytest

from gpupool.clouds.contract import account_for
from gpupool.node.bucket import open_bucket
from gpupool.node.bucket_folder import BucketFolder, let_expire
from gpupool.node.replica import Replica
from gpupool.node.transfer import Changed
from gpupool.node.tree import scan
from tests.support.packages import write_files


@pytest.fixture
def bucket(cloud):
    if cloud.name == "aws":
        cloud.client("s3").create_bucket(Bucket="gpupool-results")
    else:
        cloud.storage.create_bucket({"name": "gpupool-results"})
    storage = {"url": f"{'s3' if cloud.name == 'aws' else 'gs'}://gpupool-results/", "region": "us-east-1"}
    return open_bucket(storage, account_for(cloud.name).bucket_credentials)


def test_names_folders_links_times_and_modes_come_back(bucket, project):
    job, odd = project / "job", [os.fsdecode(b"latin\xe9"), "new\nline", "a%20b"]
    write_files(job, {f"output/step-9/{name}": "weights" for name in odd})
    (job / "output/empty").mkdir()
    (job / "output/latest").symlink_to("step-9")
    (job / "output/step-9" / odd[0]).chmod(0o750)
    for path in (job / "output/step-9" / odd[0], job / "output/step-9"):
        os.utime(path, (1234, 1234))
    BucketFolder(bucket, "jobs/a/").upload(Replica(job), scan(job), succeeded=True)

    assert BucketFolder(bucket, "jobs/a/").download("output", home := project / "home") == {}
    assert sorted(os.listdir(home / "latest")) == sorted(odd) and os.listdir(home / "empty") == []
    status = (home / "step-9" / odd[0]).stat()
    assert (status.st_mtime, (home / "step-9").stat().st_mtime, stat.S_IMODE(status.st_mode)) == (1234, 1234, 0o750)


def test_an_upload_that_is_overtaken_leaves_the_earlier_object(bucket, project):
    bucket.put_bytes("last.ckpt", b"whole")
    file = io.BytesIO(bytes(3 << 20))

    def check():
        if file.tell() == 3 << 20 and checks:
            raise Changed
        checks.append(file.tell())

    checks = []
    with pytest.raises(Changed):
        bucket.put("last.ckpt", file, check)
    bucket.download("last.ckpt", project / "copy")
    assert (project / "copy").read_bytes() == b"whole"


def test_a_file_that_changed_since_it_was_listed_is_not_uploaded_and_is_named(bucket, project):
    write_files(job := project / "job", {"output/last.ckpt": "whole"})
    stored, copy = BucketFolder(bucket, "jobs/a/"), Replica(job)
    stored.upload(copy, scan(job), succeeded=False)
    (job / "output/last.ckpt").write_text("the next one")
    listed = scan(job)
    (job / "output/last.ckpt").write_text("to")
    stored.upload(copy, listed, succeeded=False)
    missing = BucketFolder(bucket, "jobs/a/").download("output", project / "home")
    assert (missing, (project / "home/last.ckpt").read_text()) == (
        {"last.ckpt": "changed while it was copied"},
        "whole",
    )


def test_only_the_objects_of_the_job_that_was_fetched_are_marked_to_expire(cloud, bucket):
    keys = ["jobs/a/output/x", "records/a", "jobs/ab/output/x", "records/ab"]
    for key in keys:
        bucket.put_bytes(key, b"")
    let_expire(bucket, "a")
    if cloud.name == "aws":
        tags = {key: cloud.client("s3").get_object_tagging(Bucket=bucket.name, Key=key)["TagSet"] for key in keys}
        marked = [key for key in keys if tags[key] == [{"Key": "gpupool-fetched", "Value": "true"}]]
    else:
        marked = [key for _, key in cloud.storage.custom_times]
    assert marked == keys[:2]
