"""boto3, set up to work with AWS and with compatible stores."""

import base64
import hashlib
from typing import Any

from foldwise.core.errors import UsageError
from foldwise.core.secrets import scrub
from foldwise.sync.s3.settings import Settings

_PARTS_AT_ONCE = 4
_MOST_PARTS = 10_000


def make_client(settings: Settings) -> Any:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError

    if bool(settings.s3_access_key) != bool(settings.s3_secret_key):
        raise UsageError("Set both s3_access_key and s3_secret_key, or neither to use the usual AWS credentials.")
    config = Config(
        connect_timeout=5,
        read_timeout=30,
        retries={"mode": "standard"},
        # Several compatible stores refuse the newer checksums. Every body carries a Content-MD5 instead.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
    )
    try:
        client = boto3.Session().client(
            "s3",
            endpoint_url=settings.s3_endpoint_url or None,
            aws_access_key_id=settings.s3_access_key or None,
            aws_secret_access_key=settings.s3_secret_key or None,
            config=config,
        )
    except ValueError:
        message = f"s3_endpoint_url {settings.s3_endpoint_url!r} is no URL like https://host:port."
        raise UsageError(scrub(message)) from None
    except BotoCoreError as error:
        raise UsageError(scrub(f"The AWS settings cannot be used: {error}")) from None
    client.meta.events.register("before-parameter-build.s3.PutObject", _add_content_md5)
    client.meta.events.register("before-parameter-build.s3.UploadPart", _add_content_md5)
    client.meta.events.register("before-parameter-build.s3.UploadPartCopy", _drop_copy_condition)
    return client


def transfer_config(size: int, part_size: int) -> Any:
    """For an object of this size. boto3 cannot see a stream's size, to keep within S3's limit on parts."""
    from boto3.s3.transfer import TransferConfig

    config = TransferConfig(
        multipart_threshold=part_size,
        multipart_chunksize=max(part_size, size // _MOST_PARTS + 1),
        max_concurrency=_PARTS_AT_ONCE,
        preferred_transfer_client="classic",  # the other ignores the client's endpoint and handlers
    )
    config.max_in_memory_upload_chunks = _PARTS_AT_ONCE
    return config


def _add_content_md5(params: dict[str, Any], **_: Any) -> None:
    body = params["Body"]
    md5 = hashlib.md5(body.read(), usedforsecurity=False)
    body.seek(0)
    params["ContentMD5"] = base64.b64encode(md5.digest()).decode()


def _drop_copy_condition(params: dict[str, Any], **_: Any) -> None:
    """SeaweedFS refuses it for an object that was uploaded in parts."""
    params.pop("CopySourceIfMatch", None)
