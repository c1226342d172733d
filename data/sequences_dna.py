"""DNA as numbers: A, C, G and T are 0 to 3, and an unknown base is 4."""

from collections.abc import Iterable
from typing import Any

import numpy as np

import foldwise as fw

UNKNOWN = 4
_INVALID = 255
_CODES = np.full(256, _INVALID, dtype=np.uint8)
for code, letters in enumerate(["Aa", "Cc", "Gg", "TtUu", "NRYSWKMBDHVnryswkmbdhv"]):
    _CODES[list(letters.encode())] = code


def encode(ids: Iterable[Any], sequences: Iterable[Any], length: int) -> np.ndarray:
    """A row for each sequence, centred, and cut or padded to `length`."""
    rows = []
    for name, sequence in zip(ids, sequences, strict=True):
        if not isinstance(sequence, str) or not (sequence := sequence.strip()):
            raise fw.UsageError(f"The sequence {name} is empty.")
        codes = _CODES[np.frombuffer(sequence.encode("ascii", "replace"), np.uint8)]
        if (invalid := codes == _INVALID).any():
            raise fw.UsageError(f"The sequence {name} holds {sequence[invalid.argmax()]!r}, which is no base.")
        kept = codes[max(0, len(codes) - length) // 2 :][:length]
        row = np.full(length, UNKNOWN, dtype=np.uint8)
        row[(length - len(kept)) // 2 :][: len(kept)] = kept
        rows.append(row)
    return np.stack(rows)


def preparation(cfg: fw.Config) -> dict[str, str]:
    """The settings that shape the chunks and their folds. Each chunk keeps them, so that a stale one shows."""
    names = {key: str(getattr(cfg, key)).rpartition("/")[2] for key in ("sequences", "annotations")}
    return names | {key: str(getattr(cfg, key)) for key in ("seq_len", "chunk_size", "fold_by", "n_folds")}
