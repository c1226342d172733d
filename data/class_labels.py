"""The classes of each target. They come from the whole training table, so that all folds agree."""

import json
from typing import Any

import pandas as pd
import torch

import foldwise as fw

MISSING = -100  # what torch's cross entropy ignores


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def find_classes(cfg: fw.Config) -> dict[str, list[Any]]:
    """Also saves them with the run, which then predicts without the training table."""
    if cfg.use_assets:
        return saved_classes(cfg)
    targets = listed(cfg.target_cols)
    table = pd.concat(
        fw.read_table(path, cfg.id_col, label_cols=targets, encoding=cfg.table_encoding)
        for path in listed(cfg.train_df)
    )
    classes = {}
    for target in targets:
        if target not in table:
            raise fw.UsageError(f"target_cols names {target}, but train_df has {', '.join(table.columns[:12])}.")
        classes[target] = pd.Categorical(table[target]).categories.tolist()
        if len(classes[target]) < 2:
            raise fw.UsageError(f"{target} needs at least two classes, and has {len(classes[target])}.")
    if cfg.rank == 0:
        cfg.assets_dir.mkdir(parents=True, exist_ok=True)
        (cfg.assets_dir / "classes.json").write_text(json.dumps(classes))
    return classes


def saved_classes(cfg: fw.Config) -> dict[str, list[Any]]:
    return json.loads((cfg.assets_dir / "classes.json").read_text())


def class_numbers(df: pd.DataFrame, classes: dict[str, list[Any]]) -> torch.Tensor:
    """A column for each target. A label that is absent, or was never seen in training, is MISSING."""
    labels = df.reindex(columns=list(classes))
    numbers = {target: labels[target].map({name: k for k, name in enumerate(classes[target])}) for target in classes}
    return torch.tensor(pd.DataFrame(numbers).fillna(MISSING).to_numpy("int64"))
