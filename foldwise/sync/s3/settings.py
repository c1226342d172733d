"""Where an experiment lies in S3, and the keys to it."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from foldwise.core.errors import UploadIncomplete
from foldwise.core.secrets import scrub

LOCATION = ("name", "s3_bucket_name", "s3_prefix", "s3_endpoint_url")
KEYS = ("s3_access_key", "s3_secret_key")
DEFAULT_FOLDER = ""


def portable_folder(output_dir: object, name: object) -> str:
    """An output_dir, spelled alike from any machine: from the working folder or the home folder if it lies there."""
    if not output_dir:
        return DEFAULT_FOLDER
    path = Path(os.path.normpath(os.path.expanduser(str(output_dir))))
    if path.is_absolute():
        if path.is_relative_to(Path.cwd()):
            path = path.relative_to(Path.cwd())
        elif path.is_relative_to(Path.home()):
            path = "~" / path.relative_to(Path.home())
    if path == Path("output", str(name)):
        return DEFAULT_FOLDER
    return path.as_posix()


def folder_path(folder: str, name: str) -> str:
    if folder == DEFAULT_FOLDER:
        return f"output/{name}"
    return folder


def is_outside(folder: str) -> bool:
    """Of the working folder, so that it may have another name on another machine."""
    return folder.startswith("~") or os.path.isabs(folder)


@dataclass(frozen=True)
class Settings:
    name: str = ""
    s3_bucket_name: str = ""
    s3_prefix: str = "output"
    s3_endpoint_url: str = ""
    s3_access_key: str = field(default="", repr=False)
    s3_secret_key: str = field(default="", repr=False)
    s3_retry_seconds: float = 60
    folder: str = DEFAULT_FOLDER  # output_dir, as `portable_folder` spells it
    place: str | None = None  # the experiment's name in the bucket, once that is known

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
        return cls(**given, folder=portable_folder(getattr(cfg, "output_dir", None), given.get("name")))

    @property
    def place_by_folder(self) -> str:
        parts = folder_path(self.folder, self.name).split("/")
        return f"{self.name}@" + "+".join(quote(part, safe="") for part in parts)

    @property
    def likely_place(self) -> str:
        if self.place is not None:
            return self.place
        if self.folder == DEFAULT_FOLDER:
            return self.name
        return self.place_by_folder

    @property
    def root(self) -> str:
        """What all of the experiment's keys start with."""
        parts = f"{self.s3_prefix}/{self.likely_place}".split("/")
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
