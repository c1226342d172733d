"""Runs in an S3 bucket. boto3 is imported only when a bucket is opened."""

from foldwise.sync.s3.mirror import Mirror, upload_s3
from foldwise.sync.s3.patience import Unreachable

__all__ = ["Mirror", "Unreachable", "upload_s3"]
