"""A job's folder in the bucket, on both clouds."""

import http.server
import io
import json
import multiprocessing
import os
import ssl
import stat
import threading
import time

import certifi
import psutil
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from gpupool.clouds.provider import account_for
from gpupool.node.storage import bucket_process
from gpupool.node.storage.bucket import BucketError, open_bucket
from gpupool.node.storage.bucket_folder import BucketFolder, let_expire
from gpupool.node.storage.object_store import PART_BYTES
from gpupool.node.storage.plain_requests import PlainRequests
from gpupool.protocol.transfer import Changed
from gpupool.protocol.tree import scan
from gpupool.util.hardware import free_port
from tests.emulators.gcp import USER_TOKEN
from tests.support.commands import run
from tests.support.packages import write_files
from tests.support.processes import having, wait_for
from tests.support.watchdogs import metadata_server


def create_bucket(cloud, folder="", credentials=None):
    if cloud.name == "aws":
        cloud.client("s3").create_bucket(Bucket="gpupool-results")
    else:
        cloud.storage.create_bucket({"name": "gpupool-results"})
    storage = {"url": f"{'s3' if cloud.name == 'aws' else 'gs'}://gpupool-results/{folder}", "region": "us-east-1"}
    return open_bucket(storage, credentials or account_for(cloud.name).bucket_credentials)


@pytest.fixture
def bucket(cloud):
    return create_bucket(cloud)


def unfinished_uploads(cloud):
    if cloud.name == "aws":
        return cloud.client("s3").list_multipart_uploads(Bucket="gpupool-results").get("Uploads", [])
    return cloud.xml_storage.uploads


def process_of(bucket):
    """The running process that makes the requests of the only bucket with this URL, or None."""
    return next(iter(having(bucket.url, psutil.Process().children())), None)


def test_objects_of_any_name_and_size_go_and_come_back(cloud, project):
    bucket = create_bucket(cloud, "a folder")
    objects = {"empty": b"", "é +&?#%/x": b"odd", "large": os.urandom(PART_BYTES + 9)}
    objects |= {str(number): b"." for number in range(8)}
    for name, content in objects.items():
        bucket.put(f"jobs/{name}", io.BytesIO(content))
    assert dict(bucket.sizes("jobs/")) == {name: len(content) for name, content in objects.items()}
    for name, content in objects.items():
        bucket.download(f"jobs/{name}", project / "copy")
        assert (project / "copy").read_bytes() == content


def test_an_object_that_was_deleted_reads_as_none_and_can_be_deleted_again(bucket):
    bucket.put_bytes("record", b"[1]")
    bucket.delete("record")
    bucket.delete("record")
    assert bucket.read_json("record") is None


def test_a_listing_may_start_in_the_middle_of_a_name(bucket):
    for key in ("a/.x", "a/lo", "a/log", "a/log.1/x", "a/log/b", "a/loh", "a/z", "a.b", "b"):
        bucket.put_bytes(key, b"")
    assert list(bucket.names("a/log")) == ["", ".1/x", "/b"]
    assert list(bucket.names("a/.x")) == [""]
    assert list(bucket.names("a.")) == ["b"]


def test_names_folders_links_times_and_modes_come_back(bucket, project):
    job, odd = project / "job", [os.fsdecode(b"latin\xe9"), "new\nline", "rub\x7fout", "a%20b"]
    write_files(job, {f"output/step-9/{name}": "weights" for name in odd})
    (job / "output/empty").mkdir()
    (job / "output/latest").symlink_to("step-9")
    (job / "output/step-9" / odd[0]).chmod(0o750)
    for path in (job / "output/step-9" / odd[0], job / "output/step-9"):
        os.utime(path, (1234, 1234))
    BucketFolder(bucket, "jobs/a/").upload(job, scan(job))

    assert BucketFolder(bucket, "jobs/a/").download("output", home := project / "home") == {}
    assert sorted(os.listdir(home / "latest")) == sorted(odd) and os.listdir(home / "empty") == []
    status = (home / "step-9" / odd[0]).stat()
    assert (status.st_mtime, (home / "step-9").stat().st_mtime, stat.S_IMODE(status.st_mode)) == (1234, 1234, 0o750)


@pytest.mark.parametrize("size", [3 << 20, PART_BYTES + (3 << 20)])
def test_an_upload_that_is_overtaken_leaves_the_earlier_object(cloud, bucket, project, size):
    bucket.put_bytes("last.ckpt", b"whole")
    file = io.BytesIO(bytes(size))

    def check():
        if file.tell() == size:
            raise Changed

    with pytest.raises(Changed):
        bucket.put("last.ckpt", file, check)
    wait_for(lambda: not unfinished_uploads(cloud))
    bucket.download("last.ckpt", project / "copy")
    assert (project / "copy").read_bytes() == b"whole"


def test_a_file_that_changed_since_it_was_listed_is_not_uploaded_and_is_named(bucket, project):
    write_files(job := project / "job", {"output/last.ckpt": "whole"})
    stored = BucketFolder(bucket, "jobs/a/")
    stored.upload(job, scan(job))
    (job / "output/last.ckpt").write_text("the next one")
    listed = scan(job)
    (job / "output/last.ckpt").write_text("to")
    stored.upload(job, listed)
    missing = BucketFolder(bucket, "jobs/a/").download("output", project / "home")
    assert (missing, (project / "home/last.ckpt").read_text()) == (
        {"last.ckpt": "changed while it was copied"},
        "whole",
    )


def test_only_the_objects_of_the_job_that_was_fetched_are_marked_to_expire(cloud, bucket):
    keys = ["jobs/a/output/tab\there", "jobs/a/output/x", "records/a", "jobs/ab/output/x", "records/ab"]
    for key in keys:
        store_raw(cloud, key, b"")
    let_expire(bucket, "a")
    if cloud.name == "aws":
        tags = {key: cloud.client("s3").get_object_tagging(Bucket=bucket.name, Key=key)["TagSet"] for key in keys}
        marked = [key for key in keys if tags[key] == [{"Key": "gpupool-fetched", "Value": "true"}]]
    else:
        marked = [key for _, key in cloud.storage.custom_times]
    assert sorted(marked) == keys[:3]


RAW_NAMES = ["tab\there", "Icon\r", "new\nline/é +%41", "rub\x7fout", "last\n", "last "]


def store_raw(cloud, key, content):
    """Store an object under its key as it is, as release 0.1.0 did."""
    if cloud.name == "aws":
        cloud.client("s3").put_object(Bucket="gpupool-results", Key=key, Body=content)
    else:
        cloud.storage.store("gpupool-results", key, content)


def test_a_job_whose_file_names_were_stored_raw_comes_back_whole(cloud, bucket, project):
    for job, name in enumerate(RAW_NAMES):
        files = {"log": b"said", f"output/{name}": b"weights"}
        for each, content in files.items():
            store_raw(cloud, f"jobs/{job}/{each}", content)
        stored, home = BucketFolder(bucket, f"jobs/{job}/"), project / str(job)
        assert stored.download("log", home) == stored.download("output", home / "output") == {}
        assert {each: (home / each).read_bytes() for each in files} == files


def test_a_raw_key_late_in_a_long_listing_leaves_each_key_listed_once(gcp):
    bucket = create_bucket(gcp)
    keys = [*(f"{number:04}" for number in range(1010)), "bell\x07", "tab\there", "z"]
    for key in keys:
        store_raw(gcp, key, b"12")
    assert list(bucket.sizes("")) == [(key, 2) for key in keys]


@pytest.mark.parametrize("folder", ["a//b", "./a"])
def test_a_folder_that_obstore_refuses_can_be_read_and_says_why_it_takes_no_upload(gcp, folder):
    bucket = create_bucket(gcp, folder)
    store_raw(gcp, f"{folder}/records/a", b"[1]")
    assert (list(bucket.names("records/")), bucket.read_json("records/a")) == (["a"], [1])
    with pytest.raises(BucketError, match="takes no uploads. Set `storage`"):
        bucket.put_bytes("records/b", b"")


def test_raw_keys_can_be_deleted(cloud, bucket):
    for name in RAW_NAMES:
        store_raw(cloud, name, b"")
    assert list(bucket.names("")) == sorted(RAW_NAMES)
    for name in RAW_NAMES:
        bucket.delete(name)
    assert list(bucket.names("")) == []


def test_a_file_is_uploaded_whatever_characters_its_name_has(gcp, project):
    names = [f"a{chr(code)}" for code in range(1, 0xA1) if chr(code) != "/"] + ["...", " ", "\u2028"]
    write_files(job := project / "job", {f"output/{name}": "x" for name in names})
    bucket = create_bucket(gcp)
    BucketFolder(bucket, "jobs/a/").upload(job, scan(job))
    assert sorted(BucketFolder(bucket, "jobs/a/").list("output").files) == sorted(f"output/{name}" for name in names)


@pytest.mark.parametrize(
    "asked",
    [
        ("PUT", "é +~%/x", {"tagging": ""}, b"<Tagging/>"),
        ("GET", "tab\there", {}),
        ("GET", "", {"list-type": "2", "prefix": "a b/\t+~é", "continuation-token": "1/x+y="}),
    ],
)
def test_a_plain_request_is_signed_as_botocore_signs_it(asked):
    keys = {"AccessKeyId": "id", "SecretAccessKey": "secret", "Token": "token"}
    endpoint = "https://s3.eu-west-1.amazonaws.com"
    address = bucket_process.BucketEndpoint("s3://results/", "s3", "results", "eu-west-1", endpoint, [])
    ours = PlainRequests(address, keys).request(*asked)
    headers = dict(ours.header_items())
    signature = headers.pop("Authorization").rpartition("Signature=")[2]
    request = AWSRequest(ours.method, ours.full_url, headers, ours.data)
    request.context["timestamp"] = headers["X-amz-date"]
    signer = S3SigV4Auth(Credentials(*keys.values()), "s3", "eu-west-1")
    assert signature == signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)


def test_a_refusal_is_one_line_that_is_the_same_each_time(gcp):
    bucket = create_bucket(gcp, credentials=lambda: {"Token": "expired"})
    said = set()
    for _ in range(2):
        with pytest.raises(BucketError, match="gs://gpupool-results/.*401.*invalid authentication") as refusal:
            bucket.put("large", io.BytesIO(bytes(PART_BYTES + 1)))
        said.add(str(refusal.value))
    assert len(said) == 1 and "\n" not in said.pop()


def test_a_bucket_that_cannot_be_reached_says_why(monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(BucketError, match="gs://results: .*Connection refused"):
        open_bucket({"url": "gs://results"}, lambda: {"Token": "t"}).read_json("record")


def test_a_passing_failure_is_tried_again(cloud, bucket):
    cloud.fail("bucket", times=1)
    bucket.put_bytes("record", b"[1]")
    assert bucket.read_json("record") == [1]


def test_an_upload_goes_on_with_new_credentials_when_its_first_ones_expire(gcp, monkeypatch):
    tokens = [USER_TOKEN]
    bucket = create_bucket(gcp, credentials=lambda: {"Token": tokens[-1]})
    file = io.BytesIO(bytes(PART_BYTES + 1))

    def expire_once_begun():
        if file.tell() and len(tokens) == 1:
            wait_for(lambda: gcp.xml_storage.uploads)
            tokens.append("renewed")
            monkeypatch.setattr("tests.emulators.gcp.USER_TOKEN", "renewed")

    bucket.put("large", file, expire_once_begun)
    assert len(gcp.storage.objects["gpupool-results"]["large"]) == PART_BYTES + 1


def test_with_no_credentials_the_nodes_role_is_used(aws):
    create_bucket(aws).put_bytes("record", b"[1]")
    keys = json.dumps({"AccessKeyId": "admin", "SecretAccessKey": "test", "Token": "test"})
    with metadata_server(lambda path: keys if path.endswith("/role") else "role"):
        assert open_bucket({"url": "s3://gpupool-results/", "region": "us-east-1"}).read_json("record") == [1]


def test_a_login_that_obstore_cannot_read_is_no_obstacle(gcp, project, monkeypatch):
    login = {".config/gcloud/application_default_credentials.json": '{"type": "external_account"}'}
    write_files(project, login)
    monkeypatch.setenv("HOME", str(project))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(project.joinpath(*login)))
    assert create_bucket(gcp).read_json("record") is None


def test_a_forked_child_and_its_parent_both_go_on_using_the_bucket(gcp):
    bucket = create_bucket(gcp)
    bucket.put_bytes("parent", b"1")
    child = multiprocessing.get_context("fork").Process(target=bucket.put_bytes, args=["child", b"2"])
    child.start()
    child.join()
    assert [bucket.read_json("parent"), bucket.read_json("child")] == [1, 2]


def test_the_buckets_process_leaves_when_idle_and_comes_back(gcp, monkeypatch):
    monkeypatch.setattr(bucket_process, "IDLE_SECONDS", 0.5)
    bucket = create_bucket(gcp, "idle")
    gcp.on_request = lambda _: time.sleep(1)  # a request that is under way keeps it
    bucket.put_bytes("record", b"[1]")
    gcp.on_request = None
    wait_for(lambda: not process_of(bucket))
    assert bucket.read_json("record") == [1]


def test_a_process_that_is_killed_fails_its_request_and_is_replaced(gcp):
    bucket = create_bucket(gcp, "killed")
    gcp.on_request = lambda _: process_of(bucket).kill()
    with pytest.raises(BucketError, match="ended in the middle of a request"):
        bucket.read_json("record")
    gcp.on_request = None
    assert bucket.read_json("record") is None


def test_a_process_that_dies_before_it_takes_a_request_is_replaced(gcp):
    bucket = create_bucket(gcp, "dying")
    bucket.put_bytes("record", b"[1]")
    process = process_of(bucket)
    process.suspend()
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
    threading.Timer(0.5, process.kill).start()
    assert bucket.read_json("record") == [1]


class OneRecord(http.server.BaseHTTPRequestHandler):
    """Answers every request with one object, and notes what was asked for."""

    def do_GET(self):
        self.server.asked = self.path
        headers = 'Content-Length: 3\r\nETag: "1"\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT'
        self.wfile.write(f"HTTP/1.0 200 OK\r\n{headers}\r\n\r\n[7]".encode())


def test_a_certificate_file_that_holds_none_is_no_obstacle(gcp, tmp_path, monkeypatch):
    (tmp_path / "authorities").write_bytes(b"# none \xff\n")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authorities"))
    assert create_bucket(gcp).read_json("record") is None


def test_requests_go_through_the_users_proxy(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), OneRecord) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", "http://storage.invalid")
        assert open_bucket({"url": "gs://results"}, lambda: {"Token": "t"}).read_json("record") == [7]
        assert proxy.asked == "http://storage.invalid/results/record"


@pytest.mark.parametrize("source", ["certifi", "SSL_CERT_FILE", "Python"])
def test_a_certificate_is_trusted_from(source, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test", "-keyout", key, "-out", certificate]
    run("openssl", *request, "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE")
    if source == "certifi":
        monkeypatch.setattr(certifi, "where", lambda: str(certificate))
    elif source == "Python":
        paths = ssl.get_default_verify_paths()._replace(cafile=str(certificate))
        monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    else:
        # On Linux obstore would read the variable itself, which it does not on macOS.
        without = bucket_process._environment()
        monkeypatch.setattr(bucket_process, "_environment", lambda: without)
        monkeypatch.setenv(source, str(certificate))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with http.server.HTTPServer(("127.0.0.1", 0), OneRecord) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"https://127.0.0.1:{server.server_port}")
        assert open_bucket({"url": "gs://results"}, lambda: {"Token": "t"}).read_json("record") == [7]
