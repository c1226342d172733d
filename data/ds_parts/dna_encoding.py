"""DNA as numbers: A, C, G and T are 0 to 3, and an unknown base is 4."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

import foldwise as fw

LETTERS = ["Aa", "Cc", "Gg", "TtUu", "NRYSWKMBDHVnryswkmbdhv"]  # by code
UNKNOWN = 4
INVALID = 255


def sequence_names(table: pd.DataFrame, cfg: fw.Config) -> pd.Series:
    """Each row's id as text, such as chr1:500 for a key of two columns. Its number, if the table has no key."""
    key = fw.as_list(cfg.id_col)
    if not key or not set(key) <= set(table):
        return table.index.to_series().astype(str)
    names = table[key[0]].astype(str)
    for column in key[1:]:
        names = names + ":" + table[column].astype(str)
    return names


def encode(ids: Iterable[Any], sequences: Iterable[Any], length: int) -> np.ndarray:
    """A row for each sequence, centred, and cut or padded to `length`."""
    code_of_byte = np.full(256, INVALID, dtype=np.uint8)
    for code, letters in enumerate(LETTERS):
        code_of_byte[list(letters.encode())] = code

    rows = []
    for name, sequence in zip(ids, sequences, strict=True):
        if not isinstance(sequence, str) or not sequence.strip():
            raise fw.UsageError(f"The sequence {name} is empty.")
        bases = sequence.strip()
        codes = code_of_byte[np.frombuffer(bases.encode("ascii", "replace"), np.uint8)]
        invalid = np.flatnonzero(codes == INVALID)
        if len(invalid):
            raise fw.UsageError(f"The sequence {name} holds {bases[invalid[0]]!r}, which is no base.")
        rows.append(centred(codes, length))
    return np.stack(rows)


def centred(codes: np.ndarray, length: int) -> np.ndarray:
    if len(codes) >= length:
        start = (len(codes) - length) // 2
        return codes[start : start + length]
    row = np.full(length, UNKNOWN, dtype=np.uint8)
    start = (length - len(codes)) // 2
    row[start : start + len(codes)] = codes
    return row


def chunk_settings(cfg: fw.Config) -> dict[str, str]:
    """The settings that shape the chunks and their folds. Each chunk keeps them, so that a stale one shows."""
    settings = {}
    for key in ("sequences", "annotations"):
        settings[key] = str(getattr(cfg, key)).rpartition("/")[2]  # by name, so that the files may move
    for key in ("seq_len", "chunk_size", "fold_by", "n_folds"):
        settings[key] = str(getattr(cfg, key))
    return settings
