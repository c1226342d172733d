"""The one way that tables are read and written."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from foldwise.core.errors import UsageError
from foldwise.core.files import atomic


def read_table(
    path: str | Path, id_col: str | None = None, *, as_text: bool = False, text_cols: Sequence[str] = ()
) -> pd.DataFrame:
    if not Path(path).is_file():
        raise UsageError(f"{path} does not exist.")
    if Path(path).suffix == ".parquet":
        return pd.read_parquet(path)
    if as_text:
        return pd.read_csv(path, dtype=str, na_filter=False)
    exact = [name for name in (id_col, *text_cols) if name]
    df = pd.read_csv(path, converters=dict.fromkeys(exact, str), float_precision="round_trip")
    for name in set(exact) & set(df.columns):
        if df[name].str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all():
            df[name] = df[name].astype("int64")
    return df


def write_table(df: pd.DataFrame, path: str | Path, *, for_spreadsheet: bool = False) -> None:
    with atomic(path) as partial:
        if Path(path).suffix == ".parquet":
            df.to_parquet(partial, index=False)
        else:
            df.to_csv(partial, index=False, lineterminator="\n")
