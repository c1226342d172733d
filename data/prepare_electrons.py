"""Convert a table of recorded events, a row for each lit pixel, to HDF5, and split the events three ways."""

from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

import foldwise as fw

ENTRY = ["entry_y", "entry_x"]
NUMBERS = ["y", "x", "charge", *ENTRY]
INDEX = ["event", *ENTRY, "file", "start", "length"]
ROWS_AT_ONCE = 1_000_000


def prepare(cfg: fw.Config) -> None:
    outputs = output_tables(cfg)
    table = read_pixels(cfg.pixel_table)
    events = table.drop_duplicates("event")[["event", *ENTRY]]
    held_out = max(1, round(cfg.held_out_share * len(events)))
    if len(events) <= 2 * held_out:
        raise fw.UsageError(f"{cfg.pixel_table} has {len(events)} events, and held_out_share leaves none to train on.")

    store = outputs[-1].with_suffix(".h5")
    with fw.import_extra("h5py", "electrons").File(store, "w") as file:
        file.attrs["source"] = Path(cfg.pixel_table).name
        pixels = file.create_dataset("pixels", (len(table), 2), "int32")
        charge = file.create_dataset("charge", (len(table),), "float32")
        for start in tqdm(range(0, len(table), ROWS_AT_ONCE), "Converting events", disable=cfg.disable_tqdm):
            rows = slice(start, start + ROWS_AT_ONCE)
            pixels[rows], charge[rows] = table[rows][["y", "x"]].to_numpy("int32"), table[rows]["charge"].to_numpy()

    events = events.assign(file=str(store), start=events.index, length=np.diff([*events.index, len(table)]))
    parts = np.split(np.random.default_rng(0).permutation(len(events)), [held_out, 2 * held_out])
    for path, part in zip(outputs, parts, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        events.iloc[np.sort(part)].to_csv(path, columns=INDEX, index=False)


def output_tables(cfg: fw.Config) -> list[Path]:
    paths = [Path(name).expanduser() for name in (cfg.test_df, cfg.val_df, cfg.train_df) if isinstance(name, str)]
    if not cfg.pixel_table or len({path for path in paths if path.suffix == ".csv"}) < 3:
        raise fw.UsageError("prepare_electrons needs pixel_table, and three .csv names as train_df, val_df, test_df.")
    for path in paths:
        if path.exists() and path.stat().st_size and list(pd.read_csv(path, nrows=0)) != INDEX:
            raise fw.UsageError(f"prepare_electrons would overwrite {path}, which it did not write. Use another name.")
    return paths


def read_pixels(path: str) -> pd.DataFrame:
    """The checked table, with each event's rows together."""
    table = fw.read_table(path, "event")
    if missing := [column for column in ["event", *NUMBERS] if column not in table]:
        raise fw.UsageError(f"{path} lacks the columns {', '.join(missing)}.")
    if (table["event"].isna() | (table["event"] == "")).any():
        raise fw.UsageError(f"{path} has a row with no event.")
    table[NUMBERS] = table[NUMBERS].apply(pd.to_numeric, errors="coerce").astype(float)
    entry = table.groupby("event")[ENTRY].transform("first")
    faults = {
        "has a value that is missing or no number": ~np.isfinite(table[NUMBERS]).all(axis=1),
        "has a y or x that is no whole number": (table[["y", "x"]] % 1 != 0).any(axis=1),
        "has more than one entry point": (table[ENTRY] != entry).any(axis=1),
    }
    for fault, rows in faults.items():
        if rows.any():
            raise fw.UsageError(f"In {path}, the event {table['event'][rows].iloc[0]} {fault}.")
    return table.sort_values("event", kind="stable", ignore_index=True)
