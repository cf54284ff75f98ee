"""Signs a request to AWS with AWS's own library, which only a node that has a bucket on S3 is given."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from urllib.parse import urlsplit
from urllib.request import Request


def sign(request: Request, service: str, region: str | None, keys: Mapping[str, str]) -> Request:
    """The same request, with the headers that prove who sends it."""
    from awscrt import auth
    from awscrt.http import HttpHeaders, HttpRequest

    parts = urlsplit(request.full_url)
    body = request.data if isinstance(request.data, bytes) else b""
    signing = auth.AwsSigningConfig(
        algorithm=auth.AwsSigningAlgorithm.V4,
        signature_type=auth.AwsSignatureType.HTTP_REQUEST_HEADERS,
        credentials_provider=auth.AwsCredentialsProvider.new_static(
            keys["AccessKeyId"], keys["SecretAccessKey"], keys.get("Token")
        ),
        region=region,
        service=service,
        signed_body_value=hashlib.sha256(body).hexdigest(),
        signed_body_header_type=auth.AwsSignedBodyHeaderType.X_AMZ_CONTENT_SHA_256,
        # S3, unlike AWS's other services, signs a path as it is sent.
        use_double_uri_encode=service != "s3",
        should_normalize_uri_path=service != "s3",
    )
    target = f"{parts.path}?{parts.query}" if parts.query else parts.path
    unsigned = HttpRequest(request.get_method(), target, HttpHeaders([("Host", parts.netloc), *request.header_items()]))
    headers = dict(auth.aws_sign_request(unsigned, signing).result().headers)
    return Request(request.full_url, request.data, headers, method=request.get_method())
