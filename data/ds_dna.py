import functools
import os
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import Dataset

import foldwise as fw
from ds_parts.dna_encoding import chunk_settings, encode, sequence_names
from ds_parts.targets import numeric_targets

ONE_HOT = torch.eye(4, 5)  # an unknown base is all zeros


class CustomDataset(Dataset):
    """Reads a table that prepare_dna wrote, or one with a sequence column. `aug` gets a (4, seq_len) tensor."""

    def __init__(self, df: pd.DataFrame, cfg: fw.Config, aug: Any = None, mode: str = "train") -> None:
        self.df = df
        self.aug = aug
        self.random_strand = cfg.reverse_complement and mode == "train"
        self.targets = numeric_targets(df, cfg, mode)
        self.codes = None
        if "sequence" in df:
            self.codes = encode(sequence_names(df, cfg), df["sequence"], cfg.seq_len)
        elif "chunk" in df and "row" in df:
            self.chunks = df["chunk"].to_numpy()
            self.rows = df["row"].to_numpy()
            check_chunks(cfg, df["chunk"].unique(), mode)
        else:
            raise fw.UsageError(f"The {mode} table needs a column sequence, or the chunk and row of prepare_dna.")

    def __len__(self) -> int:
        return len(self.df)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if self.codes is None:
            codes = open_chunk(self.chunks[index], os.getpid())[self.rows[index]]
        else:
            codes = self.codes[index]
        bases = ONE_HOT[:, torch.from_numpy(codes).long()]
        if self.random_strand and torch.rand(()) < 0.5:
            bases = bases.flip(0, 1)  # ACGT backwards is its complement
        if self.aug:
            bases = self.aug(bases)
        return {"input": bases, "target": torch.tensor(self.targets[index])}


@functools.lru_cache(maxsize=128)
def open_chunk(path: str, process: int) -> Any:
    """Each process opens a chunk for itself, on first use: an HDF5 handle must not cross into a worker."""
    h5py = fw.import_extra("h5py", "dna")
    return h5py.File(path, "r")["codes"]


def check_chunks(cfg: fw.Config, paths: np.ndarray, mode: str) -> None:
    h5py = fw.import_extra("h5py", "dna")
    wanted = {"seq_len": str(cfg.seq_len)}
    if mode == "train" and cfg.sequences:
        wanted = chunk_settings(cfg)
    advice = f"Delete {cfg.train_df} to prepare it again."
    for path in paths:
        try:
            with h5py.File(path, "r") as file:
                found = dict(file["codes"].attrs)
        except OSError:
            raise fw.UsageError(f"The chunk {path} is missing or damaged. {advice}") from None
        for key, value in wanted.items():
            if found[key] != value:
                raise fw.UsageError(f"{key} is {value}, but {path} was prepared with {found[key]}. {advice}")
