"""An experiment's objects, by names relative to its root. All that goes up or comes down is verified."""

import copy
import io
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

from foldwise.sync.s3.client import make_client, transfer_config
from foldwise.sync.s3.errors import BucketError, Changed, Damaged, translated_errors
from foldwise.sync.s3.settings import Settings
from foldwise.sync.s3.snapshot import Snapshot, Snapshots, VerifyingReader, hash_file

PART_SIZE = 16 << 20
COPY_PART_SIZE = 256 << 20
_WRITE_CHECK = ".write_check"
_ORIGIN = "origin"
_ORIGIN_PREFIX = "output_dir="  # stores drop an empty value


@dataclass(frozen=True)
class Stored:
    name: str
    size: int
    etag: str
    modified: datetime


class Bucket:
    """`on_progress` is called whenever work advances, so that a slow line is not taken for a dead one."""

    def __init__(self, settings: Settings, on_progress: Callable[[], None] = lambda: None) -> None:
        self.settings = settings
        self.client = make_client(settings)
        self.snapshots = Snapshots(on_progress)
        self.on_progress = on_progress
        self._name = settings.s3_bucket_name
        self._digests: dict[tuple[str, str], str | None] = {}  # by name and ETag
        self._furthest: dict[tuple[str, ...], int] = {}  # of each transfer, over all its attempts

    def at(self, place: str) -> "Bucket":
        """The objects under another name, through the same client."""
        other = copy.copy(self)
        other.settings = replace(self.settings, place=place)
        other._digests = {}
        other._furthest = {}
        return other

    def places(self) -> list[str]:
        """The names that experiments of this name have for their output_dir."""
        start = self.at(f"{self.settings.name}@").settings.root.removesuffix("/")
        found = []
        with translated_errors():
            paginator = self.client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self._name, Prefix=start, Delimiter="/"):
                for item in page.get("CommonPrefixes", []):
                    found.append(f"{self.settings.name}@{item['Prefix'].removeprefix(start).removesuffix('/')}")
        return [place for place in found if self.at(place).has_files()]

    def has_files(self) -> bool:
        """A write check does not count, nor does the empty folder that it leaves in some stores."""
        with translated_errors():
            paginator = self.client.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=self._name, Prefix=self.settings.root, PaginationConfig={"PageSize": 10})
            for page in pages:
                self.on_progress()
                if any(not item["Key"].endswith(("/", _WRITE_CHECK)) for item in page.get("Contents", [])):
                    return True
        return False

    def origin(self, name: str) -> str | None:
        """The output_dir that the object was uploaded from, if that was noted."""
        noted = _metadata(self._head(name)).get(_ORIGIN)
        self.on_progress()
        if noted is None:
            return None
        return unquote(noted.removeprefix(_ORIGIN_PREFIX))

    def check_writable(self) -> None:
        with translated_errors():
            # Listing comes first: it names a missing bucket, which some stores create when it is written to.
            self.client.list_objects_v2(Bucket=self._name, Prefix=self.settings.root, MaxKeys=1)
            # One name for all, so that the next check removes what a killed one left. It is not read back, since
            # another fold's check may have removed it by then.
            self.client.put_object(Bucket=self._name, Key=self._key(_WRITE_CHECK), Body=io.BytesIO(b"foldwise"))
        self.delete(_WRITE_CHECK)

    def listing(self, start: str = "") -> dict[str, Stored]:
        """The objects whose names start so."""
        found = {}
        count = self._counter("list", start)
        with translated_errors():
            pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=self._key(start))
            for page in pages:
                count(1)
                for item in page.get("Contents", []):
                    name = item["Key"].removeprefix(self.settings.root)
                    if name and not name.endswith("/"):  # some tools keep an empty object for each folder
                        found[name] = Stored(name, item["Size"], item.get("ETag", ""), item["LastModified"])
        return found

    def sha256(self, stored: Stored) -> str | None:
        """None for an object that another tool put there."""
        if (stored.name, stored.etag) not in self._digests:
            self._digests[stored.name, stored.etag] = _sha256_in(self._head(stored.name))
            self.on_progress()
        return self._digests[stored.name, stored.etag]

    def holds(self, stored: Stored | None, snapshot: Snapshot) -> bool:
        return stored is not None and stored.size == snapshot.size and self.sha256(stored) == snapshot.sha256

    def holds_file(self, stored: Stored | None, path: Path) -> bool:
        """Whether the object is this file as it is now."""
        if stored is None or not path.is_file() or path.stat().st_size != stored.size:
            return False
        with self.snapshots.open(path) as snapshot:
            return self.holds(stored, snapshot)

    def upload(self, name: str, snapshot: Snapshot, with_origin: bool = False) -> Stored:
        metadata = {"sha256": snapshot.sha256}
        if with_origin:
            metadata[_ORIGIN] = _ORIGIN_PREFIX + quote(self.settings.folder)
        with translated_errors():
            self.client.upload_fileobj(
                VerifyingReader(snapshot),
                self._name,
                self._key(name),
                ExtraArgs={"Metadata": metadata},
                Callback=self._counter("upload", name, snapshot.sha256),
                Config=transfer_config(snapshot.size, PART_SIZE),
            )
        head = self._head(name)
        if head["ContentLength"] != snapshot.size or _sha256_in(head) != snapshot.sha256:
            self.delete(name)
            raise BucketError(f"{name} arrived with another size or SHA-256 than was sent")
        self.on_progress()
        stored = Stored(name, snapshot.size, head.get("ETag", ""), head["LastModified"])
        self._digests[name, stored.etag] = snapshot.sha256
        return stored

    def download(self, name: str, file: BinaryIO) -> None:
        """Into an empty file that can be read too."""
        head = self._head(name)
        etag = head.get("ETag", "")
        with translated_errors():
            self.client.download_fileobj(
                self._name,
                self._key(name),
                file,
                Callback=self._counter("download", name, etag),
                Config=transfer_config(head["ContentLength"], PART_SIZE),
            )
        size = file.seek(0, os.SEEK_END)
        expected = _sha256_in(head)
        if expected is None or expected == hash_file(file, size, self._counter("verify", name, etag)):
            return
        if self._head(name).get("ETag", "") != etag:
            raise Changed(f"{name} was replaced during its download")
        raise Damaged(f"{self.settings.url}{name} is damaged: its SHA-256 is not the one that it was uploaded with.")

    def read(self, name: str) -> bytes:
        content = io.BytesIO()
        self.download(name, content)
        return content.getvalue()

    def copy(self, stored: Stored, name: str) -> None:
        """Copy within the store."""
        metadata = self._head(stored.name).get("Metadata", {})  # older boto3 drop it from a copy in parts
        with translated_errors():
            self.client.copy(
                {"Bucket": self._name, "Key": self._key(stored.name)},
                self._name,
                self._key(name),
                ExtraArgs={"Metadata": metadata},
                Callback=self._counter("copy", name),
                Config=transfer_config(stored.size, COPY_PART_SIZE),
            )
        if self._head(name)["ContentLength"] != stored.size:
            raise BucketError(f"the copy of {stored.name} has another size")

    def delete(self, name: str) -> None:
        with suppress(Changed), translated_errors():
            self.client.delete_object(Bucket=self._name, Key=self._key(name))

    def _key(self, name: str) -> str:
        return self.settings.root + name

    def _head(self, name: str) -> dict[str, Any]:
        with translated_errors():
            return self.client.head_object(Bucket=self._name, Key=self._key(name))

    def _counter(self, *transfer: str) -> Callable[[int], None]:
        """A callback for one attempt at a transfer, which boto3 gives the bytes that moved, on several threads.

        Bytes that travel a second time are no progress, or a transfer that always fails would never be given up.
        """
        lock = threading.Lock()
        moved = 0

        def count(amount: int) -> None:
            nonlocal moved
            with lock:
                moved += amount
                if moved > self._furthest.get(transfer, 0):
                    self._furthest[transfer] = moved
                    self.on_progress()

        return count


def _sha256_in(head: dict[str, Any]) -> str | None:
    return _metadata(head).get("sha256")


def _metadata(head: dict[str, Any]) -> dict[str, str]:
    """Stores differ in its letter case."""
    return {key.lower(): value for key, value in head.get("Metadata", {}).items()}
