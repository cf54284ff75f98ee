"""Buckets on the emulated clouds, reached without gpupool."""

from obstore.store import GCSStore, S3Store

from tests.emulators.gcp import USER_TOKEN

SCHEMES = {"aws": "s3", "gcp": "gs"}


def create_bucket(cloud, name):
    """A bucket of the user's own. On GCP it has uniform access."""
    if cloud.name == "aws":
        cloud.client("s3").create_bucket(Bucket=name)
    else:
        uniform = {"uniformBucketLevelAccess": {"enabled": True}}
        cloud.storage.create_bucket({"name": name, "iamConfiguration": uniform})


def object_store(cloud, bucket, instance=None):
    """obstore on a bucket, with an instance's role, or else as the account's administrator."""
    url = f"http://127.0.0.1:{cloud.port}"
    options = {"client_options": {"allow_http": True, "proxy_url": url, "proxy_excludes": "127.0.0.1"}}
    if cloud.name == "aws":
        key = instance.id if instance else "admin"
        return S3Store(bucket, endpoint=url, region="us-east-1", access_key_id=key, secret_access_key="test", **options)
    token = f"account:{instance.raw['serviceAccounts'][0]['email']}" if instance else USER_TOKEN
    return GCSStore(bucket, base_url=url, credential_provider=lambda: {"token": token, "expires_at": None}, **options)
