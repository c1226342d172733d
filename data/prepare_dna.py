"""Turn a table or FASTA file into HDF5 chunks, and a table that says where each sequence is."""

import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from tqdm import tqdm

import foldwise as fw
from ds_parts.dna_encoding import chunk_settings, encode, sequence_names
from ds_parts.dna_fasta import is_fasta, read_fasta
from foldwise.workflow.folds import make_folds

FOLD_BY_COLUMNS = {"chromosome": "chr", "chunk": "chunk", "table": "fold"}


def prepare(cfg: fw.Config) -> None:
    check_settings(cfg)
    if cfg.test_sequences:
        test = convert(cfg, cfg.test_sequences, str(cfg.test_df))
        test.to_csv(cfg.test_df, index=False)
    train = convert(cfg, cfg.sequences, str(cfg.train_df))
    with_folds(cfg, train).to_csv(cfg.train_df, index=False)


def check_settings(cfg: fw.Config) -> None:
    if not cfg.sequences:
        raise fw.UsageError(f"{cfg.train_df} does not exist. Set sequences to the FASTA file or table to make it from.")
    if cfg.fold_by not in FOLD_BY_COLUMNS:
        raise fw.UsageError(f"fold_by is {cfg.fold_by!r}, and must be chromosome, chunk or table.")
    if cfg.seq_len < 1 or cfg.chunk_size < 1 or cfg.n_folds < 2:
        raise fw.UsageError("seq_len and chunk_size must be at least 1, and n_folds at least 2.")
    if cfg.test_sequences:
        others = [cfg.sequences, cfg.annotations, cfg.test_sequences, cfg.train_df]
        taken = [Path(str(path)).expanduser().resolve() for path in others if path]
        if not cfg.test_df or Path(cfg.test_df).expanduser().resolve() in taken:
            raise fw.UsageError("With test_sequences, set test_df to a new file for prepare_dna to write.")


def convert(cfg: fw.Config, source: str, table_path: str) -> pd.DataFrame:
    """Write the chunks beside `table_path`. Returns the source's rows, with `chunk` and `row` for the sequence."""
    h5py = fw.import_extra("h5py", "dna")
    folder = Path(f"{table_path}.chunks").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    parts = []
    chunks = tqdm(read_chunks(cfg, source), f"Encoding {Path(source).name}", unit="chunk", disable=cfg.disable_tqdm)
    for number, rows in enumerate(chunks):
        codes = encode(sequence_names(rows, cfg), rows.pop("sequence"), cfg.seq_len)
        checksum = zlib.crc32(codes.tobytes())  # in the name, so that other sequences make another table
        chunk = folder / f"{number:05d}_{checksum:08x}.h5"
        with h5py.File(chunk, "w") as file:
            file["codes"] = codes
            file["codes"].attrs.update(chunk_settings(cfg))
        parts.append(rows.assign(chunk=str(chunk), row=range(len(rows))))
    if not parts:
        raise fw.UsageError(f"{source} holds no sequences.")

    table = pd.concat(parts, ignore_index=True)
    ids = sequence_names(table, cfg)
    if not ids.is_unique:
        raise fw.UsageError(f"{source} has the id {ids[ids.duplicated()].iloc[0]} twice.")
    if cfg.annotations:
        table = with_annotations(cfg, table, must_match=source == cfg.sequences)
    return table


def read_chunks(cfg: fw.Config, source: str) -> Iterator[pd.DataFrame]:
    key = fw.as_list(cfg.id_col)
    if is_fasta(source):
        if len(key) != 1:
            raise fw.UsageError(f"{source} names each sequence by one word, so id_col must be one column.")
        records = read_fasta(source, key[0])
        while True:
            chunk = list(itertools.islice(records, cfg.chunk_size))
            if not chunk:
                return
            yield pd.DataFrame(chunk)

    table = with_chr(fw.read_table(source, cfg.id_col))
    if "sequence" not in table:
        raise fw.UsageError(f"{source} has no column sequence, only {', '.join(table.columns[:12])}.")
    if len(key) == 1 and key[0] not in table:
        table.insert(0, key[0], [f"{Path(source).stem}_{row}" for row in range(len(table))])
    if not set(key) <= set(table):
        raise fw.UsageError(f"id_col is {key}, but {source} has {', '.join(table.columns[:12])}.")
    for start in range(0, len(table), cfg.chunk_size):
        yield table[start : start + cfg.chunk_size].copy()


def with_chr(table: pd.DataFrame) -> pd.DataFrame:
    if "chr" in table:
        return table
    return table.rename(columns={"chrom": "chr", "chromosome": "chr"})


def with_annotations(cfg: fw.Config, table: pd.DataFrame, must_match: bool) -> pd.DataFrame:
    annotations = fw.read_table(cfg.annotations, cfg.id_col)
    key = fw.as_list(cfg.id_col)
    if not set(key) <= set(annotations) or annotations.duplicated(key).any():
        raise fw.UsageError(f"{cfg.annotations} needs a column {cfg.id_col} that has each id once.")
    annotations.index = pd.Index(sequence_names(annotations, cfg))
    annotations = with_chr(annotations.drop(columns=[*key, "sequence", "chunk", "row"], errors="ignore"))

    ids = sequence_names(table, cfg)
    is_annotated = ids.isin(annotations.index)
    if must_match and not is_annotated.all():
        raise fw.UsageError(f"{cfg.annotations} has no row for the sequence {ids[~is_annotated].iloc[0]}.")
    if not is_annotated.any():
        return table
    joined = annotations.convert_dtypes().reindex(ids).reset_index(drop=True)  # whole numbers stay so beside gaps
    return table.assign(**dict(joined.items()))


def with_folds(cfg: fw.Config, table: pd.DataFrame) -> pd.DataFrame:
    """Each chromosome or chunk lies in one fold."""
    column = FOLD_BY_COLUMNS[cfg.fold_by]
    if column not in table or table[column].isna().any():
        raise fw.UsageError(f"fold_by {cfg.fold_by} needs a {column} for every sequence. Or set fold_by to chunk.")
    if cfg.fold_by == "table":
        return table
    n_groups = table[column].nunique()
    if n_groups < cfg.n_folds:
        keys = "n_folds or chunk_size" if cfg.fold_by == "chunk" else "n_folds"
        raise fw.UsageError(f"{n_groups} {cfg.fold_by}(s) cannot fill {cfg.n_folds} folds. Lower {keys}.")
    return make_folds(table, cfg.n_folds, group=column)
