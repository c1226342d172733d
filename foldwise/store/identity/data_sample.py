"""A bounded sample of a data set's files, and whether two samples are of the same data.

The sample holds the files whose names have the lowest checksums. So it is the same wherever the data lies, and files
that are added displace only a few of it. Each kind of file has a sample of its own, so that the one table of labels
beside 100,000 images is never missed.
"""

import hashlib
import heapq
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from foldwise.core.files import digest

_FILES_OF_A_KIND = 200
_KINDS = 12
_BYTES_OF_A_FILE = 512 << 10
_BYTES_OF_A_FEW_FILES = 256 << 20  # shared by the files of a kind, if they are so few
_FEW = 4
_BLOCKS = 16
_LONGEST_SUFFIX = 10
_MOST_GROWTH_IN_A_MOVE = 1.25


@dataclass(frozen=True)
class Kind:
    """The files at one depth with one suffix."""

    count: int
    names: str  # a digest of all their names
    limit: str  # the highest rank that was sampled
    files: dict[str, list[str]]  # by relative name: the checksum of a few blocks, and perhaps one of many more

    def changed_file(self, other: "Kind") -> str | None:
        for name in sorted(self.files.keys() & other.files.keys()):
            if any(ours != theirs for ours, theirs in zip(self.files[name], other.files[name], strict=False)):
                return name
        return None

    def lacking_in(self, other: "Kind") -> int:
        """Counts the sampled files that the other's sample would hold, if it had them."""
        return sum(name not in other.files and rank(name) <= other.limit for name in self.files)


@dataclass(frozen=True)
class DataSample:
    name: Any  # what the value counts by where its files are not at hand
    place: str
    is_listing: bool  # every file that is there is trained on, as a stream's shards are
    kinds: dict[str, Kind] = field(default_factory=dict)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "DataSample":
        kinds = {name: Kind(**kind) for name, kind in content["kinds"].items()}
        return cls(content["name"], content["place"], content["is_listing"], kinds)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def content(self) -> dict[str, Any]:
        content: dict[str, Any] = {name: kind.files for name, kind in self.kinds.items()}
        if self.is_listing:
            content["names"] = sorted(kind.names for kind in self.kinds.values())
        return content

    def is_same_data(self, other: "DataSample") -> bool:
        """Files may be added or gone. None may differ, nor may most have made way for others."""
        shared_kinds = self.kinds.keys() & other.kinds.keys()
        pairs = [(self.kinds[name], other.kinds[name]) for name in shared_kinds]
        for ours, theirs in pairs:
            fewer, more = sorted([ours.count, theirs.count])
            is_a_part = self.place != other.place and more > fewer * _MOST_GROWTH_IN_A_MOVE
            has_other_shards = self.is_listing and ours.names != theirs.names
            if is_a_part or has_other_shards or ours.changed_file(theirs) is not None:
                return False

        shared = sum(len(ours.files.keys() & theirs.files.keys()) for ours, theirs in pairs)
        gone = sum(ours.lacking_in(theirs) for ours, theirs in pairs)
        added = sum(theirs.lacking_in(ours) for ours, theirs in pairs)
        if min(gone, added) > shared:
            return False
        # Or made way for another kind, as PNGs for JPEGs.
        stayed = sum(min(ours.count, theirs.count) for ours, theirs in pairs)
        return min(self._count_outside(shared_kinds), other._count_outside(shared_kinds)) <= stayed

    def changed_file(self, other: "DataSample") -> str | None:
        """The name of one, for a message."""
        names = [kind.changed_file(other.kinds[name]) for name, kind in self.kinds.items() if name in other.kinds]
        return next(filter(None, names), None)

    def without_files_written_since(self, moment: float) -> "DataSample":
        kinds = {}
        for kind_name, kind in self.kinds.items():
            files = {name: sums for name, sums in kind.files.items() if not _is_newer(Path(self.place, name), moment)}
            kinds[kind_name] = replace(kind, files=files)
        return replace(self, kinds=kinds)

    def _count_outside(self, kinds: Collection[str]) -> int:
        return sum(kind.count for name, kind in self.kinds.items() if name not in kinds)


def _is_newer(file: Path, moment: float) -> bool:
    try:
        return moment <= file.stat().st_mtime <= time.time()
    except OSError:
        return False


def rank(name: str) -> str:
    return hashlib.blake2b(name.encode(errors="surrogateescape"), digest_size=6).hexdigest()


def sample_kinds(paths: Mapping[str, str]) -> dict[str, Kind]:
    """`paths` has each file's path by its relative name."""
    by_kind = defaultdict(list)
    for name in paths:
        by_kind[_kind_of(name)].append(name)
    largest = sorted(by_kind, key=lambda kind: (-len(by_kind[kind]), kind))[:_KINDS]
    return {kind: _sample(by_kind[kind], paths) for kind in sorted(largest)}


def _kind_of(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    is_a_suffix = dot and len(suffix) <= _LONGEST_SUFFIX and suffix.isalnum() and suffix[0].isalpha()
    if not is_a_suffix:  # the end of a number, or of a UID
        suffix = ""
    return f"{name.count('/')}.{suffix.lower()}"


def _sample(names: list[str], paths: Mapping[str, str]) -> Kind:
    chosen = heapq.nsmallest(_FILES_OF_A_KIND, names, key=rank)
    budgets = [_BYTES_OF_A_FILE]
    if len(names) <= _FEW:  # likely tables, in which one cell may be corrected
        budgets.append(_BYTES_OF_A_FEW_FILES // _FEW)
    files = {}
    for name in chosen:
        try:
            files[_printable(name)] = [_checksum(paths[name], budget) for budget in budgets]
        except OSError:  # removed meanwhile, or not ours to read
            continue
    limit = "g"  # above every rank
    if len(names) > len(chosen):
        limit = rank(chosen[-1])
    return Kind(len(names), digest(sorted(names)), limit, files)


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _checksum(path: str, budget: int) -> str:
    """Of the size and the content. Of a larger file, blocks from its start to its end."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        checksum = hashlib.sha256(str(size).encode())
        for start, length in _blocks(size, budget):
            file.seek(start)
            checksum.update(file.read(length))
    return checksum.hexdigest()[:12]


def _blocks(size: int, budget: int) -> Iterable[tuple[int, int]]:
    if size <= budget:
        return [(0, size)]
    length = budget // _BLOCKS
    return [((size - length) * block // (_BLOCKS - 1), length) for block in range(_BLOCKS)]
