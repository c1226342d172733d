"""Turn a table or FASTA file into HDF5 chunks, and a table that says where each sequence is."""

import gzip
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

import foldwise as fw
from sequences_dna import encode, preparation

FASTA = re.compile(r"\.(fa|fna|fas|fasta)(\.gz)?$", re.IGNORECASE)
REGION = re.compile(r"(?P<chr>[^:\s]+):(?P<start>\d+)-(?P<end>\d+)(\((?P<strand>[-+.])\))?$")  # as bedtools writes it


def prepare(cfg: fw.Config) -> None:
    if not cfg.sequences:
        raise fw.UsageError(f"{cfg.train_df} does not exist. Set sequences to the FASTA file or table to make it from.")
    if cfg.fold_by not in ("chromosome", "chunk", "table"):
        raise fw.UsageError(f"fold_by is {cfg.fold_by!r}, and must be chromosome, chunk or table.")
    if min(cfg.seq_len, cfg.chunk_size) < 1 or cfg.n_folds < 2:
        raise fw.UsageError("seq_len and chunk_size must be at least 1, and n_folds at least 2.")
    paths = [cfg.sequences, cfg.annotations, cfg.test_sequences, cfg.train_df]
    if cfg.test_sequences:
        if not cfg.test_df or full(cfg.test_df) in [full(path) for path in paths if path]:
            raise fw.UsageError("With test_sequences, set test_df to a new file for prepare_dna to write.")
        convert(cfg, cfg.test_sequences, cfg.test_df).to_csv(cfg.test_df, index=False)
    table = convert(cfg, cfg.sequences, str(cfg.train_df))
    table.assign(fold=make_folds(cfg, table)).to_csv(cfg.train_df, index=False)


def full(path: object) -> Path:
    return Path(str(path)).expanduser().resolve()


def convert(cfg: fw.Config, source: str, table_path: str) -> pd.DataFrame:
    """Write the chunks beside `table_path`. Returns the source's rows, with `chunk` and `row` for the sequence."""
    h5py = fw.import_extra("h5py", "dna")
    folder = Path(f"{table_path}.chunks").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    parts = []
    chunks = tqdm(read_chunks(cfg, source), f"Encoding {Path(source).name}", unit="chunk", disable=cfg.disable_tqdm)
    for number, rows in enumerate(chunks):
        codes = encode(rows[cfg.id_col], rows.pop("sequence"), cfg.seq_len)
        chunk = folder / f"{number:05d}_{zlib.crc32(codes.tobytes()):08x}.h5"  # other sequences make another table
        with h5py.File(chunk, "w") as file:
            file["codes"] = codes
            file["codes"].attrs.update(preparation(cfg))
        parts.append(rows.assign(chunk=str(chunk), row=range(len(rows))))
    if not parts:
        raise fw.UsageError(f"{source} holds no sequences.")
    table = pd.concat(parts, ignore_index=True)
    if len(twice := table[cfg.id_col][table[cfg.id_col].duplicated()]):
        raise fw.UsageError(f"{source} has the id {twice.iloc[0]} twice.")
    return annotate(cfg, table, must_match=source == cfg.sequences) if cfg.annotations else table


def annotate(cfg: fw.Config, table: pd.DataFrame, must_match: bool) -> pd.DataFrame:
    notes, ids = fw.read_table(cfg.annotations, cfg.id_col, encoding=cfg.table_encoding), table[cfg.id_col].astype(str)
    if cfg.id_col not in notes or not notes[cfg.id_col].is_unique:
        raise fw.UsageError(f"{cfg.annotations} needs a column {cfg.id_col} that has each id once.")
    notes = notes.set_index(notes.pop(cfg.id_col).astype(str)).drop(
        columns=["sequence", "chunk", "row"], errors="ignore"
    )
    known = ids.isin(notes.index)
    if must_match and not known.all():
        raise fw.UsageError(f"{cfg.annotations} has no row for the sequence {ids[~known].iloc[0]}.")
    notes = with_chr(notes).convert_dtypes().reindex(ids).reset_index(drop=True)
    return table.assign(**dict(notes.items())) if known.any() else table


def with_chr(table: pd.DataFrame) -> pd.DataFrame:
    return table if "chr" in table else table.rename(columns={"chrom": "chr", "chromosome": "chr"})


def read_chunks(cfg: fw.Config, source: str) -> Iterator[pd.DataFrame]:
    if FASTA.search(source):
        records = read_fasta(source, str(cfg.id_col))
        while chunk := list(itertools.islice(records, cfg.chunk_size)):
            yield pd.DataFrame(chunk)
        return
    table = with_chr(fw.read_table(source, cfg.id_col, encoding=cfg.table_encoding))
    if "sequence" not in table:
        raise fw.UsageError(f"{source} has no column sequence, only {', '.join(table.columns[:12])}.")
    if cfg.id_col not in table:
        table.insert(0, cfg.id_col, [f"{Path(source).stem}_{row}" for row in range(len(table))])
    for start in range(0, len(table), cfg.chunk_size):
        yield table[start : start + cfg.chunk_size].copy()


def read_fasta(path: str, id_col: str) -> Iterator[dict[str, str]]:
    """A header's first word is the id, and may end in a region. Further words such as `activity=1.5` are columns."""
    record: dict[str, str] = {}
    bases: list[str] = []
    try:
        with (gzip.open if path.lower().endswith(".gz") else open)(full(path), "rt", encoding="utf-8-sig") as file:
            for line in filter(None, map(str.strip, file)):
                if line.startswith(">"):
                    if record:
                        yield record | {"sequence": "".join(bases)}
                    record, bases = parse_header(line, id_col), []
                elif record:
                    bases.append(line)
                else:
                    raise fw.UsageError(f"{path} is no FASTA file: it does not start with >.")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise fw.UsageError(f"Cannot read {path}: {error}") from None
    if record:
        yield record | {"sequence": "".join(bases)}


def parse_header(line: str, id_col: str) -> dict[str, str]:
    if not (words := line[1:].split()):
        raise fw.UsageError("A FASTA header has no id.")
    region = REGION.search(words[0])
    columns = dict(word.split("=", 1) for word in words[1:] if "=" in word)
    return {id_col: words[0]} | (region.groupdict() if region else {}) | columns


def make_folds(cfg: fw.Config, table: pd.DataFrame) -> np.ndarray:
    """Deal out whole chromosomes or chunks, the largest first, each to the fold with the fewest rows."""
    column = {"chromosome": "chr", "chunk": "chunk", "table": "fold"}[cfg.fold_by]
    if column not in table or table[column].isna().any():
        raise fw.UsageError(f"fold_by {cfg.fold_by} needs a {column} for every sequence. Or set fold_by to chunk.")
    if cfg.fold_by == "table":
        return table["fold"].to_numpy()
    groups = table[column].astype(str)
    if groups.nunique() < cfg.n_folds:
        advice = "n_folds or chunk_size" if cfg.fold_by == "chunk" else "n_folds"
        raise fw.UsageError(f"{groups.nunique()} {cfg.fold_by}(s) cannot fill {cfg.n_folds} folds. Lower {advice}.")
    sizes, folds = np.zeros(cfg.n_folds), {}
    for group, rows in groups.groupby(groups).size().sort_values(ascending=False, kind="stable").items():
        folds[group] = sizes.argmin()
        sizes[folds[group]] += rows
    return groups.map(folds).to_numpy()
