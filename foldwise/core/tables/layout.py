"""Find the table in a text file: its separator, its header and its rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from foldwise.core.errors import UsageError
from foldwise.core.tables.encoding import text_of
from foldwise.core.tables.source import Source

INDEX = "Unnamed: 0"
SEPARATORS = "\t;,|"  # in a tie the first wins: names and numbers often hold commas
HEAD_RECORDS = 100

Record = tuple[int, list[str]]  # the line on which it starts, and its cells

_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")

csv.field_size_limit(2**31 - 1)  # a mask's run-length code passes the default


class QuoteError(UsageError):
    """A quote that never closes, or closes in the middle of a cell."""


@dataclass(frozen=True)
class Layout:
    separator: str
    header_line: int = 1
    spaced: bool = False  # a space follows every separator
    quoted: bool = True


def records(source: Source, layout: Layout, strict: bool = True) -> Iterator[Record]:
    with text_of(source) as text:
        for _ in range(layout.header_line - 1):
            text.readline()
        reader = csv.reader(
            text,
            delimiter=layout.separator,
            skipinitialspace=layout.spaced,
            quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
            strict=strict,
        )
        line = layout.header_line
        try:
            for cells in reader:
                yield line, cells
                line = layout.header_line + reader.line_num
        except csv.Error:
            raise QuoteError(
                f"{source.path}, line {line}: a cell opens with a quote (\") that does not close at the cell's end."
            ) from None


def head(source: Source, layout: Layout) -> list[Record]:
    return list(islice(records(source, layout, strict=False), HEAD_RECORDS))


def find_layout(source: Source) -> Layout:
    """The separator under which the first rows best fit a header."""
    fits, widths = {}, {}
    for separator in SEPARATORS:
        layout = Layout(separator, spaced=_is_spaced(source, separator))
        top = head(source, layout)
        filled = [(line, cells) for line, cells in top if extent(cells)]
        if not filled:
            continue
        widths[replace(layout, header_line=filled[0][0])] = len(filled[0][1]), separator == ","
        if header := find_header(top):
            body = [cells for line, cells in filled if line >= header[0]]
            share = sum(_fits(cells, extent(header[1])) for cells in body) / len(body)
            fits[replace(layout, header_line=header[0])] = share, -header[0]
    if fits:
        return max(fits, key=fits.__getitem__)
    if len(widths) < len(SEPARATORS):
        raise UsageError(f"{source.path} is empty.")
    return max(widths, key=widths.__getitem__)  # one column, or damage that `rows` will name


def _is_spaced(source: Source, separator: str) -> bool:
    """Whether the header has a space after each separator, and so do most cells below."""
    split = [cells for _, cells in head(source, Layout(separator)) if extent(cells) > 1]
    if len(split) < 2 or not all(name[:1] in " " for name in split[0][1:]):
        return False
    spaced = sum(cell.startswith(" ") for cells in split[1:] for cell in cells[1:])
    return spaced > sum(bool(cell) for cells in split[1:] for cell in cells[1:]) / 2


def find_header(top: list[Record]) -> Record | None:
    """The first record that spans the table, if it has several names and all above it is plainly not data."""
    filled = [record for record in top if extent(record[1])]
    if not filled:
        return None
    usual = max(2, Counter(extent(cells) for _, cells in filled[len(filled) // 2 :]).most_common(1)[0][0])
    at = next((at for at, (_, cells) in enumerate(filled) if extent(cells) >= usual), None)
    if not at:
        return None if at is None else filled[0]
    names = filled[at][1]
    if _NUMBER.fullmatch(names[0] or names[1]):
        return None
    above, below = [cells for _, cells in filled[:at]], [cells for _, cells in filled[at + 1 :]]
    if all(cells[0].startswith(("#", "sep=")) for cells in above):
        return filled[at]
    if not all(_fits(cells, extent(names)) for cells in below[:3]):
        return None
    set_apart = not extent(top[top.index(filled[at]) - 1][1])
    titles = all(extent(cells) == 1 for cells in above)
    names_over_numbers = not _has_number(names) and any(map(_has_number, below))
    return filled[at] if set_apart or (titles and (names_over_numbers or len(above[0]) > 1)) else None


def column_names(path: Path, header: Record) -> list[str]:
    line, cells = header
    names = [cell.strip() for cell in cells[: extent(cells)]]
    counting = [str(number) for number in range(len(names))]  # pandas' names for unnamed columns
    if all(map(_NUMBER.fullmatch, names)) and names != counting:
        raise UsageError(f"{path}, line {line}: numbers where the column names should be. Add a header.")
    names[0] = names[0] or INDEX
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise UsageError(f"{path}, line {line}: {count} columns are named {name!r}.")
    return names


def rows(path: Path, header: Record, body: Iterable[Record]) -> Iterator[Record]:
    """The named cells of every row that is not empty. A row that does not fit the header is refused."""
    names = column_names(path, header)
    width = len(names)
    unnamed = [at for at, name in enumerate(names) if not name]
    for line, cells in body:
        if not extent(cells) and not (width == 1 and cells == [""]):
            continue
        if len(cells) == width and not unnamed:
            yield line, cells
            continue
        if len(cells) < width:
            raise UsageError(
                f"{path}, line {line}: only {len(cells)} of the {width} cells that the header on line {header[0]} "
                "names. Is the row cut short?"
            )
        for at in (*unnamed, *range(width, len(cells))):
            if cells[at].strip():
                raise UsageError(
                    f"{path}, line {line}: {cells[at][:40]!r} stands in column {at + 1}, which has no name in the "
                    f"header on line {header[0]}. Name the column, remove the cell, or quote a text that was split."
                )
        yield line, [cell for name, cell in zip(names, cells, strict=False) if name]


def extent(cells: list[str]) -> int:
    """How many cells there are, up to the last that holds something."""
    count = len(cells)
    while count and not cells[count - 1].strip(" \t"):
        count -= 1
    return count


def _fits(cells: list[str], width: int) -> bool:
    return extent(cells) <= width <= len(cells)


def _has_number(cells: list[str]) -> bool:
    return any(map(_NUMBER.fullmatch, cells))
