"""Where an experiment lies in S3, and the client that reaches it."""

import shlex
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from foldwise.core.errors import UploadIncomplete, UsageError
from foldwise.core.secrets import remember, scrub

LOCATION = ("name", "s3_bucket_name", "s3_prefix", "s3_endpoint_url")
KEYS = ("s3_access_key", "s3_secret_key")


@dataclass(frozen=True)
class Settings:
    name: str = ""
    s3_bucket_name: str = ""
    s3_prefix: str = "output"
    s3_endpoint_url: str = ""
    s3_access_key: str = field(default="", repr=False)
    s3_secret_key: str = field(default="", repr=False)
    s3_retry_seconds: float = 60

    @classmethod
    def of(cls, cfg: Any) -> "Settings":
        texts = {key: getattr(cfg, key) for key in LOCATION + KEYS if hasattr(cfg, key)}
        given: dict[str, Any] = {key: "" if value is None else str(value) for key, value in texts.items()}
        if getattr(cfg, "s3_retry_seconds", None) is not None:
            given["s3_retry_seconds"] = cfg.s3_retry_seconds
        return cls(**given)

    @property
    def root(self) -> str:
        """What all of the experiment's keys start with."""
        return "".join(f"{part}/" for part in f"{self.s3_prefix}/{self.name}".split("/") if part)

    @property
    def url(self) -> str:
        return f"s3://{self.s3_bucket_name}/{self.root}"

    def client(self) -> Any:
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError

        remember({each.name: getattr(self, each.name) for each in fields(self)})
        if bool(self.s3_access_key) != bool(self.s3_secret_key):
            raise UsageError("Set both s3_access_key and s3_secret_key, or neither to use the usual AWS credentials.")
        config = Config(
            connect_timeout=5,
            read_timeout=30,
            # botocore's retries draw from Python's global generator, which would change the training's draws.
            retries={"mode": "standard", "total_max_attempts": 1},
            # Several compatible stores refuse the newer checksums. Every body carries a Content-MD5 instead.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": False},
        )
        try:
            return boto3.Session().client(
                "s3",
                endpoint_url=self.s3_endpoint_url or None,
                aws_access_key_id=self.s3_access_key or None,
                aws_secret_access_key=self.s3_secret_key or None,
                config=config,
            )
        except ValueError:
            raise UsageError(
                scrub(f"s3_endpoint_url {self.s3_endpoint_url!r} is no URL like https://host:port.")
            ) from None
        except BotoCoreError as error:
            raise UsageError(scrub(f"The AWS settings cannot be used: {error}")) from None

    def incomplete(self, output_dir: Path, cause: object, or_else: str = "") -> UploadIncomplete:
        """The error that ends with the command which completes the upload."""
        shown = [key for key in LOCATION if getattr(self, key) or key == "s3_prefix"]
        command = ["foldwise", "push", str(output_dir.absolute()), *(f"--{key}={getattr(self, key)}" for key in shown)]
        keys = " (add -C with the config that holds the keys, or their flags)" if self.s3_secret_key else ""
        return UploadIncomplete(
            scrub(
                f"The upload to {self.url} is incomplete: {cause}. The files are safe on disk. "
                f"To complete it, {or_else}run this{keys}:\n{shlex.join(command)}"
            )
        )
