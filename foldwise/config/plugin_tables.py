"""`foldwise.read_table`: the table reader as plug-ins get it, which knows the config's `table_encoding`.

Plug-ins do not hand it their config, and the copies that stored runs predict through cannot be changed.
"""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from foldwise.config.options import Config
from foldwise.core import tables

_encoding: str | None = None


def use_encoding_of(cfg: Config) -> None:
    global _encoding
    _encoding = cfg.table_encoding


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

    `id_col` and `text_cols` keep their spelling, and in `label_cols` the words `None` and `NA` may be classes. With
    `as_text`, every cell is text. A file that is not UTF-8 is in `encoding`, or else in the loaded config's.
    """
    return tables.read_table(
        path, id_col, as_text=as_text, text_cols=text_cols, label_cols=label_cols, encoding=encoding or _encoding
    )
