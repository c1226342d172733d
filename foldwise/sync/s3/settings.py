"""Where an experiment lies in S3, and the keys to it."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foldwise.core.errors import UploadIncomplete
from foldwise.core.secrets import scrub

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
        given: dict[str, Any] = {}
        for key in LOCATION + KEYS:
            if not hasattr(cfg, key):
                continue
            if getattr(cfg, key) is None:
                given[key] = ""
            else:
                given[key] = str(getattr(cfg, key))
        if getattr(cfg, "s3_retry_seconds", None) is not None:
            given["s3_retry_seconds"] = cfg.s3_retry_seconds
        return cls(**given)

    @property
    def root(self) -> str:
        """What all of the experiment's keys start with."""
        parts = f"{self.s3_prefix}/{self.name}".split("/")
        return "".join(f"{part}/" for part in parts if part)

    @property
    def url(self) -> str:
        return f"s3://{self.s3_bucket_name}/{self.root}"

    def incomplete(self, output_dir: Path, cause: object, or_else: str = "") -> UploadIncomplete:
        """The error that ends with the command which completes the upload."""
        command = ["foldwise", "push", str(output_dir.absolute())]
        for key in LOCATION:
            if getattr(self, key) or key == "s3_prefix":  # an empty prefix is not the default
                command.append(f"--{key}={getattr(self, key)}")
        advice = f"{or_else}run this"
        if self.s3_secret_key:
            advice += " (add -C with the config that holds the keys, or their flags)"
        message = (
            f"The upload to {self.url} is incomplete: {cause}. The files are safe on disk. "
            f"To complete it, {advice}:\n{shlex.join(command)}"
        )
        return UploadIncomplete(scrub(message))
