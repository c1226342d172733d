"""One quick pass over a text file's bytes, for what pandas passes over in silence: short rows, and ids such as 007."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

from foldwise.core.tables.source import blocks

_QUOTE, _LF, _CR = b'"\n\r'


@dataclass
class Survey:
    rows: int
    column_bytes: dict[int, int]


def survey(file: IO[bytes], separator: str, width: int, columns: Sequence[int]) -> Survey | None:
    """Count the rows below a one-line header, and the bytes in some columns. None unless every row is regular."""
    file.seek(0)
    header = file.readline()
    if b"\r" in header[:-2]:
        return None
    found = Survey(0, dict.fromkeys(columns, 0))
    cells, in_quotes = 0, False
    for block in blocks(file, len(header)):
        data = np.frombuffer(block if block.endswith(b"\n") else block + b"\n", np.uint8)
        is_break = data == _LF
        ends, breaks = np.flatnonzero((data == ord(separator)) | is_break), np.count_nonzero(is_break)
        if in_quotes or b'"' in block:
            quotes = np.flatnonzero(data == _QUOTE)
            opening, closing = quotes[int(in_quotes) :: 2], quotes[int(not in_quotes) :: 2]
            beside = data[np.concatenate([opening - 1, closing + 1])]
            if not np.isin(beside, [ord(separator), _QUOTE, _LF, _CR]).all():
                return None
            ends = ends[np.searchsorted(quotes, ends) & 1 == in_quotes]
            breaks = np.count_nonzero(is_break[ends])
            in_quotes ^= bool(len(quotes) % 2)

        line_ends = ends[(width - 1 - cells) % width :: width].copy()
        if breaks != len(line_ends) or not is_break.take(line_ends).all():
            return None
        if _has_empty_row(block, data, line_ends, separator):
            return None
        for column in columns:
            first = (column - cells) % width
            stops = ends[first::width]
            starts = ends[(first - 1) % width :: width][: len(stops) - (first == 0)]
            found.column_bytes[column] += int(stops.sum() - starts.sum()) - len(starts)
            if column == width - 1 and b"\r" in block:
                found.column_bytes[column] -= int(np.count_nonzero(data[line_ends - 1] == _CR))
        cells += len(ends)
        found.rows += len(line_ends)
    return None if in_quotes else found


def _has_empty_row(block: bytes, data: np.ndarray, line_ends: np.ndarray, separator: str) -> bool:
    starts = np.concatenate([[0], line_ends + 1])[:-1]
    first = data.take(starts)
    suspects = (first == ord(separator)) | (first <= ord(" "))
    if b'"' in block:
        suspects |= (first == _QUOTE) & (data.take(starts + 1, mode="clip") <= _QUOTE)
    nothing = f'{separator}" \t\r'.encode()
    return any(not block[starts[at] : line_ends[at]].strip(nothing) for at in np.flatnonzero(suspects))


def digits(numbers: np.ndarray) -> int:
    """The bytes that these integers take when plainly spelled. Every other spelling (007, +7, -0) is longer."""
    negative = np.count_nonzero(numbers < 0)
    total, sizes = len(numbers) + negative, (np.abs(numbers) if negative else numbers).view(np.uint64)
    for power in range(1, len(str(sizes.max()))):
        total += np.count_nonzero(sizes >= np.uint64(10**power))
    return int(total)
