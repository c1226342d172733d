"""Convert a table of recorded events, a row for each lit pixel, to HDF5, and split the events three ways."""

from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

import foldwise as fw

ENTRY = ["entry_y", "entry_x"]
NUMBERS = ["y", "x", "charge", *ENTRY]
EVENT_COLUMNS = ["event", *ENTRY, "file", "start", "length"]
ROWS_AT_ONCE = 1_000_000


def prepare(cfg: fw.Config) -> None:
    test_path, val_path, train_path = output_tables(cfg)
    table = read_pixels(cfg.pixel_table)
    events = table.drop_duplicates("event")[["event", *ENTRY]]
    held_out = max(1, round(cfg.held_out_share * len(events)))
    if len(events) <= 2 * held_out:
        raise fw.UsageError(f"{cfg.pixel_table} has {len(events)} events, and held_out_share leaves none to train on.")

    pixel_file = train_path.with_suffix(".h5")
    write_pixels(cfg, table, pixel_file)
    starts = events.index
    events = events.assign(file=str(pixel_file), start=starts, length=np.diff(starts, append=len(table)))

    order = np.random.default_rng(0).permutation(len(events))
    parts = np.split(order, [held_out, 2 * held_out])
    for path, rows in zip((test_path, val_path, train_path), parts, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        events.iloc[np.sort(rows)].to_csv(path, columns=EVENT_COLUMNS, index=False)


def output_tables(cfg: fw.Config) -> list[Path]:
    """The paths of test_df, val_df and train_df, once it is safe to write them."""
    paths = [Path(str(name)).expanduser() for name in (cfg.test_df, cfg.val_df, cfg.train_df)]
    csv_files = {path for path in paths if path.suffix == ".csv"}
    if not cfg.pixel_table or len(csv_files) < 3:
        raise fw.UsageError("prepare_electrons needs pixel_table, and three .csv names as train_df, val_df, test_df.")
    for path in paths:
        has_content = path.exists() and path.stat().st_size > 0
        if has_content and list(pd.read_csv(path, nrows=0)) != EVENT_COLUMNS:
            raise fw.UsageError(f"prepare_electrons would overwrite {path}, which it did not write. Use another name.")
    return paths


def write_pixels(cfg: fw.Config, table: pd.DataFrame, path: Path) -> None:
    h5py = fw.import_extra("h5py", "electrons")
    with h5py.File(path, "w") as file:
        file.attrs["source"] = Path(cfg.pixel_table).name
        pixels = file.create_dataset("pixels", (len(table), 2), "int32")
        charge = file.create_dataset("charge", (len(table),), "float32")
        for start in tqdm(range(0, len(table), ROWS_AT_ONCE), "Converting events", disable=cfg.disable_tqdm):
            rows = slice(start, start + ROWS_AT_ONCE)
            pixels[rows] = table[rows][["y", "x"]].to_numpy("int32")
            charge[rows] = table[rows]["charge"].to_numpy()


def read_pixels(path: str) -> pd.DataFrame:
    """The checked table, with each event's rows together."""
    table = fw.read_table(path, "event")
    missing = [column for column in ["event", *NUMBERS] if column not in table]
    if missing:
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
