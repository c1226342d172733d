"""Parquet and Feather. A few bytes of either can stand for billions of cells, so their size is checked first."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import pandas as pd

from foldwise.core.errors import UsageError, import_extra
from foldwise.core.tables.columns import Table
from foldwise.core.tables.source import Source, check_cells

_BATCH_ROWS = 8192


def read_arrow(source: Source, exact: Collection[str], verbatim: bool) -> Table:
    arrow = import_extra("pyarrow", "tables")
    source.file.seek(0)
    try:
        schema, batches = _open_parquet(source) if source.format == "parquet" else _open_feather(source)
        kept, size = [], 0
        for batch in batches:  # the length of texts shows only as they are read
            kept.append(batch)
            check_cells(source.path, size := size + batch.nbytes)
        stored = arrow.Table.from_batches(kept, schema)
        df = stored.to_pandas()
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"{source.path} is damaged, or is not a {source.format} file: {error}") from None
    df = df.reset_index(drop=all(name is None or name in df.columns for name in df.index.names))
    for name, column in zip(stored.column_names, stored.columns, strict=True):
        if (verbatim or name in exact) and name in df and column.null_count and arrow.types.is_integer(column.type):
            df[name] = pd.array(column.to_pylist())  # as floats, long integers would be rounded
    return Table(source.path, df)


def _open_parquet(source: Source) -> tuple[Any, Any]:
    file = import_extra("pyarrow.parquet", "tables").ParquetFile(source.file)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
    check_cells(source.path, file.metadata.num_rows * _row_bytes(file.schema_arrow))
    check_cells(source.path, sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks))
    # Each batch would get its own copy of a categorical column's values.
    whole = any(map(import_extra("pyarrow", "tables").types.is_dictionary, file.schema_arrow.types))
    return file.schema_arrow, file.iter_batches(max(_BATCH_ROWS, file.metadata.num_rows * whole))


def _open_feather(source: Source) -> tuple[Any, Any]:
    if source.file.read(4) == b"FEA1":  # the first version, which has no compression
        stored = import_extra("pyarrow.feather", "tables").read_table(source.file)
        return stored.schema, stored.to_batches()
    file = import_extra("pyarrow.ipc", "tables").open_file(source.file)
    rows = import_extra("pyarrow.dataset", "tables").IpcFileFormat().make_fragment(source.file).count_rows()
    check_cells(source.path, rows * _row_bytes(file.schema))
    return file.schema, map(file.get_batch, range(file.num_record_batches))


def _row_bytes(schema: Any) -> int:
    """The least that a row takes in pandas, where a text or a list is a pointer."""
    sizes = [8] * len(schema)
    for at, kind in enumerate(schema.types):
        with suppress(ValueError):
            sizes[at] = max(1, kind.bit_width // 8)
    return sum(sizes)
