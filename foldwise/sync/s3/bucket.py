"""An experiment's objects, by names relative to its root. All that goes up or comes down is verified."""

import base64
import hashlib
import io
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from multiprocessing.pool import ThreadPool
from typing import Any, BinaryIO

from foldwise.core.errors import FoldwiseError
from foldwise.core.secrets import scrub
from foldwise.sync.s3.settings import Settings
from foldwise.sync.s3.snapshot import BLOCK, Changed, Snapshot

PART_SIZE = 16 << 20
MOST_PARTS = 10_000
PARTS_AT_ONCE = 4
COPY_PART_SIZE = 256 << 20

_WRONG_KEY = "the key was refused; check s3_access_key and s3_secret_key, or the AWS credentials"
_LASTING_CAUSES = {
    "NoSuchBucket": "the bucket does not exist; check s3_bucket_name, or create it",
    "InvalidBucketName": "s3_bucket_name is no valid name of a bucket",
    "ParamValidationError": "s3_bucket_name must be a bucket's bare name, without s3:// or a path",
    "InvalidAccessKeyId": _WRONG_KEY,
    "SignatureDoesNotMatch": _WRONG_KEY,
    "AccessDenied": "access was denied; the key is wrong, or may not list, read, write and delete there",
    "NoCredentialsError": "no key was found; set s3_access_key and s3_secret_key, or the usual AWS credentials",
}


class BucketError(FoldwiseError):
    """A request failed, perhaps only for now."""


class Refused(BucketError):
    """The store understood, and said no."""


class Damaged(FoldwiseError):
    """An object is not what was uploaded."""


@dataclass(frozen=True)
class Stored:
    name: str
    size: int
    etag: str
    modified: datetime


@contextmanager
def _plain_errors() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError
    from urllib3.exceptions import HTTPError

    try:
        yield
    except (BotoCoreError, ClientError, HTTPError) as error:
        code = error.response.get("Error", {}).get("Code") if isinstance(error, ClientError) else type(error).__name__
        if code in _LASTING_CAUSES:
            raise Refused(f"{_LASTING_CAUSES[code]} ({code})") from None
        if code in ("NoSuchKey", "404"):
            raise Changed("an object is gone from the bucket") from None
        raise BucketError(scrub(str(error)).rstrip(".")) from None


class _Body(io.BytesIO):
    """Tells when it is read further than before, so that a slow line is not taken for a dead one."""

    def __init__(self, content: bytes, on_read: Callable[[int], None]) -> None:
        super().__init__(content)
        self.on_read = on_read

    def read(self, size: int | None = -1) -> bytes:
        block = super().read(size)
        self.on_read(self.tell())
        return block


class Bucket:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.client = settings.client()
        self.abandoned = False
        self.last_progress = time.monotonic()
        self._furthest: dict[object, int] = {}
        self._digests: dict[tuple[str, str], str | None] = {}

    def progressed(self) -> None:
        self.last_progress = time.monotonic()

    def check_writable(self) -> None:
        # Listing comes first: it names a missing bucket, which some stores create when it is written to.
        self._call("list_objects_v2", Prefix=self.settings.root, MaxKeys=1)
        # One name for all, so that the next check removes what a killed one left. It is not read back, since
        # another fold's check may have removed it by then.
        self._call("put_object", Key=self.settings.root + ".write_check", Body=b"foldwise")
        self.delete(".write_check")

    def listing(self, start: str = "") -> dict[str, Stored]:
        """The objects whose names start so."""
        found = {}
        page: dict[str, Any] = {}
        while True:
            token = {"ContinuationToken": page["NextContinuationToken"]} if page else {}
            page = self._call("list_objects_v2", Prefix=self.settings.root + start, **token)
            for item in page.get("Contents", []):
                name = item["Key"].removeprefix(self.settings.root)
                if name and not name.endswith("/"):  # some tools keep an empty object for each folder
                    found[name] = Stored(name, item["Size"], item.get("ETag", ""), item["LastModified"])
            if not page.get("IsTruncated"):
                return found

    def sha256(self, stored: Stored) -> str | None:
        """None for an object that another tool put there."""
        if (stored.name, stored.etag) not in self._digests:
            self._digests[stored.name, stored.etag] = _sha256_in(self._call("head_object", stored.name))
            self.progressed()
        return self._digests[stored.name, stored.etag]

    def holds(self, stored: Stored | None, snapshot: Snapshot) -> bool:
        return stored is not None and stored.size == snapshot.size and self.sha256(stored) == snapshot.sha256

    def upload(self, name: str, snapshot: Snapshot) -> Stored:
        if snapshot.size > PART_SIZE:
            self._upload_in_parts(name, snapshot)
        else:
            content = snapshot.read()
            _require_unchanged(name, snapshot, hashlib.sha256(content).hexdigest())
            self._send("put_object", name, content, Metadata={"sha256": snapshot.sha256})
        head = self._call("head_object", name)
        if (head["ContentLength"], _sha256_in(head)) != (snapshot.size, snapshot.sha256):
            self.delete(name)
            raise BucketError(f"{name} arrived with another size or SHA-256 than was sent")
        self._digests[name, head.get("ETag", "")] = snapshot.sha256
        return Stored(name, snapshot.size, head.get("ETag", ""), head["LastModified"])

    def download(self, name: str, file: BinaryIO) -> None:
        answer, digest = self._call("get_object", name), hashlib.sha256()
        with _plain_errors(), closing(answer["Body"]) as body:
            for block in body.iter_chunks(BLOCK):
                digest.update(block)
                file.write(block)
                self._reached((name, answer.get("ETag")), file.tell())
        if _sha256_in(answer) not in (None, digest.hexdigest()):
            raise Damaged(
                f"{self.settings.url}{name} is damaged: its SHA-256 is not the one that it was uploaded with."
            )

    def read(self, name: str) -> bytes:
        content = io.BytesIO()
        self.download(name, content)
        return content.getvalue()

    def copy(self, stored: Stored, name: str) -> None:
        """Copy within the store. boto3's own copy sends a condition that SeaweedFS refuses for large objects."""
        source = {"Bucket": self.settings.s3_bucket_name, "Key": self.settings.root + stored.name}
        if stored.size <= COPY_PART_SIZE:
            self._call("copy_object", name, CopySource=source)
        else:
            with self._multipart(name, self.sha256(stored)) as (upload, etags):
                for number, start in enumerate(range(0, stored.size, COPY_PART_SIZE), start=1):
                    span = f"bytes={start}-{min(start + COPY_PART_SIZE, stored.size) - 1}"
                    part = {"UploadId": upload, "PartNumber": number, "CopySourceRange": span}
                    answer = self._call("upload_part_copy", name, CopySource=source, **part)
                    etags.append(answer["CopyPartResult"]["ETag"])
                    self._reached(name, start)
        self._reached(name, stored.size)
        if self._call("head_object", name)["ContentLength"] != stored.size:
            raise BucketError(f"the copy of {stored.name} has another size")

    def delete(self, name: str) -> None:
        with suppress(Changed):
            self._call("delete_object", name)

    def _upload_in_parts(self, name: str, snapshot: Snapshot) -> None:
        """boto3's own transfer sends no Content-MD5, and its threads keep a process from exiting in an outage."""
        digest = hashlib.sha256()
        blocks = enumerate(snapshot.blocks(max(PART_SIZE, snapshot.size // MOST_PARTS + 1)), start=1)
        with self._multipart(name, snapshot.sha256) as (upload, etags), ThreadPool(PARTS_AT_ONCE) as pool:

            def send(number: int, content: bytes) -> str:
                return self._send("upload_part", name, content, UploadId=upload, PartNumber=number)["ETag"]

            while batch := [*itertools.islice(blocks, PARTS_AT_ONCE)]:
                for _, content in batch:
                    digest.update(content)
                etags += pool.starmap(send, batch)
            _require_unchanged(name, snapshot, digest.hexdigest())

    @contextmanager
    def _multipart(self, name: str, sha256: str | None) -> Iterator[tuple[str, list[str]]]:
        """Yield an upload's id and a list for its parts' ETags. The object appears only if the block ends well."""
        upload = self._call("create_multipart_upload", name, Metadata={"sha256": sha256} if sha256 else {})["UploadId"]
        etags: list[str] = []
        try:
            yield upload, etags
            parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, start=1)]
            self._call("complete_multipart_upload", name, UploadId=upload, MultipartUpload={"Parts": parts})
        except Exception:
            with suppress(BucketError, Changed):
                self._call("abort_multipart_upload", name, UploadId=upload)
            raise

    def _send(self, operation: str, name: str, content: bytes, **arguments: Any) -> dict[str, Any]:
        md5 = base64.b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode()
        body = _Body(content, lambda position: self._reached((name, arguments.get("PartNumber"), md5), position))
        return self._call(operation, name, Body=body, ContentMD5=md5, **arguments)

    def _reached(self, transfer: object, position: int) -> None:
        """Bytes that travel a second time are no progress, or a transfer that always fails would never be given up."""
        if position > self._furthest.get(transfer, -1):
            self._furthest[transfer] = position
            self.progressed()

    def _call(self, operation: str, name: str | None = None, **arguments: Any) -> dict[str, Any]:
        arguments["Bucket"] = self.settings.s3_bucket_name
        if name is not None:
            arguments["Key"] = self.settings.root + name
        pauses = [0.4, 0.1]
        while not self.abandoned:
            try:
                with _plain_errors():
                    return getattr(self.client, operation)(**arguments)
            except BucketError as error:
                if isinstance(error, Refused) or not pauses:
                    raise
            time.sleep(pauses.pop())
            if "Body" in arguments:
                arguments["Body"].seek(0)
        raise BucketError("the transfer was given up")


def _sha256_in(answer: dict[str, Any]) -> str | None:
    return {key.lower(): value for key, value in answer.get("Metadata", {}).items()}.get("sha256")


def _require_unchanged(name: str, snapshot: Snapshot, sent: str) -> None:
    if sent != snapshot.sha256:
        raise Changed(f"{name} was rewritten while it was read")
