"""Read a FASTA file as the rows of a table."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import foldwise as fw

SUFFIX = re.compile(r"\.(fa|fna|fas|fasta)(\.gz)?$", re.IGNORECASE)
REGION = re.compile(r"(?P<chr>[^:\s]+):(?P<start>\d+)-(?P<end>\d+)(\((?P<strand>[-+.])\))?$")  # as bedtools writes it


def is_fasta(path: str) -> bool:
    return SUFFIX.search(path) is not None


def read_fasta(path: str, id_col: str) -> Iterator[dict[str, str]]:
    header: dict[str, str] = {}
    bases: list[str] = []
    for line in read_lines(path):
        if line.startswith(">"):
            if header:
                yield header | {"sequence": "".join(bases)}
            header = parse_header(line, id_col)
            bases = []
        elif header:
            bases.append(line)
        else:
            raise fw.UsageError(f"{path} is no FASTA file: it does not start with >.")
    if header:
        yield header | {"sequence": "".join(bases)}


def read_lines(path: str) -> Iterator[str]:
    """Those that are not blank, stripped."""
    open_file = gzip.open if path.lower().endswith(".gz") else open
    try:
        with open_file(Path(path).expanduser(), "rt", encoding="utf-8-sig") as file:
            for line in file:
                if not line.isspace():
                    yield line.strip()
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise fw.UsageError(f"Cannot read {path}: {error}") from None


def parse_header(line: str, id_col: str) -> dict[str, str]:
    """The first word is the id, and may end in a region. Further words such as `activity=1.5` are columns."""
    words = line.removeprefix(">").split()
    if not words:
        raise fw.UsageError("A FASTA header has no id.")
    columns = {id_col: words[0]}
    region = REGION.search(words[0])
    if region:
        columns.update(region.groupdict())
    for word in words[1:]:
        if "=" in word:
            name, value = word.split("=", 1)
            columns[name] = value
    return columns
