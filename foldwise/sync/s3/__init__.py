"""Runs in an S3 bucket. Only the process in worker.py imports boto3."""

from foldwise.sync.s3.errors import Unreachable
from foldwise.sync.s3.mirror import Mirror, upload_s3

__all__ = ["Mirror", "Unreachable", "upload_s3"]
