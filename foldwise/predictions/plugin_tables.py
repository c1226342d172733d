"""`foldwise.read_table`: the table reader as plug-ins get it, which reads as the loaded config does."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from foldwise.config.current import current_config
from foldwise.core import tables
from foldwise.predictions.labels import read_labelled


def read_table(
    path: str | Path,
    id_col: str | Sequence[str] | None = None,
    *,
    as_text: bool = False,
    text_cols: Sequence[str] = (),
    label_cols: Sequence[str] = (),
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read a table as people save it, or raise a UsageError with the file, the line and the cause.

    `id_col` and `text_cols` keep their spelling, and `label_cols` are typed as a dataset gets its targets. With
    `as_text`, every cell is text. A file that is not UTF-8 is in `encoding`, or else in the loaded config's.
    """
    cfg = current_config()
    encoding = encoding or cfg.table_encoding
    if as_text:
        return tables.read_table(path, id_col, as_text=True, text_cols=text_cols, encoding=encoding)
    return read_labelled(cfg, path, id_col, text_cols, label_cols, encoding)
