"""How a transfer fails, and boto3's errors in those terms."""

from collections.abc import Iterator
from contextlib import contextmanager

from foldwise.core.errors import FoldwiseError, UsageError
from foldwise.core.secrets import scrub

_WRONG_KEY = "the key was refused; check s3_access_key and s3_secret_key, or the AWS credentials"
_DENIED = "access was denied; the key is wrong, or may not list, read, write and delete there"
_LASTING_CAUSES = {
    "NoSuchBucket": "the bucket does not exist; check s3_bucket_name, or create it",
    "InvalidBucketName": "s3_bucket_name is no valid name of a bucket",
    "ParamValidationError": "s3_bucket_name must be a bucket's bare name, without s3:// or a path",
    "InvalidAccessKeyId": _WRONG_KEY,
    "SignatureDoesNotMatch": _WRONG_KEY,
    "AccessDenied": _DENIED,
    "403": _DENIED,  # the answer to a HEAD has no body to name the cause
    "NoCredentialsError": "no key was found; set s3_access_key and s3_secret_key, or the usual AWS credentials",
}


class BucketError(FoldwiseError):
    """A request failed, perhaps only for now."""


class Refused(BucketError):
    """The store understood, and said no."""


class Unreachable(UsageError):
    """The endpoint failed from the first request on: a wrong address, or an outage."""


class Damaged(FoldwiseError):
    """An object is not what was uploaded."""


class Changed(Exception):
    """Files or objects changed while they were copied, so the work starts over."""


@contextmanager
def translated_errors() -> Iterator[None]:
    """Around a call to boto3."""
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except ClientError as error:
        raise _translate(error, error.response.get("Error", {}).get("Code")) from None
    except BotoCoreError as error:
        raise _translate(error, type(error).__name__) from None
    except (Changed, OSError):  # from the file on disk
        raise
    except Exception as error:  # those of s3transfer and urllib3 share no base class
        raise _translate(error, type(error).__name__) from None


def _translate(error: Exception, code: str) -> Exception:
    if code in _LASTING_CAUSES:
        return Refused(f"{_LASTING_CAUSES[code]} ({code})")
    if code in ("NoSuchKey", "404"):
        return Changed("an object is gone from the bucket")
    return BucketError(scrub(str(error)).rstrip("."))
