"""Find the table in a text file or a sheet: its separator, its header and its rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from foldwise.core.errors import UsageError
from foldwise.core.tables.contents import Contents

INDEX = "Unnamed: 0"
SEPARATORS = "\t;,|"  # in a tie the first wins: names and numbers often hold commas
HEAD_RECORDS = 100

_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")


class QuoteError(UsageError):
    """A quote that never closes, or closes in the middle of a cell."""


class Record(NamedTuple):
    line: int  # on which it starts
    cells: list[str]

    @property
    def extent(self) -> int:
        """How many cells there are, up to the last that holds something."""
        count = len(self.cells)
        while count and not self.cells[count - 1].strip(" \t"):
            count -= 1
        return count

    def fits(self, header: "Record") -> bool:
        return self.extent <= header.extent <= len(self.cells)

    def has_number(self) -> bool:
        return any(map(_NUMBER.fullmatch, self.cells))


@dataclass(frozen=True)
class Layout:
    separator: str
    header_line: int = 1
    spaced: bool = False  # a space follows every separator
    quoted: bool = True


@contextmanager
def long_cells() -> Iterator[None]:
    """Lift the csv module's limit on a cell while `records` are read. A mask's run-length code passes it."""
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def records(contents: Contents, layout: Layout, strict: bool = True) -> Iterator[Record]:
    """The header and all that follows it."""
    reader = csv.reader(
        islice(contents.lines(), layout.header_line - 1, None),
        delimiter=layout.separator,
        skipinitialspace=layout.spaced,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        strict=strict,
    )
    line = layout.header_line
    try:
        for cells in reader:
            yield Record(line, cells)
            line = layout.header_line + reader.line_num
    except csv.Error:
        raise QuoteError(
            f"{contents.path}, line {line}: a cell opens with a quote (\") that does not close at the cell's end."
        ) from None


def find_layout(contents: Contents) -> Layout:
    """The separator under which the first rows best fit a header."""
    readings = _readings(contents)
    by_fit = {}
    by_width = {}
    for layout, top in readings:
        filled = [record for record in top if record.extent]
        if not filled:
            continue
        by_width[replace(layout, header_line=filled[0].line)] = (len(filled[0].cells), layout.separator == ",")
        header = find_header(top)
        if header:
            body = [record for record in filled if record.line >= header.line]
            share = sum(record.fits(header) for record in body) / len(body)
            by_fit[replace(layout, header_line=header.line)] = (share, -header.line)
    if by_fit:
        return max(by_fit, key=by_fit.__getitem__)
    if len(by_width) < len(readings):
        raise UsageError(f"{contents.path} is empty.")
    return max(by_width, key=by_width.__getitem__)  # one column, or damage that `rows` will name


def _readings(contents: Contents) -> list[tuple[Layout, list[Record]]]:
    """The first records, under the comma and under each other separator that they hold."""
    by_comma = _head(contents, Layout(","))
    seen = "".join("".join(record.cells) for record in by_comma)
    readings = []
    for separator in SEPARATORS:
        layout = Layout(separator)
        if separator == ",":
            top = by_comma
        elif separator in seen:
            top = _head(contents, layout)
        else:
            continue
        if _is_spaced(top):
            layout = Layout(separator, spaced=True)
            top = _head(contents, layout)
        readings.append((layout, top))
    return readings


def _head(contents: Contents, layout: Layout) -> list[Record]:
    return list(islice(records(contents, layout, strict=False), HEAD_RECORDS))


def _is_spaced(top: list[Record]) -> bool:
    """Whether the header has a space after each separator, and so do most cells below."""
    split = [record.cells for record in top if record.extent > 1]
    if len(split) < 2 or any(name and not name.startswith(" ") for name in split[0][1:]):
        return False
    below = [cell for cells in split[1:] for cell in cells[1:] if cell]
    return sum(cell.startswith(" ") for cell in below) > len(below) / 2


def find_header(top: list[Record]) -> Record | None:
    """The first record that spans the table, if it has several names and all above it is plainly not data."""
    filled = [record for record in top if record.extent]
    if not filled:
        return None
    lower_extents = Counter(record.extent for record in filled[len(filled) // 2 :])
    usual_extent = max(2, lower_extents.most_common(1)[0][0])
    spanning = [at for at, record in enumerate(filled) if record.extent >= usual_extent]
    if not spanning:
        return None
    at = spanning[0]
    header = filled[at]
    if at == 0:
        return header
    follows_empty_row = not top[top.index(header) - 1].extent
    if _is_header_under_notes(header, filled[:at], filled[at + 1 :], follows_empty_row):
        return header
    return None


def _is_header_under_notes(header: Record, above: list[Record], below: list[Record], follows_empty_row: bool) -> bool:
    if _NUMBER.fullmatch(header.cells[0] or header.cells[1]):
        return False
    if all(record.cells[0].startswith(("#", "sep=")) for record in above):
        return True
    if not all(record.fits(header) for record in below[:3]):
        return False
    if follows_empty_row:
        return True
    under_titles = all(record.extent == 1 for record in above)
    title_is_padded = len(above[0].cells) > 1
    names_over_numbers = not header.has_number() and any(record.has_number() for record in below)
    return under_titles and (names_over_numbers or title_is_padded)


def column_names(path: Path, header: Record) -> list[str]:
    """A name for each column, which is empty for a gap between columns."""
    names = [cell.strip() for cell in header.cells[: header.extent]]
    counting = [str(number) for number in range(len(names))]  # pandas' names for unnamed columns
    if all(map(_NUMBER.fullmatch, names)) and names != counting:
        raise UsageError(f"{path}, line {header.line}: numbers where the column names should be. Add a header.")
    names[0] = names[0] or INDEX
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UsageError(f"{path}, line {header.line}: {count} columns are named {name!r}.")
    return names


def rows(path: Path, header: Record, body: Iterable[Record]) -> Iterator[Record]:
    """The named cells of every row that is not empty. A row that does not fit the header is refused."""
    names = column_names(path, header)
    all_named = all(names)
    for record in body:
        is_lone_empty_cell = len(names) == 1 and record.cells == [""]
        if not record.extent and not is_lone_empty_cell:
            continue
        if all_named and len(record.cells) == len(names):
            yield record
        else:
            yield Record(record.line, _named_cells(path, header, names, record))


def _named_cells(path: Path, header: Record, names: list[str], record: Record) -> list[str]:
    if len(record.cells) < len(names):
        raise UsageError(
            f"{path}, line {record.line}: only {len(record.cells)} of the {len(names)} cells that the header on line "
            f"{header.line} names. Is the row cut short?"
        )
    named = []
    for at, cell in enumerate(record.cells):
        if at < len(names) and names[at]:
            named.append(cell)
        elif cell.strip():
            raise UsageError(
                f"{path}, line {record.line}: {cell[:40]!r} stands in column {at + 1}, which has no name in the "
                f"header on line {header.line}. Name the column, remove the cell, or quote a text that was split."
            )
    return named
