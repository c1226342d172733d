"""Read a table of any format."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pandas as pd

from foldwise.core.errors import UsageError
from foldwise.core.tables.columnar import read_arrow
from foldwise.core.tables.columns import (
    Table,
    are_folds,
    as_folds,
    as_ids,
    column_text,
    refuse_totals,
    restore_labels,
    tidy_names,
)
from foldwise.core.tables.delimited import read_delimited
from foldwise.core.tables.encoding import as_utf8, check_encoding
from foldwise.core.tables.formats import read_json_lines, read_workbook
from foldwise.core.tables.layout import INDEX
from foldwise.core.tables.source import open_source


def read_table(
    path: str | Path,
    id_col: str | None = None,
    *,
    as_text: bool = False,
    text_cols: Sequence[str] = (),
    label_cols: Sequence[str] = (),
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read a table as people save it, or raise a UsageError with the file, the line and the cause.

    `id_col` and `text_cols` keep their spelling: they are int64 where that loses nothing, and strings otherwise.
    Where `label_cols` hold words, `None` and `NA` are words too, and not missing.
    A `fold` column holds integers. With `as_text`, every cell is the text that it is in the file.
    Text is UTF-8. `encoding` names that of a file that is not.
    """
    exact = [name for name in (id_col, *text_cols) if name]
    with load_table(path, exact, as_text=as_text, labels=label_cols, encoding=encoding) as table:
        if "fold" in table.df and not as_text and not are_folds(table.df["fold"]):
            table.df["fold"] = as_folds(table)
        return table.df


@contextmanager
def load_table(
    path: str | Path,
    exact: Sequence[str] = (),
    *,
    as_text: bool = False,
    verbatim: bool = False,
    labels: Sequence[str] = (),
    encoding: str | None = None,
) -> Iterator[Table]:
    """The rows with any folds unchecked. `verbatim` infers no types: cells are text, unless the format has types."""
    check_encoding(encoding)
    with ExitStack() as stack:
        source = stack.enter_context(open_source(Path(path)))
        spelled = [*exact, INDEX]
        if source.format in ("parquet", "feather"):
            table = read_arrow(source, spelled, as_text or verbatim)
        elif source.format == "xlsx":
            table = read_workbook(source, spelled, as_text or verbatim)
        elif source.format == "jsonl":
            table = read_json_lines(
                stack.enter_context(as_utf8(source, encoding)), spelled, as_text, as_text or verbatim
            )
        else:
            table = read_delimited(stack.enter_context(as_utf8(source, encoding)), spelled, as_text or verbatim)

        df = table.df
        if df.empty:
            raise UsageError(f"{path} has no rows.")
        tidy_names(table, exact)
        refuse_totals(table)
        for name in [name for name in df if as_text or name in exact]:
            if not table.is_text and (as_text or df[name].dtype != "int64"):
                df[name] = column_text(df[name])
            if not as_text and df[name].dtype != "int64":
                df[name] = as_ids(df[name])
        words = [name for name in labels if name in df and pd.api.types.infer_dtype(df[name]) == "string"]
        if table.is_text and (gapped := [name for name in words if df[name].hasnans]):
            with load_table(path, gapped, encoding=encoding) as again:
                for name in gapped:
                    restore_labels(table, again.df[name])
        yield table
